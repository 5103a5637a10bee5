"""Private: a model's configuration files."""
