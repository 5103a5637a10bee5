"""Private: metrics, statistics and status, read from the serving core."""
