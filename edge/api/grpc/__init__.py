"""Private: the gRPC transport."""
