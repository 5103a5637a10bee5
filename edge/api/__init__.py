"""Private: the route table, the Litestar app that is built from it, and what its routes do."""
