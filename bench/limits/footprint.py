"""What Edge costs to start and to keep, and how its time and memory grow with the size of a body."""

import time
from statistics import median

import msgspec

from bench.figures import Verdict, spread, table
from bench.host import run_python
from bench.limits.finding import Finding, Plan
from bench.process import serving
from bench.samples import Encoding, encode_request, load_model
from bench.servers.base import Deployment
from bench.servers.edge import Edge
from bench.workloads import Workload
from bench.wrk import Load

TIME_LOADS = """
import sys, time
from bench.peers.session import Session
start = time.perf_counter()
for path in sys.argv[1:]:
    Session(path)
print(time.perf_counter() - start)
"""

#: Body sizes, in images of 3x224x224 floats.
SIZES = (1, 2, 5, 10)
ENCODINGS: tuple[Encoding, ...] = ("binary", "json")
#: Growth counts as linear while the cost of a byte rises no more than this. Quadratic growth would give 10.
LINEAR = 1.5


def startup(plan: Plan) -> Finding:
    model = load_model("small")
    deployments = [Deployment(name, model) for name in ("first", "second", "third")]
    rounds: dict[str, list[float]] = {"imports_s": [], "loads_s": [], "ready_s": [], "pss_mb": [], "idle_percent": []}
    for _ in range(plan.rounds):
        start = time.perf_counter()
        run_python("-c", "import litestar, onnxruntime")
        rounds["imports_s"].append(time.perf_counter() - start)
        rounds["loads_s"].append(float(run_python("-c", TIME_LOADS, *(each.model.path for each in deployments))))
        with serving(Edge(), deployments) as running:
            rounds["ready_s"].append(running.ready_s)
            time.sleep(1)
            running.settle()
            before_s = running.cpu_s()
            # The kernel reports CPU time in steps of 10 ms a process, so a short look could not resolve 1%.
            idle_s = 3 * plan.seconds
            time.sleep(idle_s)
            rounds["idle_percent"].append((running.cpu_s() - before_s) / idle_s * 100)
            rounds["pss_mb"].append(running.pss_mb())
    imports_s, loads_s, ready_s, pss_mb, idle = (median(values) for values in rounds.values())
    ratio = ready_s / (imports_s + loads_s)
    text = "Three small models. Ready is the time from the command to an answer from each of them.\n\n" + table(
        ("`import litestar, onnxruntime`, s", "Three loads, s", "Ready, s", "PSS, MB", "Idle, % of a core"),
        [[spread(values) for values in rounds.values()]],
    )
    verdicts = [
        Verdict("Time to ready, against the imports and loads", "1.5x or less", f"{ratio:.2f}x", ratio <= 1.5),
        Verdict("PSS with three small models", "under 250 MB", f"{pss_mb:.0f} MB", pss_mb < 250),
        Verdict("CPU when idle", "under 1% of a core", f"{idle:.2f}%", idle < 1),
    ]
    return Finding("Starting and idling", text, verdicts, rounds)


class SizeRuns(msgspec.Struct, frozen=True):
    encoding: Encoding
    images: int
    body_mb: float
    p50_ms: list[float] = []
    peak_mb: list[float] = []


def sizes(plan: Plan) -> Finding:
    models = {images: load_model(f"maximum-{images}") for images in SIZES}
    results = [
        SizeRuns(encoding, images, len(encode_request(model.samples[0], encoding).content) / 1e6)
        for encoding in ENCODINGS
        for images, model in models.items()
    ]
    for _ in range(plan.rounds):
        for result in results:
            # Unbatched, or the probe's made-up batch would set the peak in place of the requests.
            deployment = Deployment("maximum", models[result.images], {"batchSize": 0})
            with serving(Edge(), [deployment]) as running:
                load = Load(running, deployment, Workload("size", "", deployment.name, result.encoding, 1))
                result.p50_ms.append(load.measure(plan.seconds).p50_ms)
                result.peak_mb.append(running.peak_rss_mb())
    rows = ([r.encoding, f"{r.body_mb:.1f}", spread(r.p50_ms), spread(r.peak_mb)] for r in results)
    text = (
        "One connection, to a model that takes the maximum of its input. Memory is the sum of the processes' peak "
        "resident sizes; its growth is linear if a byte between the two largest bodies adds about as much as one "
        "between the smaller ones.\n\n"
    ) + table(("Encoding", "Body, MB", "p50, ms", "Peak memory, MB"), rows)
    verdicts = [v for encoding in ENCODINGS for v in _judge_growth([r for r in results if r.encoding == encoding])]
    return Finding("Body sizes", text, verdicts, results)


def _judge_growth(results: list[SizeRuns]) -> list[Verdict]:
    first, *_, middle, last = results
    slowdown = (median(last.p50_ms) / last.body_mb) / (median(first.p50_ms) / first.body_mb)
    early, late = (
        (median(larger.peak_mb) - median(smaller.peak_mb)) / (larger.body_mb - smaller.body_mb)
        for smaller, larger in ((first, middle), (middle, last))
    )
    # Buffers that are there from the start can hide the growth among small bodies; one copy is the least it can be.
    linear = late <= LINEAR * max(early, 1)
    goal, subject = f"{LINEAR}x or less", f"a byte of a {last.encoding} body ten times the size"
    return [
        Verdict(f"Time for {subject}", goal, f"{slowdown:.2f}x", slowdown <= LINEAR),
        Verdict(f"Memory for {subject}", goal, f"{late:.1f} bytes, against {early:.1f}", linear),
    ]
