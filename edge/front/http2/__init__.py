"""Private: gRPC over HTTP/2."""
