"""gRPC throughput under h2load, unary and streaming, beside an empty grpc.aio handler and Triton."""

import re
import subprocess
from statistics import median

import msgspec

from bench.figures import Verdict, spread, table
from bench.host import BenchError, require_tool, run_python
from bench.limits.finding import Finding, Plan
from bench.options import in_turn
from bench.process import HOST, Running, serving
from bench.samples import load_model
from bench.servers.base import Deployment, Server
from bench.servers.edge import Edge
from bench.servers.empty import EmptyGrpc
from bench.servers.triton import NativeTriton, Triton
from bench.sweep import sweep
from bench.workloads import WORKLOADS

CONNECTIONS = 4


class Mode(msgspec.Struct, frozen=True):
    name: str
    method: str
    #: Calls open at once on each connection.
    calls: int
    #: Requests in each call.
    messages: int


MODES = (
    Mode("unary", "/inference.GRPCInferenceService/ModelInfer", calls=16, messages=1),
    Mode("streaming", "/inference.GRPCInferenceService/ModelStreamInfer", calls=1, messages=128),
)


class Rates(msgspec.Struct, frozen=True):
    rate: list[float] = []
    cpu_us: list[float] = []


def grpc_throughput(plan: Plan) -> Finding:
    require_tool("h2load")
    edge, empty = Edge(), EmptyGrpc()
    servers: list[Server] = [edge, empty, Triton()]
    servers += [NativeTriton(plan.triton_backends)] if plan.triton_backends else []
    versions = {name: version for server in servers for name, version in server.install().items()}
    model = load_model("small")
    settings = {server: sweep(server, WORKLOADS["small-64"], model, again=False)[0].settings for server in servers}
    entrants = [(server.label, server, settings[server]) for server in servers]
    entrants.insert(1, (f"{edge.label}, `maxBatchDelay: 2`", edge, {"maxBatchDelay": 2}))
    results = {mode.name: {label: Rates() for label, _, _ in entrants} for mode in MODES}
    for round_index in range(plan.rounds):
        for label, server, chosen in in_turn(entrants, round_index):
            with serving(server, [Deployment("small", model, chosen)]) as running:
                for mode in MODES:
                    try:
                        _measure(running, mode, plan.seconds, results[mode.name][label])
                    except BenchError as error:
                        # Triton now and then drops h2load's streaming connections. That run is left out.
                        if not isinstance(server, Triton):
                            raise
                        print(f"Left out: {label}, {mode.name}: {str(error).splitlines()[0]}")
    rows, verdicts = [], []
    for name, by_label in results.items():
        for label, rates in by_label.items():
            if not rates.rate:
                continue
            rows.append((name, label, spread(rates.rate), spread(rates.cpu_us)))
            ratio = median(by_label[edge.label].rate) / median(rates.rate)
            if not label.startswith(edge.label):
                judged = (name, label) == ("unary", empty.label)
                goal, met = ("0.8x", ratio >= 0.8) if judged else ("", None)
                verdicts.append(Verdict(f"gRPC {name}: Edge against {label}", goal, f"{ratio:.2f}x", met))
    unary, streaming = MODES
    text = (
        f"Small MLP, over {CONNECTIONS} connections. Each has {unary.calls} unary calls open, or one stream of "
        f"{streaming.messages} requests after another. Triton batches as it did best over HTTP.\n\n"
    ) + table(("Calls", "Server", "Requests/s", "CPU a request, µs"), rows)
    return Finding("gRPC", text, verdicts, results, versions)


def _measure(running: Running, mode: Mode, seconds: int, into: Rates) -> None:
    body = running.folder / "grpc.body"
    arguments = str(running.ports.grpc), mode.method, str(mode.messages), str(body)
    check = "check" if running.server.runs_model else "skip"
    reply_bytes = int(run_python("-m", "bench.limits.grpc_client", *arguments, check))

    def send(calls: int) -> float:
        """Calls a second. A count of calls, not a duration, so that the bytes that must come back are known."""
        command = ["h2load", f"-n{calls}", f"-c{CONNECTIONS}", f"-m{mode.calls}", "-N30", f"--data={body}"]
        command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
        command += [f"http://{HOST}:{running.ports.grpc}{mode.method}"]
        output = subprocess.run(command, capture_output=True, text=True).stdout
        found = re.search(r"finished in \S+, ([\d.]+) req/s.* (\d+) succeeded.*\((\d+)\) data", output, re.DOTALL)
        # h2load does not read grpc-status, and a failed call is still an HTTP 200. It lacks its reply, though.
        if not found or (int(found[2]), int(found[3])) != (calls, calls * reply_bytes):
            raise BenchError(f"{running.server.name}: expected {calls} replies of {reply_bytes} bytes\n{output[-700:]}")
        return float(found[1])

    calls = max(round(send(4096 // mode.messages) * seconds), CONNECTIONS * mode.calls)
    before_s = running.cpu_s()
    into.rate.append(send(calls) * mode.messages)
    into.cpu_us.append((running.cpu_s() - before_s) / (calls * mode.messages) * 1e6)
