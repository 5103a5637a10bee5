"""Private: from files on disk to model specifications."""
