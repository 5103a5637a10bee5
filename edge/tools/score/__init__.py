"""`edge score`: a file of rows through a running server, and into a file with the answers beside them."""
