"""Ensembles: one repository on Edge and on Triton, and what steps cost."""
