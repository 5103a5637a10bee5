"""The targets that are not about throughput against peers."""
