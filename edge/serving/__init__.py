"""Private: which models are served, and what happens to a request between decoding and its reply."""
