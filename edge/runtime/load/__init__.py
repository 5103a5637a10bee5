"""Private: from a model's files to a session that has been proved."""
