"""Private: the types that every other package shares."""
