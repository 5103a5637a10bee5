"""Runs the `gpu` tests, then times two models with each fast path on and off, beside a bare ONNX Runtime loop.

It needs a card, and no network or load generator. Whatever has not begun when its time is nearly up is left out.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions

import numpy as np

from bench.figures import number, table, write_results
from bench.host import ROOT, BenchError, child_environment, describe_machine, run_python, say
from bench.options import new_parser, noting_failure, run_command
from bench.process import Running, raw_request, serving
from bench.samples import Sample, encode_request, load_model
from bench.servers.base import Deployment, Settings
from bench.servers.edge import Edge
from bench.workloads import BATCH_SIZE
from edge import __version__
from edge.runtime.comparison import GPU_TOLERANCES, difference
from edge.tools.tune.load import Target, closed_loop

MODELS = {"resnet50": "ResNet-50", "bert": "BERT-base size, 128 tokens", "small": "Small MLP"}
BOTH = {"overlapCopies": True, "cudaGraphs": True}
CASES: dict[str, Settings] = {
    "Defaults": {},
    "overlapCopies": {"overlapCopies": True},
    "cudaGraphs": {"cudaGraphs": True},
    "Both": BOTH,
    "fp16": {"precision": "fp16"},
    "fp16 and both": {"precision": "fp16", **BOTH},
}
CONNECTIONS = 64
# A case that begins just before the limit still ends within eight minutes.
_TESTS_S, _BEGIN_WITHIN_S = 210, 420
_COLUMNS = ("Model", "Settings", "Rows/s", "Of the bare loop", "p99, ms", "Batches by path", "Notes")


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"got {text}, expected a number above 0")
    return float(text)


def parse_options() -> argparse.Namespace:
    parser = new_parser("bench.gpu_report", __doc__, rounds=3)
    parser.add_argument("--seconds", type=_seconds, default=2, help="length of a run (default: 2)")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["resnet50", "bert"])
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    return parser.parse_args()


def describe_card() -> str:
    """In another process, so that this one holds nothing on the card."""
    return run_python(
        "-c", "from edge.runtime.cuda.libraries import open_gpu; print(open_gpu('cuda', 0).platform)"
    ).strip()


def run_tests(failures: list[str]) -> str:
    command = [sys.executable, "-m", "pytest", "-v", "-m", "gpu", "tests/runtime/cuda/test_on_a_card.py"]
    try:
        done = subprocess.run(
            command, cwd=ROOT, env=child_environment(), capture_output=True, text=True, timeout=_TESTS_S
        )
    except subprocess.TimeoutExpired as expired:
        say((expired.stdout or b"").decode(errors="replace"))
        failures.append(f"the gpu tests did not end within {_TESTS_S} s")
        return failures[-1]
    say(done.stdout + done.stderr)
    summary = done.stdout.strip().rpartition("\n")[2].strip("= ")
    if done.returncode:
        failures.append(f"the gpu tests: {summary}")
    return summary


def wrong_answer(running: Running, deployment: Deployment) -> str:
    """Under load, against the CPU's. Empty if every answer is right."""
    tolerance = GPU_TOLERANCES[deployment.settings.get("precision", "fp32")]

    def check(sample: Sample) -> str:
        reply = running.request(running.server.infer_path(deployment.name), encode_request(sample, "binary"))
        got = np.frombuffer(reply.content, np.float32, offset=reply.header_bytes)
        return difference(np.frombuffer(sample.output.raw, np.float32), got, tolerance)

    samples = deployment.model.samples
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return max(pool.map(check, (samples[turn % len(samples)] for turn in range(4 * CONNECTIONS))))


def measure(deployment: Deployment, bare_rate: float, options: argparse.Namespace, failures: list[str]) -> list[str]:
    with serving(Edge(), [deployment]) as running:
        port, path = running.ports.http, running.server.infer_path(deployment.name)
        target = Target(port, [raw_request(port, path, encode_request(deployment.model.samples[0], "binary"))], 30)
        closed_loop(target, CONNECTIONS, min(1, options.seconds))
        points = [closed_loop(target, CONNECTIONS, options.seconds).point() for _ in range(options.rounds)]
        change = wrong_answer(running, deployment)
        (worker,) = json.loads(running.request("/status").content)["models"][0]["workers"]
    problems = [f"{name} is off: {state}" for name, state in worker["fast_paths"].items() if state != "on"]
    problems += [f"**wrong answer**: it {change}"] * bool(change)
    problems += [f"errors: {point.errors}" for point in points if point.errors][:1]
    failures += [f"{deployment.name} with {json.dumps(deployment.settings)}: {problem}" for problem in problems]
    notes = problems + ["the load generator was the limit"] * any(point.generator_limited for point in points)
    rate = statistics.median(point.replies_per_s for point in points)
    p99_ms = statistics.median(point.p99_ms or 0 for point in points)
    paths = ", ".join(f"{count} {name}" for name, count in sorted(worker["runs_by_path"].items()))
    return [number(rate), f"{rate / bare_rate:.0%}", number(p99_ms), paths, "; ".join(notes).replace("|", "/")]


def main() -> list[str]:
    options, began, failures, rows = parse_options(), time.monotonic(), list[str](), []
    try:
        setup = {"card": describe_card(), "edge": __version__, **describe_machine()}
    except BenchError as error:
        raise BenchError(f"This needs an NVIDIA GPU: {str(error).splitlines()[0].rpartition(': ')[2]}") from None
    setup |= {each.name: each.version for each in distributions() if each.name.startswith("nvidia-cu")}
    setup["gpu tests"] = "not run" if options.no_tests else run_tests(failures)
    for name in options.models:
        model, bare_rates = load_model(name), dict[str, float]()
        for label, settings in CASES.items():
            with noting_failure(failures, f"{name}, {label}"):
                if time.monotonic() - began > _BEGIN_WITHIN_S:
                    raise BenchError("there was no time left for it")
                if (precision := settings.get("precision", "fp32")) not in bare_rates:
                    seconds = str(options.seconds * options.rounds)
                    rate = bare_rates[precision] = float(
                        run_python("-m", "bench.peers.device_loop", name, precision, seconds)
                    )
                    rows.append([MODELS[name], f"Bare loop, {precision}", number(rate), "", "", "", ""])
                deployment = Deployment(name, model, {"deviceType": "gpu", "batchSize": BATCH_SIZE, **settings})
                rows.append([MODELS[name], label, *measure(deployment, bare_rates[precision], options, failures)])
                say(" | ".join(rows[-1]))
    setup["load"] = f"{CONNECTIONS} connections, one row a request, batches of {BATCH_SIZE}, one worker"
    setup["runs"] = (
        f"the median of {options.rounds} of {options.seconds} s each; {time.monotonic() - began:.0f} s in all"
    )
    write_results(options.output / "gpu-report", {setup["card"]: table(_COLUMNS, rows)}, setup, failures, rows)
    return failures


if __name__ == "__main__":
    run_command(main, tools=())
