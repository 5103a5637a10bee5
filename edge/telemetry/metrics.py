"""Prometheus metrics."""

from edge.payloads.capture import Capture
from edge.serving.engine import Engine
from edge.settings import Settings


class Metrics:
    def __init__(self, settings: Settings, engine: Engine, capture: Capture | None) -> None:
        self._engine = engine
