"""Closed-loop HTTP load from wrk, and the figures of a server under it."""

import math
import signal
import subprocess
import time
from pathlib import Path

import msgspec

from bench.figures import Run
from bench.host import BenchError
from bench.process import HOST, Running
from bench.samples import Body, encode_request
from bench.servers.base import Deployment
from bench.workloads import Workload, trace_header


class Totals(msgspec.Struct, frozen=True):
    requests: int
    duration_us: int
    p50_us: int
    p99_us: int
    refused: int
    socket_errors: int


class Load:
    """One workload for one deployment, whose answers are checked before any load is sent."""

    def __init__(self, running: Running, deployment: Deployment, workload: Workload, given: Body | None = None) -> None:
        """`given` is sent in place of the sample, and its answer is the caller's to check."""
        running.check_answers(deployment, workload)
        self._running = running
        self._arguments = ["--threads=1", f"--connections={workload.connections}", "--timeout=30s"]
        self._arguments += [f"--script={Path(__file__).with_name('wrk.lua')}"]
        self._arguments += [f"http://{HOST}:{running.ports.http}{running.server.infer_path(deployment.name)}", "--"]
        samples = deployment.model.samples[: None if workload.mixed else 1]
        for index, sample in enumerate(samples):
            body = given or encode_request(sample, workload.encoding)
            file = running.folder / f"{deployment.name}-{workload.name}-{index}-{id(self)}.body"
            file.write_bytes(body.content)
            # wrk holds each request whole. A prime count keeps a connection from getting the same one again.
            count = 1 if workload.mixed or not workload.traced else 251 if len(body.content) < 10_000 else 3
            for number in range(index * count + 1, (index + 1) * count + 1):
                self._arguments += [str(file), str(body.header_bytes), trace_header(number) if workload.traced else "0"]

    def warm_up(self, seconds: float | None = None) -> None:
        self._send(seconds or self._running.server.warmup_s)
        self._running.settle()

    def measure(self, seconds: float) -> Run:
        cpu_before_s = self._running.cpu_s()
        totals = self._send(seconds)
        cpu_s, pss_mb = self._running.cpu_s() - cpu_before_s, self._running.pss_mb()
        if not totals.requests:
            raise BenchError(f"no answer in {seconds:g} s")
        return Run(
            rate=totals.requests / totals.duration_us * 1e6,
            p50_ms=totals.p50_us / 1e3,
            p99_ms=totals.p99_us / 1e3,
            cpu_us=cpu_s / totals.requests * 1e6,
            pss_mb=pss_mb,
            ready_s=self._running.ready_s,
        )

    def _send(self, seconds: float) -> Totals:
        command = ["wrk", f"--duration={math.ceil(seconds)}s", *self._arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as wrk:
            if seconds % 1:
                # wrk counts in whole seconds, but reports as usual when it is interrupted.
                time.sleep(seconds)
                wrk.send_signal(signal.SIGINT)
            output = wrk.communicate()[0].strip()
        if wrk.returncode:
            raise BenchError(f"wrk ended with {wrk.returncode}: {output}")
        totals = msgspec.json.decode(output.rpartition("\n")[2], type=Totals)
        if totals.refused or totals.socket_errors:
            raise BenchError(
                f"{totals.refused} error replies and {totals.socket_errors} socket errors in {totals.requests} requests"
            )
        return totals
