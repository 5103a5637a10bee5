"""Private: the machine and this process: the log, /proc, cgroups and the allocator."""
