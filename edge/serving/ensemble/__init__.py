"""Ensembles: a Servable whose work is done by other models, each through its own queue."""
