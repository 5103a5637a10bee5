"""Private: what the commands do."""
