"""`edge status`: reads a running server's status, and lays it out for a terminal."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from functools import partial

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from edge.catalog.catalog import Update
from edge.core.errors import StartupError
from edge.core.settings import MIB
from edge.host.certificate import as_date
from edge.telemetry.status import MemoryStatus, ModelStatus, ServerStatus, Totals
from edge.telemetry.traffic import TrafficStatus
from edge.tools.client import Client, NoAnswer
from edge.tools.terminal import plain, table

_WATCH_EVERY_S = 1
_STATE_STYLES = {"ready": "green", "on_demand": "dim", "loading": "yellow", "recovering": "yellow", "failed": "red"}


def show_status(client: Client, *, watch: bool, as_json: bool) -> None:
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(client, as_json)
    else:
        body, status = _read(client)
        _print_json(body) if as_json else Console().print(_render(status, None))


def _watch(client: Client, as_json: bool) -> None:
    console, before = Console(), None
    # Anywhere but on a terminal, each reading follows the last.
    live = Live(console=console, auto_refresh=False) if console.is_terminal and not as_json else None
    show = partial(live.update, refresh=True) if live else console.print
    with live or contextlib.nullcontext():
        while True:
            try:
                body, status = _read(client)
            except NoAnswer as error:
                before = None
                show(plain(str(error), "red")) if live else print(f"edge: {error}", file=sys.stderr)
            else:
                _print_json(body) if as_json else show(_render(status, before))
                before = status
            time.sleep(_WATCH_EVERY_S)


def _print_json(body: bytes) -> None:
    sys.stdout.buffer.write(body + b"\n")
    sys.stdout.buffer.flush()


def _read(client: Client) -> tuple[bytes, ServerStatus]:
    reply = client.call("GET", "/status")
    try:
        return reply.body, msgspec.json.decode(reply.body, type=ServerStatus)
    except (msgspec.DecodeError, UnicodeError):
        if reply.status >= 500:
            raise NoAnswer(client.name, f"it gave {reply.status}") from None
        problem = f"{client.name} gave {reply.status} and no status; is that the server's --http-port?"
        raise StartupError(problem) from None


def _render(status: ServerStatus, before: ServerStatus | None) -> RenderableType:
    """With an earlier reading of the same server, traffic is what happened since then."""
    if before and (before.pid != status.pid or before.uptime_s >= status.uptime_s):
        before = None
    memory_bytes = status.memory_bytes + sum(map(_memory_bytes, status.models))
    has_failed_update = any(update.state == "failed" for update in status.updates)
    heading = Text.assemble(
        plain(f"{status.name} {status.version} is ", "bold"),
        ("ready", "bold green") if status.ready else ("not ready", "bold red"),
        (", but an update failed" if status.ready and has_failed_update else "", "bold yellow"),
        f": pid {status.pid}, up {timedelta(seconds=int(status.uptime_s))}, {memory_bytes // MIB} MiB in all\n",
        _budget(status.memory),
    )
    # Two narrow tables, because one would not fit in 80 columns.
    workers = table(("MODEL", "STATE", "WORKERS", "DEVICE"), ("MEMORY", "BUDGET", "RESTARTS"))
    counts = ("OK/S", "FAILED/S") if before else ("ANSWERED", "FAILED")
    traffic = table(("MODEL",), ("QUEUE", *counts, "MEAN LATENCY", "BATCH"))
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
    notes += map(_update_note, status.updates)
    notes += map(_traffic_note, status.traffic)
    notes += [plain(f"{problem}; what was read before stays", "red") for problem in status.credential_problems.values()]
    if status.certificate_expiry:
        notes.append(plain(f"the certificate is valid until {as_date(status.certificate_expiry)}"))
    tables = [workers, "", traffic, ""] if status.models else ["No model is served."]
    return Group(heading, *tables, *notes)


def _traffic_note(traffic: TrafficStatus) -> Text:
    text = ", ".join(f"{share:.1%} to version {version}" for version, share in traffic.shares.items())
    if shadow := traffic.shadow:
        text += f"; as the shadow, {shadow.version} differs on {shadow.differing} of {shadow.compared}"
        text += f" and failed {shadow.copies.failures}"
    return plain(f"{traffic.name}: {text}")


def _update_note(update: Update) -> Text:
    age, served = timedelta(seconds=int(update.age_s)), ", ".join(update.served_versions)
    meanwhile = f"still served: version {served}" if served else "nothing is served"
    if update.state == "loading":
        return plain(f"{update.name}: loading version {', '.join(update.versions)} for {age} ({meanwhile})", "yellow")
    return plain(f"{update.name}: an update failed {age} ago ({meanwhile}): {update.reason}", "red")


def _budget(memory: MemoryStatus) -> str:
    parts = {"server": memory.server_bytes, "models": memory.model_bytes, "runs": memory.run_bytes}
    parts |= {"requests": memory.request_bytes, "margin": memory.margin_bytes}
    shares = ", ".join(f"{name} {size_bytes // MIB}" for name, size_bytes in parts.items())
    return f"budget: {sum(parts.values()) // MIB} of {memory.limit_bytes // MIB} MiB ({shares})\n"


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
        f"{budget_bytes // MIB} MiB" if (budget_bytes := model.model_bytes + model.run_bytes) else "-",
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
