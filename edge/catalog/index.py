"""The repository index: every model that is served or could be, with its state."""

from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct

from edge.catalog.reconciler import Reconciler
from edge.repository.names import version_order
from edge.repository.sources.layout import ModelSource
from edge.serving.servable import ModelSnapshot


class IndexEntry(Struct, frozen=True, omit_defaults=True):
    """A model that has never been loaded has only its name."""

    name: str
    version: str = ""
    state: Literal["", "READY", "LOADING", "UNAVAILABLE"] = ""
    reason: str = ""


def index_of(reconciler: Reconciler, listed: Mapping[str, ModelSource]) -> list[IndexEntry]:
    held = {name for name, record in reconciler.records.items() if not record.unloaded}
    names = held | listed.keys() | reconciler.loading | {each.name for each in reconciler.state.registered}
    return [entry for name in sorted(names) for entry in _entries(reconciler, name)]


def _entries(reconciler: Reconciler, name: str) -> Iterator[IndexEntry]:
    record, failure = reconciler.records.get(name), reconciler.failures.get(name, "")
    served = reconciler.engine.versions(name)
    for version in sorted(record.versions, key=version_order) if record else ("",):
        if version in served:
            yield _served(served[version].status(), failure)
        elif name in reconciler.loading:
            yield IndexEntry(name, version, "LOADING")
        elif record:
            reason = "unloaded" if record.unloaded else record.versions[version].problem or record.problem
            yield IndexEntry(name, version, "UNAVAILABLE", failure or reason)
        else:
            yield IndexEntry(name, version, "UNAVAILABLE" if failure else "", failure)


def _served(model: ModelSnapshot, failure: str) -> IndexEntry:
    name, version = model.spec.name, model.spec.version
    if model.load_error and not model.loaded_workers:
        return IndexEntry(name, version, "UNAVAILABLE", model.load_error)
    if model.reason:
        return IndexEntry(name, version, *(("UNAVAILABLE", model.reason) if model.facts else ("LOADING", "")))
    return IndexEntry(name, version, "READY", failure and f"the latest load failed, so nothing changed: {failure}")
