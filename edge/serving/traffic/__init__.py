"""Traffic splits and shadows: which version gets a request that names none, and which gets a copy."""
