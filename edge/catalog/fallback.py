"""Keeps a restart from taking down a model whose new version cannot load: those that were last served stand in.

It goes back no further: a version that has been served, and then cannot load, is a fault and not an update.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from msgspec import structs

from edge.catalog.reconciler import Reconciler
from edge.catalog.records import ModelRecord, plan
from edge.core.errors import EdgeError, LoadError


def start(reconciler: Reconciler, record: ModelRecord) -> ModelRecord:
    """Serves the record or, if a new version's files cannot be read, what was last served. Returns which it was."""
    earlier = _as_last_served(reconciler, record) if record.problem else None
    reconciler.start(earlier or record)
    if earlier or (record.problem and reconciler.engine.versions(record.name)):
        reconciler.report_failure(record.name, record.problem)
    return earlier or record


async def see_through(reconciler: Reconciler, record: ModelRecord) -> None:
    """Waits for the first load of a model that `start` has routed, and then notes it as served or falls back."""
    name, last = record.name, reconciler.last_served.versions(record.name) or ()
    routed = reconciler.engine.versions(name).keys()
    if not routed or routed == set(last) or record.problem:
        return
    # One that loads on demand is tried only where there is something to fall back to.
    problems = await _load_problems(reconciler, name, on_demand_too=routed - set(last) if last else ())

    async def conclude() -> None:
        if reconciler.records.get(name) is not record:
            return
        if not problems:
            await reconciler.last_served.note(name, routed)
        elif problems.keys().isdisjoint(last) and (
            earlier := await asyncio.to_thread(_as_last_served, reconciler, record)
        ):
            await reconciler.apply(earlier, reconciler.state.choices(name))
            reconciler.report_failure(name, "; ".join(problems.values()))

    # If the old ones cannot load either, the new ones go on being tried.
    with suppress(EdgeError):
        await reconciler.edit(name, conclude)


async def _load_problems(reconciler: Reconciler, name: str, on_demand_too: Collection[str]) -> dict[str, str]:
    problems = {}
    for version, servable in reconciler.engine.versions(name).items():
        try:
            if servable.spec.settings.min_workers:
                await servable.loaded(1)
            elif version in on_demand_too:
                await servable.loaded(1)
                reconciler.engine.shed_spare_workers(name, version)
        except LoadError as error:
            problems[version] = f"version {version}: {error}"
    return problems


def _as_last_served(reconciler: Reconciler, record: ModelRecord) -> ModelRecord | None:
    """None unless the highest of those versions is still there, and they can be served. It blocks."""
    if not (last := reconciler.last_served.versions(record.name)):
        return None
    choices = reconciler.state.choices(record.name)
    if choices.default_version not in ("", *last):
        return None
    earlier = reconciler.reader.read(record, choices, among=last)
    if last[-1] not in earlier.versions or not plan(earlier, choices)[0]:
        return None
    return structs.replace(earlier, stamp=record.stamp, is_held_back=True)
