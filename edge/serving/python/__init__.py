"""The front's side of Python models. Nothing imports it until one is served."""
