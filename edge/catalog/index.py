"""The repository index: every model that is served or could be, with its state."""

from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct

from edge.catalog.ledger import Ledger
from edge.repository.names import version_order
from edge.repository.sources.layout import ModelSource
from edge.serving.deployment import Deployment
from edge.serving.health import why_version_not_ready


class IndexEntry(Struct, frozen=True, omit_defaults=True):
    """A model that has never been loaded has only its name."""

    name: str
    version: str = ""
    state: Literal["", "READY", "LOADING", "UNAVAILABLE"] = ""
    reason: str = ""


def index_of(ledger: Ledger, listed: Mapping[str, ModelSource]) -> list[IndexEntry]:
    held = {name for name, holding in ledger.holdings.items() if not holding.unloaded}
    names = held | listed.keys() | ledger.loading | {each.name for each in ledger.state.registered}
    return [entry for name in sorted(names) for entry in _entries(ledger, name)]


def _entries(ledger: Ledger, name: str) -> Iterator[IndexEntry]:
    holding, failure = ledger.holdings.get(name), ledger.failures.get(name, "")
    deployments = ledger.engine.versions(name)
    for version in sorted(holding.versions, key=version_order) if holding else ("",):
        if version in deployments:
            yield _served(deployments[version], failure)
        elif name in ledger.loading:
            yield IndexEntry(name, version, "LOADING")
        elif holding:
            reason = "unloaded" if holding.unloaded else holding.versions[version].problem or holding.problem
            yield IndexEntry(name, version, "UNAVAILABLE", failure or reason)
        else:
            yield IndexEntry(name, version, "UNAVAILABLE" if failure else "", failure)


def _served(deployment: Deployment, failure: str) -> IndexEntry:
    name, version, pool = deployment.spec.name, deployment.spec.version, deployment.pool
    if pool.load_error and not pool.loaded_workers:
        return IndexEntry(name, version, "UNAVAILABLE", pool.load_error)
    if reason := why_version_not_ready(deployment):
        return IndexEntry(name, version, *(("UNAVAILABLE", reason) if deployment.facts else ("LOADING", "")))
    return IndexEntry(name, version, "READY", failure and f"the latest load failed, so nothing changed: {failure}")
