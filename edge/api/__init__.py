"""Private: transports and routes."""
