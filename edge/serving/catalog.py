"""Which of the models on disk are served."""

import os
from collections.abc import Sequence

from edge.errors import LoadError, StartupError
from edge.logs import log
from edge.repository.layout import ModelSource, read_model
from edge.serving.engine import Engine
from edge.settings import Settings


class Catalog:
    """`sources` are what the PATHs in `settings.model_repository` held at start."""

    def __init__(self, settings: Settings, engine: Engine, sources: Sequence[ModelSource]) -> None:
        self._settings = settings
        self._engine = engine
        self._sources = sources

    def start(self) -> None:
        """Routes every model that is served from the start, without waiting for any to load. Raises StartupError."""
        names = [source.name for source in self._sources]
        for source in self._sources:
            if names.count(source.name) > 1:
                raise StartupError(f"two paths hold a model named '{source.name}'")
            try:
                specs = read_model(source, unpack_dir=os.path.join(self._settings.state_dir, "archives"))
            except LoadError as error:
                log.error("%s cannot load: %s", source.name, error)
                self._engine.unreadable[source.name] = str(error)
            else:
                self._engine.start(source.name, specs)

    def close(self) -> None:
        """Shutdown has begun: nothing more is polled or loaded."""
