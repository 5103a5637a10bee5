"""Wires the parts into a running server, and takes them down in order."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

import uvloop
from msgspec import structs

from edge.catalog.catalog import Catalog
from edge.core.settings import MIB, Settings
from edge.host import tuning
from edge.host.cores import memory_limit, usable_cores
from edge.host.credentials import Credentials
from edge.host.logs import log, start_logging
from edge.processes.supervisor import Supervisor
from edge.repository.sources.layout import ModelSource
from edge.server import systemd
from edge.server.ports import Port, open_ports, remove_if_stale
from edge.serving.engine import Engine
from edge.serving.resources import Machine
from edge.telemetry.tracing.config import read_config

if TYPE_CHECKING:
    from edge.payloads.capture import Capture

# The end of `--exit-timeout-secs` is kept for writing the last replies and flushing payloads.
_CLOSING_SHARE = 0.1
# Wrappers such as `timeout` pass on a signal that the whole group has had, so it comes twice.
_SAME_SIGNAL_S = 0.5


def serve(settings: Settings, find_models: Callable[[], list[ModelSource]]) -> None:
    # As PID 1 there is no default action to rely on, and a download must be interruptible.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    start_logging(settings.log_format == "json", settings.log_level)
    credentials, ports = Credentials(settings), open_ports(settings)
    uvloop.run(_run(with_memory_bounds(settings), find_models(), ports, credentials))


def with_memory_bounds(settings: Settings) -> Settings:
    """Fills in `--memory-limit`, and the bounds that follow it unless they are given."""
    limit_bytes = settings.memory_limit or memory_limit()
    return structs.replace(
        settings,
        memory_limit=limit_bytes,
        max_body_bytes=settings.max_body_bytes or min(limit_bytes // 4, 512 * MIB),
        max_queued_bytes=settings.max_queued_bytes or min(limit_bytes // 4, 1024 * MIB),
    )


def create_engine(settings: Settings) -> Engine:
    settings, cores = with_memory_bounds(settings), usable_cores()
    supervisor = Supervisor(max(4, cores), settings.recovery_stable_secs, forked_role="worker")
    machine = Machine(supervisor, cores, settings.memory_limit, settings.state_dir)
    engine = Engine(machine, settings.max_queued_requests, settings.max_queued_bytes, settings.max_loaded_models)
    if settings.cache_bytes:
        from edge.serving.cache.cached import ResponseCache

        engine.cache = ResponseCache(settings.cache_bytes)
    return engine


async def _run(settings: Settings, sources: list[ModelSource], ports: list[Port], credentials: Credentials) -> None:
    loop, signals = asyncio.get_running_loop(), asyncio.Queue[float]()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: signals.put_nowait(monotonic()))
    loop.add_signal_handler(signal.SIGHUP, credentials.read_now)
    engine = create_engine(settings)
    capture = _start_capture(settings, engine, credentials)
    catalog = Catalog(settings, engine, sources)
    catalog.start()
    # The first workers load while the web stack is imported.
    await asyncio.sleep(0)
    from edge.server import listeners
    from edge.server.banner import show_when_loaded
    from edge.telemetry.metrics import Metrics
    from edge.telemetry.tracing.tracer import Tracer

    tracer = Tracer(read_config(settings.trace_config, os.environ), settings.slow_request_ms, engine.machine.supervisor)
    metrics = Metrics(settings, engine, catalog, credentials, capture, tracer)
    context = listeners.create_context(settings, engine, catalog, credentials, metrics, tracer)
    servers, addresses = await listeners.listen(context, ports), {port.name: port.address for port in ports}
    closers = [each.close for each in (*servers, engine.machine.supervisor.launcher, capture, tracer) if each]
    log.info("listening", extra={"fields": addresses})
    tuning.once_started(settings.memory_limit)
    url = f"{servers[0].scheme}://{addresses['http']}"
    banner = asyncio.create_task(show_when_loaded(settings, engine, catalog, url))
    notifier = asyncio.create_task(systemd.keep_informed(banner))
    renewer = asyncio.create_task(credentials.follow(partial(listeners.renew_certificate, servers)))

    signalled = await signals.get()
    log.info("shutting down; signal again to stop at once")
    systemd.notify("STOPPING=1")
    banner.cancel()

    async def shut_down() -> None:
        deadline = monotonic() + settings.exit_timeout_secs * (1 - _CLOSING_SHARE / 2)
        engine.stopping = True
        for server in servers:
            server.keeps_connections = False
        catalog.close()
        await asyncio.sleep(settings.shutdown_delay_secs)
        await engine.close(deadline - settings.exit_timeout_secs * _CLOSING_SHARE)
        await asyncio.gather(*(close(deadline) for close in closers))

    async def signalled_again() -> None:
        while await signals.get() - signalled < _SAME_SIGNAL_S:
            pass

    ways_out = [asyncio.create_task(shut_down()), asyncio.create_task(signalled_again())]
    done, _ = await asyncio.wait(ways_out, timeout=settings.exit_timeout_secs, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()
    notifier.cancel()
    renewer.cancel()
    if settings.unix_socket:
        remove_if_stale(settings.unix_socket)
    log.info("stopped")
    logging.shutdown()
    # A thread may be deep in a download or a large body. Children die with this process.
    os._exit(0)


def _start_capture(settings: Settings, engine: Engine, credentials: Credentials) -> "Capture | None":
    if not settings.payload_processor:
        return None
    from edge.payloads.capture import Capture

    return Capture(settings, engine, credentials.keys)
