"""Private: which models should be served, and the changes that bring the engine into line."""
