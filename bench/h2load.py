"""Closed-loop gRPC load from h2load, and the figures of a server under it."""

import re
import statistics
import subprocess

from bench.figures import Run
from bench.host import BenchError, require_tool, run_python
from bench.process import HOST, Running
from bench.servers.base import Deployment
from bench.workloads import Workload, trace_header
from bench.wrk import Load

_SERVICE = "/inference.GRPCInferenceService"


class GrpcLoad:
    """One workload for one deployment, whose answers are checked before any load is sent."""

    def __init__(self, running: Running, deployment: Deployment, workload: Workload) -> None:
        require_tool("h2load")
        self._running, self._workload = running, workload
        method = f"{_SERVICE}/{'ModelInfer' if workload.messages == 1 else 'ModelStreamInfer'}"
        body, self._log = running.folder / "grpc.body", running.folder / "grpc.log"
        arguments = str(running.ports.grpc), method, deployment.name, workload.model, str(workload.messages), str(body)
        self._reply_bytes = int(run_python("-m", "bench.grpc_client", *arguments))
        self._command = ["h2load", f"-c{workload.connections}", f"-m{workload.calls}", "-N30", f"--data={body}"]
        self._command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
        self._command += ["-H", f"traceparent: {trace_header(1)}", f"--log-file={self._log}"]
        self._command += [f"http://{HOST}:{running.ports.grpc}{method}"]
        self._calls_per_s = 0.0

    def warm_up(self, seconds: float | None = None) -> None:
        for share in (0, 0.25, 0.75):
            self._send(share * (seconds or self._running.server.warmup_s))
        self._running.settle()

    def measure(self, seconds: float) -> Run:
        """Latencies are those of a whole call, which on a stream is many requests."""
        cpu_before_s = self._running.cpu_s()
        requests = self._send(seconds) * self._workload.messages
        cpu_s = self._running.cpu_s() - cpu_before_s
        cuts = statistics.quantiles((int(line.split()[2]) for line in self._log.read_text().splitlines()), n=100)
        return Run(
            rate=self._calls_per_s * self._workload.messages,
            p50_ms=cuts[49] / 1e3,
            p99_ms=cuts[98] / 1e3,
            cpu_us=cpu_s / requests * 1e6,
            pss_mb=self._running.pss_mb(),
            ready_s=self._running.ready_s,
        )

    def _send(self, seconds: float) -> int:
        """A count of calls that should take this long, not a duration, so that the bytes due back are known."""
        calls = max(round(self._calls_per_s * seconds), 4 * self._workload.connections * self._workload.calls)
        self._log.unlink(missing_ok=True)
        output = subprocess.run([*self._command, f"-n{calls}"], capture_output=True, text=True).stdout
        self._calls_per_s = read_rate(output, calls, self._reply_bytes)
        return calls


def read_rate(output: str, calls: int, reply_bytes: int) -> float:
    """h2load does not read grpc-status, and a failed call is still an HTTP 200. It lacks its reply, though."""
    found = re.search(r"finished in \S+, ([\d.]+) req/s.* (\d+) succeeded.*\((\d+)\) data", output, re.DOTALL)
    if not found or (int(found[2]), int(found[3])) != (calls, calls * reply_bytes):
        raise BenchError(f"expected {calls} replies of {reply_bytes} bytes\n{output[-700:]}")
    return float(found[1])


def load_for(running: Running, deployment: Deployment, workload: Workload) -> Load | GrpcLoad:
    return (GrpcLoad if workload.is_grpc else Load)(running, deployment, workload)
