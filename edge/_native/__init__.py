"""Private: the modules compiled from native/."""
