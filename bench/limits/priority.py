"""How long a request of priority 1 takes while a lower level is flooded."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from bench.figures import Verdict, spread, table
from bench.host import BenchError
from bench.limits.finding import Finding, Plan
from bench.limits.open_loop import send_at_rate
from bench.process import Running, serving
from bench.samples import Body, encode_request, load_model
from bench.servers.base import Deployment, Launch, Ports
from bench.servers.edge import Edge
from bench.workloads import BATCH_SIZE, WORKLOADS
from bench.wrk import Load

URGENT_SHARE = 0.1
_CONFIG = f"""max_batch_size: {BATCH_SIZE}
dynamic_batching {{ priority_levels: 2 default_priority_level: 2 default_queue_policy {{ max_queue_size: 256 }} }}"""


class EdgeWithLevels(Edge):
    def configure(self, folder: Path, ports: Ports, deployments: list[Deployment]) -> Launch:
        launch = super().configure(folder, ports, deployments)
        for deployment in deployments:
            (folder / "models" / deployment.name / "config.pbtxt").write_text(_CONFIG)
        return launch


def priority(plan: Plan) -> Finding:
    deployment = Deployment("minilm", load_model("minilm"))
    usual = encode_request(deployment.model.samples[0], "binary")
    content = usual.content.replace(b'"binary_data_output"', b'"priority":1,"binary_data_output"', 1)
    urgent = Body(content, usual.header_bytes + len(content) - len(usual.content))
    rounds: dict[str, list[float]] = {key: [] for key in ("capacity", "batch_ms", "p50_ms", "p99_ms", "low_p50_ms")}
    with serving(EdgeWithLevels(), [deployment]) as running, ThreadPoolExecutor(1) as background:
        port, path = running.ports.http, running.server.infer_path(deployment.name)
        load = Load(running, deployment, replace(WORKLOADS["minilm"], mixed=False))
        load.warm_up()
        for _ in range(plan.rounds):
            capacity = load.measure(plan.seconds).rate
            running.settle()
            flood = background.submit(send_at_rate, port, path, usual, 4 * capacity, plan.seconds + 1)
            time.sleep(0.5)
            runs, run_ns = _full_runs(running)
            outcomes = send_at_rate(port, path, urgent, URGENT_SHARE * capacity, plan.seconds)
            later_runs, later_ns = _full_runs(running)
            if others := {outcome.status for outcome in outcomes} - {200}:
                raise BenchError(f"priority 1 was answered with {sorted(others)}")
            if not any(outcome.status == 503 for outcome in flood.result()):
                raise BenchError("the lower level was not overloaded")
            times_ms = sorted(outcome.latency_s * 1e3 for outcome in outcomes)
            low_ms = median(outcome.latency_s * 1e3 for outcome in flood.result() if outcome.status == 200)
            batch_ms = (later_ns - run_ns) / (later_runs - runs) / 1e6
            figures = capacity, batch_ms, median(times_ms), times_ms[int(0.99 * len(times_ms))], low_ms
            for name, value in zip(rounds, figures, strict=True):
                rounds[name].append(value)
    ratio = median(p99 / batch for p99, batch in zip(rounds["p99_ms"], rounds["batch_ms"], strict=True))
    text = (
        "all-MiniLM-L6-v2 with 16 tokens and two levels. Level 2 is sent four times the capacity, and level 1 a tenth "
        "of it, both on a fixed schedule. A batch time is the mean run of a full batch meanwhile.\n\n"
    ) + table(
        ("Capacity/s", "Batch, ms", "Level 1 p50, ms", "Level 1 p99, ms", "Level 2 p50, ms"),
        [[spread(values) for values in rounds.values()]],
    )
    verdict = Verdict("p99 of priority 1 at 4x capacity", "within 3 batch times", f"{ratio:.2f}", ratio <= 3)
    return Finding("Priorities", text, [verdict], rounds)


def _full_runs(running: Running) -> tuple[int, int]:
    """How many there have been, and their nanoseconds."""
    (model,) = json.loads(running.request("/v2/models/stats").content)["model_stats"]
    (runs,) = (each["compute_infer"] for each in model["batch_stats"] if each["batch_size"] == BATCH_SIZE)
    return runs["count"], runs["ns"]
