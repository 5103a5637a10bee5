"""Runs a Triton Python model in a worker. Nothing imports it for any other model."""
