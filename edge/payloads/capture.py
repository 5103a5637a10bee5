"""The front's side of payload processors."""

from edge.serving.engine import Engine
from edge.settings import Settings


class Capture:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self._engine = engine

    async def close(self, deadline: float) -> None:
        pass
