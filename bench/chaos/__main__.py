"""Kills and freezes Edge's worker under checked traffic. Any wrong answer, failed valid request or growth fails it."""

import argparse
import asyncio
import random
import resource
import signal
import statistics
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from time import perf_counter

import psutil
from msgspec import Struct

from bench.chaos import memory
from bench.chaos.traffic import BROKEN, CALLERS, FAULTS, MODEL, REPLY_TIMEOUT_S, Connection, Traffic, build_model
from bench.host import BenchError, describe_machine, say
from bench.process import serving
from bench.servers.base import Deployment
from bench.servers.edge import Edge
from edge.processes.fork_server import PROCESS_NAME

RESPONSE_TIMEOUT_S = 2
#: Before the first reading, so that caches and pools have filled.
WARMUP_KILLS = 4
#: Of every twenty kills, in turn. SIGSTOP leaves it to the server to kill the worker.
SIGNALS = [signal.SIGKILL, signal.SIGSEGV, signal.SIGKILL, signal.SIGSTOP, signal.SIGABRT] + [signal.SIGKILL] * 15
#: Allocators keep a little. One leaked slot per kill is seen by the mappings, and a leak per request is far more.
ALLOWED_GROWTH = {"front memory (MB)": 3.0, "worker memory (MB)": 3.0}
_READY = b"GET /v2/health/ready HTTP/1.1\r\nHost: localhost\r\n\r\n"


class Recovery(Struct, frozen=True):
    #: None if it was ready again before it was asked.
    not_ready_s: float | None
    answer_s: float


class Chaos:
    def __init__(self, front: psutil.Process, port: int, seed: int) -> None:
        self.traffic = Traffic(port, seed)
        self.killed: list[Recovery] = []
        self.frozen: list[Recovery] = []
        self._front, self._port = front, port
        self._random = random.Random(seed)

    async def run(self, kills: int) -> dict[str, float]:
        """Returns what the server holds once the traffic has stopped."""
        killing = asyncio.create_task(self._kill_repeatedly(kills))
        await asyncio.gather(killing, self.traffic.run(CALLERS, killing.done))
        # Connections take a moment to close, and nothing that has leaked goes away.
        readings = []
        for _ in range(10):
            await asyncio.sleep(0.1)
            readings.append(self._holdings())
        return {name: min(reading[name] for reading in readings) for name in readings[0]}

    async def _kill_repeatedly(self, kills: int) -> None:
        with closing(await Connection.open(self._port)) as connection:
            for count in range(kills):
                await asyncio.sleep(self._random.uniform(0.02, 0.3))
                (worker,) = (each for each in self._front.children() if each.name() != PROCESS_NAME)
                if count % 5 == 2:
                    worker.suspend()
                    await asyncio.sleep(self._random.uniform(0, 0.2))
                    worker.resume()
                    self.traffic.counts["pauses"] += 1
                number = SIGNALS[count % len(SIGNALS)]
                recoveries = self.frozen if number == signal.SIGSTOP else self.killed
                recoveries.append(await self._strike(worker, number, connection))
                if count % 25 == 24:
                    say(f"{count + 1} of {kills} kills")

    async def _strike(self, worker: psutil.Process, number: int, connection: Connection) -> Recovery:
        began, not_ready_s = perf_counter(), None
        worker.send_signal(number)
        was_there = True
        while was_there and not_ready_s is None:
            was_there = worker.is_running()
            if (status := (await connection.exchange(_READY))[0]) == 503:
                not_ready_s = perf_counter() - began
            elif status != 200:
                raise BenchError(f"the readiness route gave {status}")
            elif perf_counter() - began > REPLY_TIMEOUT_S:
                raise BenchError(f"the server is still ready {REPLY_TIMEOUT_S} s after signal {number}")
            elif number == signal.SIGSTOP:
                await asyncio.sleep(0.005)
        await self.traffic.send_valid(connection)
        return Recovery(not_ready_s, perf_counter() - began)

    def _holdings(self) -> dict[str, float]:
        front, workers = self._front, self._front.children(recursive=True)
        return {
            "front memory (MB)": _private_mb(front),
            "worker memory (MB)": sum(map(_private_mb, workers)),
            "front descriptors": front.num_fds(),
            "worker descriptors": sum(worker.num_fds() for worker in workers),
            "shared mappings": sum("memfd:" in mapping.path for mapping in front.memory_maps(grouped=False)),
            "front threads": front.num_threads(),
            "child processes": len(workers),
        }


def _private_mb(process: psutil.Process) -> float:
    """Without mapped files, whose share changes with whatever else runs on the machine."""
    held = process.memory_info()
    return (held.rss - held.shared) / 1e6


def _timing_row(name: str, times_s: list[float], goal: str) -> str:
    if not times_s:
        return f"| {name} | 0 | | | | {goal} |"
    ordered = sorted(1000 * each for each in times_s)
    figures = (statistics.median(ordered), ordered[len(ordered) * 95 // 100], ordered[-1])
    return f"| {name} | {len(ordered)} | {' | '.join(f'{each:.0f}' for each in figures)} | {goal} |"


def _report(chaos: Chaos, before: dict[str, float], after: dict[str, float]) -> str:
    counts = dict.fromkeys(FAULTS, 0) | dict(chaos.traffic.counts)
    lines = ["| Calls | Count |", "|---|--:|", *(f"| {name} | {count} |" for name, count in counts.items())]
    lines += ["", "| Time (ms) | Count | Median | 95th percentile | Worst | Goal |", "|---|--:|--:|--:|--:|--:|"]
    for name, recoveries, goals in (("kill", chaos.killed, ("20", "500")), ("freeze", chaos.frozen, ("", ""))):
        seen = [each.not_ready_s for each in recoveries if each.not_ready_s is not None]
        lines.append(_timing_row(f"{name} to not ready", seen, goals[0]))
        lines.append(_timing_row(f"{name} to next answer", [each.answer_s for each in recoveries], goals[1]))
    lines += ["", "| Held | Before | After |", "|---|--:|--:|"]
    lines += [f"| {name} | {round(before[name], 1):g} | {round(after[name], 1):g} |" for name in before]
    return "\n".join([*lines, "", *(f"{name}: {value}" for name, value in describe_machine().items())])


def main() -> list[str]:
    """Returns what went wrong. A missed goal for a time of recovery does not count."""
    parser = argparse.ArgumentParser("python -m bench.chaos", description=__doc__)
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--kills", type=int, default=200, help="default: 200; 12 is the short form")
    modes.add_argument("--memory", action="store_true", help="cap the server at 1 GiB, and add callers that abuse it")
    parser.add_argument("--seconds", type=int, help=f"of --memory. Default: {memory.FULL_RUN_S}; 20 is the short form")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-express", action="store_true", help="send everything through the Litestar app")
    options = parser.parse_args()
    if options.kills < 1:
        parser.error(f"--kills is {options.kills}, expected 1 or more")
    if options.seconds is not None and (options.seconds < 1 or not options.memory):
        parser.error(f"--seconds is {options.seconds}, expected 1 or more, and --memory with it")
    # Workers inherit this, and would otherwise leave a core file for each SIGSEGV.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    flags = ["--no-express"] * options.no_express
    if options.memory:
        return memory.run(options.seconds or memory.FULL_RUN_S, options.seed, flags)
    with tempfile.TemporaryDirectory(prefix="edge-chaos-") as folder:
        deployment = Deployment(MODEL, build_model(Path(folder)), {"responseTimeout": RESPONSE_TIMEOUT_S})
        with serving(Edge(flags=flags), [deployment]) as running:
            (front,) = psutil.Process().children()
            chaos = Chaos(front, running.ports.http, options.seed)
            try:
                before = asyncio.run(chaos.run(WARMUP_KILLS))
                chaos.killed.clear()
                chaos.frozen.clear()
                after = asyncio.run(chaos.run(options.kills))
            except (*BROKEN, psutil.Error) as error:
                log = (running.folder / "log").read_text(errors="replace")
                raise BenchError(f"the run broke off: {error!r}\n{log[-3000:]}") from None
            log = (running.folder / "log").read_text(errors="replace")
    print(_report(chaos, before, after))
    problems = [f"{name} grew" for name in before if after[name] - before[name] > ALLOWED_GROWTH.get(name, 0)]
    if "batching is on" not in log:
        problems.append("the model was not batched, so no request had batch-mates")
    if "\n    Traceback" in log:
        problems.append(f"the server logged a traceback:\n{log[log.index('    Traceback') :][:2000]}")
    return chaos.traffic.examples + problems


if __name__ == "__main__":
    # The server runs in a session of its own, so only unwinding stops it.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        sys.exit("\n".join(main()) or 0)
    except BenchError as failure:
        sys.exit(str(failure))
    except KeyboardInterrupt:
        sys.exit(130)
