"""Payload processors, which watch what models are asked and answer. Only the names in `__all__` are public."""

from edge.payloads.processor import Context, Payload, PayloadProcessor

__all__ = ["Context", "Payload", "PayloadProcessor"]
