"""Puts into words what an update changed: the versions and their hashes, and what callers can no longer send or get."""

from collections.abc import Iterator

from msgspec import Struct

from edge.core.errors import quoted
from edge.core.inference import ModelFacts
from edge.core.tensors import Shape, Signature, TensorSpec
from edge.host.logs import log
from edge.repository.names import version_order
from edge.serving.router import Router
from edge.serving.servable import Servable

_HASH_DIGITS = 12
_MOST_DIFFERENCES = 8


class Routed(Struct, frozen=True):
    """One model's routes at one moment."""

    versions: dict[str, Servable] = {}
    default: str = ""

    @classmethod
    def of(cls, router: Router, name: str) -> "Routed":
        versions = router.versions(name)
        return cls(versions, router.find(name).spec.version) if versions else cls()


def log_update(name: str, old: Routed, new: Routed) -> None:
    """Says nothing if the same workers answer the same requests as before."""
    if old == new:
        return
    log.info("%s now serves %s; before, %s", name, _described(new), _described(old))
    successions = {(version, version) for version in old.versions.keys() & new.versions.keys()}
    if old.versions and new.versions:
        successions.add((old.default, new.default))
    for old_version, new_version in sorted(successions):
        before, after = old.versions[old_version].facts, new.versions[new_version].facts
        if not (before and after):
            continue
        if found := [*_lost_task(before, after), *breaking_differences(before.signature, after.signature)]:
            more = f"; and {len(found) - _MOST_DIFFERENCES} more" if len(found) > _MOST_DIFFERENCES else ""
            listed = "; ".join(found[:_MOST_DIFFERENCES]) + more
            log.warning("%s/%s may break the callers of what it replaces: %s", name, new_version, listed)


def breaking_differences(old: Signature, new: Signature) -> Iterator[str]:
    """The ways in which a request that `old` took may be refused, or its reply be of another form."""
    old_inputs = {spec.name: spec for spec in old.inputs}
    for kind, olds, news in (("input", old.inputs, new.inputs), ("output", old.outputs, new.outputs)):
        by_name = {spec.name: spec for spec in news}
        for before in olds:
            if (after := by_name.get(before.name)) is None:
                yield f"{kind} {quoted(before.name)} ({_form(before)}) is gone"
            elif before.datatype != after.datatype or not _admits(after.shape, before.shape):
                yield f"{kind} {quoted(before.name)} was {_form(before)} and is {_form(after)}"
            elif before.classes != after.classes:
                yield f"{kind} {quoted(before.name)} has other classes, or has them in another order"
    for spec in new.inputs:
        if not spec.optional and (spec.name not in old_inputs or old_inputs[spec.name].optional):
            yield f"input {quoted(spec.name)} ({_form(spec)}) is now required"


def _lost_task(old: ModelFacts, new: ModelFacts) -> Iterator[str]:
    if old.working_task not in ("", new.working_task):
        why = f" ({new.task.problem})" if new.task and new.task.problem else ""
        yield f"it no longer works as {old.working_task}{why}"


def _admits(wide: Shape | None, narrow: Shape | None) -> bool:
    if wide is None or narrow is None:
        return wide is None
    return len(wide) == len(narrow) and all(size in (-1, other) for size, other in zip(wide, narrow, strict=True))


def _form(spec: TensorSpec) -> str:
    return f"{spec.datatype} {'of any rank' if spec.shape is None else list(spec.shape)}"


def _described(routed: Routed) -> str:
    parts = []
    for version in sorted(routed.versions, key=version_order):
        facts = routed.versions[version].facts
        notes = [f"hash {facts.content_hash[:_HASH_DIGITS]}" if facts else "not loaded"]
        notes += ["the default"] * (version == routed.default and len(routed.versions) > 1)
        parts.append(f"version {version} ({', '.join(notes)})")
    return " and ".join(parts) or "nothing"
