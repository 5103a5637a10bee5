"""Private: the commands, and the wiring of the parts."""
