"""Lays out a server's status for a terminal."""

from collections import Counter
from collections.abc import Iterator
from datetime import timedelta

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from edge.core.settings import MIB
from edge.host.logs import printable
from edge.telemetry.status import ModelStatus, ServerStatus, Totals

_STATE_STYLES = {"ready": "green", "on_demand": "dim", "loading": "yellow", "recovering": "yellow", "failed": "red"}


def plain(text: str, style: str = "") -> Text:
    """Names and errors hold neither markup nor escape sequences after this."""
    return Text(printable(text), style)


def render(status: ServerStatus, before: ServerStatus | None) -> RenderableType:
    """With an earlier reading of the same server, traffic is what happened since then."""
    if before and (before.pid != status.pid or before.uptime_s >= status.uptime_s):
        before = None
    memory_bytes = status.memory_bytes + sum(map(_memory_bytes, status.models))
    heading = Text.assemble(
        plain(f"{status.name} {status.version} is ", "bold"),
        ("ready", "bold green") if status.ready else ("not ready", "bold red"),
        f": pid {status.pid}, up {timedelta(seconds=int(status.uptime_s))}, {memory_bytes // MIB} MiB in all\n",
    )
    # Two narrow tables, because one would not fit in 80 columns.
    workers = _table(("MODEL", "STATE", "WORKERS", "DEVICE"), ("MEMORY", "RESTARTS"))
    counts = ("OK/S", "FAILED/S") if before else ("ANSWERED", "FAILED")
    traffic = _table(("MODEL",), ("QUEUE", *counts, "MEAN LATENCY", "BATCH"))
    earlier = {_label(model): model.totals for model in before.models} if before else {}
    seconds = status.uptime_s - before.uptime_s if before else 0
    for model in status.models:
        name, state = plain(_label(model)), plain(model.state.replace("_", " "), _STATE_STYLES[model.state])
        workers.add_row(name, state, *map(plain, _worker_cells(model)))
        if model.version:
            traffic.add_row(name, *map(plain, _traffic_cells(model, earlier.get(_label(model), Totals()), seconds)))
    notes = [plain(f"{_label(model)}: {note}") for model in status.models for note in _notes(model)]
    if not status.ready and not any(model.reason for model in status.models):
        notes.append(plain(status.reason))
    tables = [workers, "", traffic, ""] if status.models else ["No model is served."]
    return Group(heading, *tables, *notes)


def _table(texts: tuple[str, ...], numbers: tuple[str, ...]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for title in (*texts, *numbers):
        table.add_column(title, justify="right" if title in numbers else "left", overflow="fold")
    return table


def _label(model: ModelStatus) -> str:
    return f"{model.name}/{model.version}" if model.version else model.name


def _memory_bytes(model: ModelStatus) -> int:
    return sum(worker.memory_bytes for worker in model.workers)


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())


def _worker_cells(model: ModelStatus) -> tuple[str, ...]:
    return (
        _counted(Counter(worker.state for worker in model.workers)) or "-",
        ", ".join(sorted({worker.device for worker in model.workers} - {""})) or "-",
        f"{_memory_bytes(model) // MIB} MiB" if _memory_bytes(model) else "-",
        _counted(model.restarts) or "-",
    )


def _traffic_cells(model: ModelStatus, old: Totals, seconds: float) -> tuple[str, ...]:
    new = model.totals
    # A model that was unloaded and loaded again counts from zero.
    if new.successes < old.successes or new.failures < old.failures:
        old = Totals()
    successes, runs = new.successes - old.successes, new.runs - old.runs
    rows = f"{(new.rows - old.rows) / runs:.1f}" if runs else "-"
    return (
        f"{model.queued_requests}/{model.queue_limit}",
        *(f"{count / seconds:.1f}" if seconds else str(count) for count in (successes, new.failures - old.failures)),
        f"{(new.latency_s - old.latency_s) / successes * 1000:.2f} ms" if successes else "-",
        f"{rows}/{model.batch_size}" if model.batch_size else "off" if model.batching_reason else "-",
    )


def _notes(model: ModelStatus) -> Iterator[str]:
    if model.reason and model.state != "loading":
        yield model.reason
    if model.unproved_reason:
        yield model.unproved_reason
    if model.last_restart and model.state != "failed":
        yield f"last restart: a worker {model.last_restart}"
    if model.batching_reason and not model.batch_size:
        yield f"batching is off: {model.batching_reason}"
