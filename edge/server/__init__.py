"""Private: wires the parts into a running server."""
