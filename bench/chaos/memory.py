"""The memory run: abuses, checked traffic and worker kills all at once, against a server under a real cap."""

import asyncio
import itertools
import json
import random
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from time import monotonic

import msgspec
import psutil

from bench.chaos import mix
from bench.chaos.pinger import RATE_PER_S, Pings
from bench.chaos.traffic import BROKEN, CALLERS, FAULTS, MODEL, Connection, Traffic, build_model
from bench.host import child_environment, describe_machine, say
from bench.memory_cap import MIB, MemoryCap, limit_descriptors
from bench.process import HOST, serving
from bench.servers.base import Deployment, Launch, Ports
from bench.servers.edge import Edge

FULL_RUN_S = 600
PING_GOAL_MS = 50
#: In turn.
_VICTIMS = [name for other in mix.KILLABLE for name in (MODEL, MODEL, MODEL, other)]
_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGKILL)
_STATUS = f"GET /status HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode()


class CappedEdge(Edge):
    """Edge under the cap and the limit on descriptors, with the models that the abuses need."""

    def __init__(self, cap: MemoryCap, flags: list[str]) -> None:
        super().__init__(flags=[*mix.FLAGS, *cap.flags, *flags])
        self._launcher = [*cap.launcher, *limit_descriptors(mix.DESCRIPTORS)]

    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        launch = super().configure(folder, ports, deployments)
        mix.add_models(folder / "models")
        return Launch([*self._launcher, *launch.command], launch.environment)


class MemoryChaos:
    """Keeps up checked traffic and kills for as long as the abuses go on."""

    def __init__(self, front: psutil.Process, ports: Ports, seed: int) -> None:
        self.traffic, self.mix = Traffic(ports.http, seed), mix.Mix(ports, seed)
        #: By model: the workers that were killed here, and all that the server has seen die.
        self.kills: Counter[str] = Counter()
        self.crashes: Counter[str] = Counter()
        self._front, self._port = front, ports.http
        self._random = random.Random(seed)
        self._is_over = False

    def is_front_alive(self) -> bool:
        return bool(self._front.status() != psutil.STATUS_ZOMBIE)

    async def run(self, duration_s: float) -> None:
        """The round that is under way when the time is up is finished, so every abuse runs."""
        try:
            await asyncio.gather(
                self._kill_repeatedly(),
                self.traffic.run(CALLERS, lambda: self._is_over),
                asyncio.to_thread(self._abuse, duration_s),
            )
        finally:
            self._is_over = True

    def _abuse(self, duration_s: float) -> None:
        began = monotonic()
        while monotonic() - began < duration_s and not self._is_over:
            self.mix.run_round(lambda: self._is_over)
            say(f"{monotonic() - began:.0f} of {duration_s} s")
        self._is_over = True

    async def _kill_repeatedly(self) -> None:
        with closing(await Connection.open(self._port)) as connection:
            for model, number in zip(itertools.cycle(_VICTIMS), itertools.cycle(_SIGNALS)):
                await asyncio.sleep(self._random.uniform(0.1, 0.9))
                statuses = json.loads((await connection.exchange(_STATUS))[1])["models"]
                self.crashes = Counter({each["name"]: each["restarts"].get("crash", 0) for each in statuses})
                if self._is_over:
                    return
                pids = {worker["pid"] for each in statuses if each["name"] == model for worker in each["workers"]}
                for worker in self._front.children():
                    if worker.pid in pids:
                        with suppress(psutil.NoSuchProcess):
                            worker.send_signal(number)
                            self.kills[model] += 1


def judge_pings(pings: Pings, *, is_timed: bool) -> list[str]:
    problems = [f"/ping failed {len(pings.failures)} times, first with {each}" for each in pings.failures[:1]]
    if is_timed and (p99_ms := pings.percentile_ms(99)) >= PING_GOAL_MS:
        problems.append(f"the p99 of /ping was {p99_ms:.1f} ms, expected under {PING_GOAL_MS}")
    return problems


def _report(chaos: MemoryChaos, cap: MemoryCap, pings: Pings) -> str:
    lines = ["| Abuse | Runs | Answers |", "|---|--:|---|"]
    for tally in chaos.mix.tallies:
        answers = ", ".join(f"{status}: {count}" for status, count in sorted(tally.statuses.items()))
        lines.append(f"| {tally.abuse.name} | {tally.runs} | {answers} |")
    counts = dict.fromkeys(FAULTS, 0) | dict(chaos.traffic.counts)
    counts |= {"kills of their worker": chaos.kills[MODEL], "kills of others": chaos.kills.total() - chaos.kills[MODEL]}
    lines += ["", f"Left out: {mix.LEFT_OUT}.", "", "| Checked calls | Count |", "|---|--:|"]
    lines += [f"| {name} | {count} |" for name, count in counts.items()]
    latencies = " | ".join(f"{pings.percentile_ms(percent):.1f}" for percent in (50, 99, 100))
    lines += ["", "| Time (ms) | Count | Median | 99th percentile | Worst | Goal |", "|---|--:|--:|--:|--:|--:|"]
    lines += [f"| /ping, {RATE_PER_S} a second | {len(pings.latencies_s)} | {latencies} | {PING_GOAL_MS} |", ""]
    facts = {
        "cap": f"{cap.limit_bytes // MIB} MiB, by {'a cgroup' if cap.cgroup else '--memory-limit and a watchdog'}",
        "greatest sum of PSS": f"{cap.peak_pss_bytes // MIB} MiB",
        **({"killed by the kernel": str(cap.cgroup.count_kills())} if cap.cgroup else {}),
    }
    return "\n".join([*lines, *(f"{name}: {value}" for name, value in (facts | describe_machine()).items())])


def run(duration_s: int, seed: int, flags: list[str]) -> list[str]:
    """Prints the report, and returns what went wrong. Only a full run is held to a time."""
    problems, is_full = [], duration_s >= FULL_RUN_S
    with closing(MemoryCap(mix.LIMIT_BYTES)) as cap, tempfile.TemporaryDirectory(prefix="edge-chaos-") as folder:
        with serving(CappedEdge(cap, flags), [Deployment(MODEL, build_model(Path(folder)))]) as running:
            (front,) = psutil.Process().children()
            cap.watch(front.pid)
            chaos = MemoryChaos(front, running.ports, seed)
            command = [sys.executable, "-m", "bench.chaos.pinger", str(running.ports.http)]
            pipe = subprocess.PIPE
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=child_environment()) as pinger:
                try:
                    asyncio.run(chaos.run(duration_s))
                except BROKEN as error:
                    problems.append(f"the run broke off: {error!r}")
                pings = msgspec.json.decode(pinger.communicate()[0], type=Pings)
            log = (running.folder / "log").read_text(errors="replace")
            if not chaos.is_front_alive():
                problems.append(f"the front died:\n{log[-3000:]}")
        print(_report(chaos, cap, pings))
        problems += cap.problems()
    problems += chaos.traffic.examples + judge_pings(pings, is_timed=is_full)
    problems += [problem for tally in chaos.mix.tallies for problem in tally.problems(needs_proof=is_full)]
    problems += [f"{count} workers of {name} died unasked" for name, count in (chaos.crashes - chaos.kills).items()]
    if not (chaos.kills[MODEL] and chaos.traffic.counts["right answers"]):
        problems.append("no worker was killed under checked traffic")
    if "\n    Traceback" in log:
        problems.append(f"the server logged a traceback:\n{log[log.index('    Traceback') :][:2000]}")
    return problems
