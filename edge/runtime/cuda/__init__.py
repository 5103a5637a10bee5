"""Private: what only NVIDIA GPUs need."""
