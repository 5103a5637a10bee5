"""Payload processors."""
