"""Private: supervised child processes. It knows no model."""
