"""Edge under more than it can take: too many requests, too much JSON, very many connections."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from msgspec.structs import replace

from bench.figures import RUN_COLUMNS, Run, Verdict, median_rate, run_cells, spread, table
from bench.host import BenchError
from bench.limits.finding import Finding, Plan
from bench.limits.open_loop import send_at_rate
from bench.options import in_turn
from bench.process import serving
from bench.samples import encode_request, load_model
from bench.servers.base import Deployment
from bench.servers.edge import Edge
from bench.workloads import BATCH_SIZE, WORKLOADS
from bench.wrk import Load

PINGS_A_SECOND = 200


def overload(plan: Plan) -> Finding:
    """With a model slow enough that one Python process can offer four times what it takes."""
    workload = replace(WORKLOADS["minilm"], mixed=False)
    plain = Deployment("minilm", load_model("minilm"))
    body = encode_request(plain.model.samples[0], "binary")
    rounds: dict[str, list[float]] = {"capacity": [], "deadline_ms": [], "on_time": [], "late": [], "refused": []}
    for _ in range(plan.rounds):
        with serving(Edge(), [plain]) as running:
            load = Load(running, plain, workload)
            load.warm_up()
            capacity = load.measure(plan.seconds).rate
        deadline_ms = math.ceil(4 * BATCH_SIZE / capacity * 1e3)
        with serving(Edge(), [replace(plain, settings={"clientTimeoutInMills": deadline_ms})]) as running:
            path = running.server.infer_path(plain.name)
            outcomes = send_at_rate(running.ports.http, path, body, 4 * capacity, plan.seconds)
        if others := {outcome.status for outcome in outcomes} - {200, 503}:
            raise BenchError(f"statuses {sorted(others)} under overload, expected only 200 and 503")
        answered = [outcome.latency_s for outcome in outcomes if outcome.status == 200]
        on_time = sum(latency_s <= 2 * deadline_ms / 1e3 for latency_s in answered)
        # The queue is still being answered for one deadline after the last request is sent.
        busy_s = plan.seconds + deadline_ms / 1e3
        counts = (on_time, len(answered) - on_time, len(outcomes) - len(answered))
        for name, value in zip(rounds, (capacity, deadline_ms, *(count / busy_s for count in counts)), strict=True):
            rounds[name].append(value)
    share = median(rounds["on_time"]) / median(rounds["capacity"])
    text = (
        "all-MiniLM-L6-v2 with 16 tokens. Capacity is the rate at 64 connections; four times that is then sent on a "
        "fixed schedule. `clientTimeoutInMills` is the time of four full batches, and an answer is on time within "
        "twice that, counted from when its request was due.\n\n"
    ) + table(
        ("Capacity/s", "Deadline, ms", "On time/s", "Late/s", "Refused with 503/s"),
        [[spread(values) for values in rounds.values()]],
    )
    verdict = Verdict("Answers on time at 4x capacity", "over 90% of capacity", f"{share:.1%}", share > 0.9)
    return Finding("Overload", text, [verdict], rounds)


def ping(plan: Plan) -> Finding:
    deployment = Deployment("image", load_model("image"))
    rounds: dict[str, list[float]] = {"p50_ms": [], "p99_ms": [], "most_ms": [], "json_rate": []}
    with serving(Edge(), [deployment]) as running, ThreadPoolExecutor(1) as background:
        load = Load(running, deployment, WORKLOADS["image-json"])
        load.warm_up()
        for _ in range(plan.rounds):
            saturation = background.submit(load.measure, plan.seconds + 0.8)
            # The pings fall inside the load, clear of its start and end, when the other thread holds the GIL.
            time.sleep(0.4)
            outcomes = send_at_rate(running.ports.http, "/ping", None, PINGS_A_SECOND, plan.seconds)
            if others := {outcome.status for outcome in outcomes} - {200}:
                raise BenchError(f"/ping answered {sorted(others)}")
            times_ms = sorted(outcome.latency_s * 1e3 for outcome in outcomes)
            figures = median(times_ms), times_ms[int(0.99 * len(times_ms))], times_ms[-1], saturation.result().rate
            for name, value in zip(rounds, figures, strict=True):
                rounds[name].append(value)
    text = (
        f"{PINGS_A_SECOND} pings a second on a fixed schedule, while 8 connections send 3 MB JSON bodies. Times run "
        "from when a ping was due, so they include the client's own wait for its timer and for a core.\n\n"
    ) + table(("p50, ms", "p99, ms", "Longest, ms", "Bodies/s"), [[spread(values) for values in rounds.values()]])
    met = median(rounds["p99_ms"]) < 10
    verdict = Verdict("p99 of `/ping` under 3 MB JSON", "under 10 ms", f"{spread(rounds['p99_ms'])} ms", met)
    return Finding("Health under load", text, [verdict], rounds)


def connections(plan: Plan) -> Finding:
    deployment = Deployment("small", load_model("small"))
    runs: dict[int, list[Run]] = {64: [], 1000: []}
    for round_index in range(plan.rounds):
        for count in in_turn(list(runs), round_index):
            with serving(Edge(), [deployment]) as running:
                load = Load(running, deployment, replace(WORKLOADS["small-64"], connections=count))
                load.warm_up()
                runs[count].append(load.measure(plan.seconds))
    rate = median_rate(runs[1000]) / median_rate(runs[64])
    memory = median(run.pss_mb for run in runs[1000]) / median(run.pss_mb for run in runs[64])
    rows = ([str(count), *run_cells(each)] for count, each in runs.items())
    verdicts = [
        Verdict("Rate at 1,000 connections, against 64", "0.8x or more", f"{rate:.2f}x", rate >= 0.8),
        Verdict("PSS at 1,000 connections, against 64", "1.25x or less", f"{memory:.2f}x", memory <= 1.25),
    ]
    return Finding(
        "Many connections", "Small MLP, JSON.\n\n" + table(("Connections", *RUN_COLUMNS), rows), verdicts, runs
    )
