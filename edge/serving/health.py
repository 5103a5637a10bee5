"""Whether the server and its models are ready and healthy. Each function gives the reason why not, or ""."""

from collections.abc import Callable

from edge.core.errors import EdgeError
from edge.serving.engine import Engine
from edge.serving.servable import ModelSnapshot

_SHUTTING_DOWN = "the server is shutting down"


def why_model_not_ready(engine: Engine, name: str, version: str = "") -> str:
    try:
        if engine.stopping:
            return _SHUTTING_DOWN
        # Under a split, one of the versions that get its requests now.
        return engine.find(name, version or next(iter(engine.traffic.shares(name)))).status().reason
    except EdgeError as error:
        return str(error)


def why_not_ready(engine: Engine, strict: bool) -> str:
    if engine.stopping:
        return _SHUTTING_DOWN
    if not strict and any(not each.status().reason for each in engine.servables()):
        return ""
    return "; ".join(_problems(engine, lambda model: model.reason) + _unreadable(engine))


def why_unhealthy(engine: Engine) -> str:
    """For `/ping`: which models have fewer active workers than their minimum."""
    return "; ".join(_unreadable(engine) + _problems(engine, _shortage))


def _shortage(model: ModelSnapshot) -> str:
    least = model.spec.settings.min_workers
    return f"{model.active_workers} of {least} workers are active" if model.active_workers < least else ""


def _problems(engine: Engine, find: Callable[[ModelSnapshot], str]) -> list[str]:
    """A shadow or a weighted version does not count while others answer for it."""
    return [
        f"{model.spec.name}/{model.spec.version}: {problem}"
        for model in [each.status() for each in engine.servables()]
        if (problem := find(model)) and not engine.traffic.is_covered(model.spec.name, model.spec.version)
    ]


def _unreadable(engine: Engine) -> list[str]:
    return [
        f"{name}/{version}: cannot load: {why}" if version else f"{name}: cannot load: {why}"
        for name, version, why in engine.unread()
        if not (version and engine.traffic.is_covered(name, version))
    ]
