"""Private: the front's side of child processes."""
