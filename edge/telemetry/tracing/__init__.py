"""Traces of single requests: the front chooses and records them, and a process of its own writes them out."""
