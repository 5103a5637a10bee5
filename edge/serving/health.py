"""Whether the server and its models are ready and healthy. Each function gives the reason why not, or ""."""

from time import monotonic

from edge.core.errors import EdgeError
from edge.processes.health import can_infer, is_active, why_cannot_infer
from edge.serving.deployment import Deployment
from edge.serving.engine import Engine

_SHUTTING_DOWN = "the server is shutting down"


def why_version_not_ready(deployment: Deployment) -> str:
    now, pool = monotonic(), deployment.pool
    if any(can_infer(worker.row, now) for worker in pool.workers):
        return ""
    if pool.load_error:
        return f"cannot load: {pool.load_error}"
    # Unloaded, or loading for a request, is how an on-demand model should be.
    if deployment.on_demand and not any(worker.row.has_loaded for worker in pool.workers):
        return ""
    if deployment.facts is None:
        return "loading"
    return f"no worker can infer ({', '.join(why_cannot_infer(worker.row) for worker in pool.workers)})"


def why_model_not_ready(engine: Engine, name: str, version: str = "") -> str:
    try:
        return _SHUTTING_DOWN if engine.stopping else why_version_not_ready(engine.find(name, version))
    except EdgeError as error:
        return str(error)


def why_not_ready(engine: Engine, strict: bool) -> str:
    if engine.stopping:
        return _SHUTTING_DOWN
    reasons = [(_label(each), why_version_not_ready(each)) for each in engine.deployments()] + _unreadable(engine)
    if not strict and any(not reason for _, reason in reasons):
        return ""
    return "; ".join(f"{label}: {reason}" for label, reason in reasons if reason)


def why_unhealthy(engine: Engine) -> str:
    """For `/ping`: which models have fewer active workers than their minimum."""
    now, short = monotonic(), _unreadable(engine)
    for deployment in engine.deployments():
        settings, rows = deployment.spec.settings, [worker.row for worker in deployment.pool.workers]
        active = sum(is_active(row, now, settings.max_retry_timeout_s) for row in rows)
        # A model that has failed without ever loading gets no grace.
        if deployment.facts is None and any(row.recovering_since for row in rows):
            active = 0
        if active < settings.min_workers:
            short.append((_label(deployment), f"{active} of {settings.min_workers} workers are active"))
    return "; ".join(f"{label}: {reason}" for label, reason in short)


def _label(deployment: Deployment) -> str:
    return f"{deployment.spec.name}/{deployment.spec.version}"


def _unreadable(engine: Engine) -> list[tuple[str, str]]:
    return [(name, f"cannot load: {why}") for name, why in engine.unreadable.items() if not engine.versions(name)]
