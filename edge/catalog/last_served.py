"""Remembers which versions of each model were last served, so that a start can go back to them."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from edge.catalog.saved_state import replace_files
from edge.repository.names import version_order

FORMAT = 1


class _Header(Struct, frozen=True):
    format: int


class _Content(_Header, frozen=True):
    models: dict[str, tuple[str, ...]] = {}


class LastServed:
    """`served.json` in the state folder. A server that cannot read or write it does without."""

    def __init__(self, state_dir: str) -> None:
        self._path = Path(os.path.abspath(state_dir), "served.json")
        self._models: dict[str, tuple[str, ...]] = {}
        self._written: dict[str, tuple[str, ...]] = {}
        self._is_from_newer_edge = False
        self._writing_turn = asyncio.Lock()

    def restore(self, names: Iterable[str]) -> None:
        """Reads the file, and forgets every model but these."""
        with suppress(OSError, ValueError, msgspec.MsgspecError):
            text = self._path.read_bytes()
            self._is_from_newer_edge = msgspec.json.decode(text, type=_Header).format > FORMAT
            self._written = {} if self._is_from_newer_edge else msgspec.json.decode(text, type=_Content).models
        self._models = {name: self._written[name] for name in names if name in self._written}

    def versions(self, name: str) -> tuple[str, ...] | None:
        """In order. Empty for a model that appeared on a running server and never loaded; None for an unknown one."""
        return self._models.get(name)

    async def note(self, name: str, versions: Iterable[str] | None) -> None:
        """None forgets the model. Notes that come while the file is being written share the next write."""
        if versions is None:
            self._models.pop(name, None)
        else:
            self._models[name] = tuple(sorted(versions, key=version_order))
        async with self._writing_turn:
            if (models := dict(self._models)) != self._written and not self._is_from_newer_edge:
                text = msgspec.json.encode(_Content(FORMAT, models), order="deterministic") + b"\n"
                with suppress(OSError):
                    await asyncio.to_thread(replace_files, [self._path], text)
                    self._written = models
