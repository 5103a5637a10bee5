"""Checked traffic against a server whose workers are killed and frozen."""
