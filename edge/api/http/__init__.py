"""Private: HTTP connections, in front of the Litestar app."""
