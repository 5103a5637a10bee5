"""Private: where models come from: folders, archives, URLs and the hub."""
