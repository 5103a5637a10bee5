"""What the server's PATHs hold now, as opposed to at start."""

import os
from collections.abc import Sequence

from msgspec import structs

from edge.core.errors import StartupError
from edge.host.logs import log
from edge.repository.sources import hub
from edge.repository.sources.layout import ModelSource, discover


class Listing:
    """`sources` are what `paths` held at start. `refresh` blocks, and must not run twice at once."""

    def __init__(self, paths: Sequence[str], sources: Sequence[ModelSource]) -> None:
        self._paths = [path for path in paths if not path.startswith(hub.SCHEME)]
        self._downloaded = [source for source in sources if source.origin.startswith(hub.SCHEME)]
        self._found = {path: [source for source in sources if _lies_in(source, path)] for path in self._paths}
        self._problems: dict[str, str] = {}

    def refresh(self) -> dict[str, ModelSource]:
        """By name. A PATH that cannot be listed, such as a lost mount, is taken to hold what it last did."""
        for path in self._paths:
            known_names = {place: source.name for source in self._found[path] for place in source.paths}
            try:
                self._found[path] = discover(path, known_names)
            except StartupError as error:
                if self._problems.get(path) != str(error):
                    log.error("%s; its models are left as they are", error)
                self._problems[path] = str(error)
            else:
                self._problems.pop(path, None)
        by_name: dict[str, ModelSource] = {}
        for sources in (self._downloaded, *self._found.values()):
            for source in sources:
                if first := by_name.get(source.name):
                    source = structs.replace(first, namesakes=(*first.namesakes, *source.paths))
                by_name[source.name] = source
        return by_name

    def stores(self) -> list[str]:
        """The folders that a model may be registered from by name."""
        return [path for path in self._paths if os.path.isdir(os.path.expanduser(path))]


def _lies_in(source: ModelSource, path: str) -> bool:
    return os.path.abspath(os.path.expanduser(path)) in (source.path, os.path.dirname(source.path))
