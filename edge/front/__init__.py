"""Private: from sockets to the engine."""
