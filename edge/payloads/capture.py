"""Starts the configured payload processors and shows them every finished call."""

import asyncio
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from edge.core.errors import StartupError
from edge.core.settings import Settings
from edge.host.keys import Keys
from edge.host.logs import log
from edge.payloads.feed import Feed, ProcessorStatistics
from edge.payloads.headers import ReplayProof, header_filter
from edge.payloads.segments import make_private_folder
from edge.payloads.spool import is_left_unsent
from edge.payloads.uri import SPOOLS_FOLDER, ProcessorSpec, read_uris
from edge.serving.engine import Engine


class Capture:
    def __init__(self, settings: Settings, engine: Engine, keys: Keys) -> None:
        specs = read_uris(settings.payload_processor, settings.state_dir)
        for spec in specs:
            if spec.folder:
                _prepare_folder(spec)
        _warn_of_stranded_spools(specs, settings.state_dir)
        id_prefix, allowed_headers = os.urandom(8).hex(), header_filter(settings, keys)
        proof = ReplayProof(id_prefix, [spec.folder for spec in specs if spec.kind == "file"], keys)
        supervisor = engine.machine.supervisor
        self._feeds = [Feed(supervisor, spec, settings, id_prefix, allowed_headers, proof) for spec in specs]
        engine.outcomes.observers.extend(feed.observe for feed in self._feeds)

    def statistics(self) -> Sequence[ProcessorStatistics]:
        return [feed.statistics() for feed in self._feeds]

    async def close(self, deadline: float) -> None:
        """Delivers what is buffered and closes each processor, or gives up on it at the deadline."""
        await asyncio.gather(*(feed.close(deadline) for feed in self._feeds))


def _warn_of_stranded_spools(specs: Sequence[ProcessorSpec], state_dir: str) -> None:
    """They are not sent, because only the operator knows whether a new URL is the same receiver."""
    in_use = {Path(spec.folder): spec.label for spec in specs if spec.kind == "http"}
    names = ", ".join(f"{label} has the spool {folder.name}" for folder, label in in_use.items())
    remedy = f"; if its URL has changed, this folder can replace the new spool once that is empty ({names})"
    for folder in sorted(Path(state_dir, SPOOLS_FOLDER).glob("*")):
        if folder not in in_use and is_left_unsent(folder):
            log.warning("the spool %s holds calls for a receiver that is not in use%s", folder, remedy if names else "")


def _prepare_folder(spec: ProcessorSpec) -> None:
    try:
        make_private_folder(spec.folder)
        if not os.access(spec.folder, os.R_OK | os.W_OK | os.X_OK):
            # That gives no cause, and trying does.
            os.scandir(spec.folder).close()
            tempfile.TemporaryFile(dir=spec.folder).close()
    except OSError as error:
        place = spec.folder if spec.kind == "file" else f"its spool in --state-dir ({spec.folder})"
        raise StartupError(f"--payload-processor {spec.label}: cannot write to {place}: {error.strerror}") from None
