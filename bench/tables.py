"""Scores a table of 27 mixed columns with `edge score`, against scikit-learn and beside an online caller.

Run `python -m bench.tables`. It exits with 1 if a check fails.
"""

import argparse
import http.client
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from bench.host import BenchError, child_environment
from bench.process import HOST, Running
from bench.servers.edge import UnconfiguredEdge

_AMOUNTS = [f"Charges {month} ($)" for month in range(1, 16)]
_COUNTS = [f"{days}-day calls" for days in (1, 7, 30, 90)]
_KINDS = [f"Plan Type {letter}" for letter in "ABCDEFGH"]
_COLUMNS = [*_AMOUNTS, *_COUNTS, *_KINDS]
_PLANS = ["basic", "pro, yearly", "Größe L", 'the "max"', "none"]
_TRAINING_ROWS = 4000
_TOLERANCE = 1e-5
_P99_BOUND_MS = 50
_GROWTH_BOUND_MB = 10
_ONLINE_EVERY_S = 0.005


class Run(Struct, frozen=True):
    seconds: float
    command_peak_mb: float
    server_peak_mb: float
    latencies_ms: list[float]


def customers(rows: int, seed: int) -> Any:
    """Made-up rows, with an id that the model does not read. One amount in twenty is missing."""
    random = np.random.default_rng(seed)
    table: dict[str, Any] = {"Customer ID": [f"C-{number:07}" for number in range(rows)]}
    for name in _AMOUNTS:
        amounts = random.normal(40, 60, rows).round(2)
        table[name] = np.where(random.random(rows) < 0.05, np.nan, amounts).astype(np.float32)
    table |= {name: random.poisson(6, rows) for name in _COUNTS}
    return pd.DataFrame(table | {name: random.choice(_PLANS, rows) for name in _KINDS})


def train(path: Path) -> Any:
    """Saves the pipeline as ONNX, with a few rows to warm up on. Every column bears on the label."""
    table = customers(_TRAINING_ROWS, 0)[_COLUMNS]
    risk = (table[_AMOUNTS].fillna(90) - 40).sum(axis=1) / 60 + (table[_COUNTS] - 6).sum(axis=1) / 2.5
    risk += sum(table[name].eq(_PLANS[index % 5]) * 3 - 0.6 for index, name in enumerate(_KINDS))
    columns = make_column_transformer(
        (SimpleImputer(strategy="median"), _AMOUNTS),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), _COUNTS),
        (OneHotEncoder(sparse_output=False), _KINDS),
    )
    pipeline = make_pipeline(columns, GradientBoostingClassifier(max_depth=4, max_features=0.3, random_state=0))
    pipeline.fit(table, np.where(risk > 0, "leaves", "stays"))
    path.parent.mkdir(parents=True)
    path.write_bytes(to_onnx(pipeline, table[:1]).SerializeToString())
    path.with_name("warmup.json").write_text(table[:8].to_json(orient="records"))
    return pipeline


def call_online(running: Running, record: bytes, goes_on: Callable[[], bool]) -> list[float]:
    """One record at fixed intervals. A latency counts from when its call was due."""
    latencies_ms, due = [], time.perf_counter()
    with closing(http.client.HTTPConnection(HOST, running.ports.http, timeout=60)) as connection:
        while goes_on():
            time.sleep(max(0, due - time.perf_counter()))
            connection.request("POST", "/predictions/churn", record)
            reply = connection.getresponse()
            if (body := reply.read()) and reply.status != 200:
                raise BenchError(f"the online caller got {reply.status}: {body[:300]!r}")
            latencies_ms.append((time.perf_counter() - due) * 1000)
            due += _ONLINE_EVERY_S
    return latencies_ms


def score(running: Running, source: Path, target: Path, record: bytes) -> Run:
    url, peak_kb, started = f"http://{HOST}:{running.ports.http}", 0, time.perf_counter()
    command = [sys.executable, "-m", "edge", "score", "churn", str(source), str(target), "--url", url]
    with subprocess.Popen(command, env=child_environment(), stdout=subprocess.DEVNULL) as process:

        def is_scoring() -> bool:
            nonlocal peak_kb
            with suppress(OSError, IndexError):
                peak_kb = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
            return process.poll() is None

        latencies_ms = call_online(running, record, is_scoring)
    if process.returncode:
        raise BenchError(f"edge score ended with {process.returncode}")
    return Run(time.perf_counter() - started, peak_kb / 1000, running.peak_rss_mb(), latencies_ms)


def post_whole(running: Running, source: Path, record: bytes) -> tuple[float, list[float]]:
    """The file as one request, which the front decodes itself: its seconds, and the online caller's latencies."""

    def post(body: bytes) -> float:
        started = time.perf_counter()
        with closing(http.client.HTTPConnection(HOST, running.ports.http, timeout=120)) as connection:
            connection.request("POST", "/predictions/churn", body, {"Priority": "u=7"})
            reply = connection.getresponse()
            if (content := reply.read()) and reply.status != 200:
                raise BenchError(f"the whole file got {reply.status}: {content[:300]!r}")
        return time.perf_counter() - started

    with ThreadPoolExecutor(1) as pool:
        posted = pool.submit(post, source.read_bytes())
        latencies_ms = call_online(running, record, lambda: not posted.done())
        return posted.result(), latencies_ms


def _latencies(values_ms: list[float]) -> str:
    median, p99 = np.percentile(values_ms, [50, 99])
    return f"median {median:.1f} ms, p99 {p99:.1f} ms, of {len(values_ms):,} calls"


def measure(folder: Path, rows: int) -> bool:
    pipeline, table = train(folder / "models" / "churn" / "model.onnx"), customers(rows, 1)
    whole, tenth, saved = folder / "whole.csv", folder / "tenth.csv", folder / "spreadsheet.csv"
    table.to_csv(whole, index=False)
    table[: rows // 10].to_csv(tenth, index=False)
    text = table[: rows // 10].to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    saved.write_text(
        text.replace("basic\r\n", "basic\r\n\r\n").replace("none\r\n", f"none\r\n{';' * 27}\r\n"), "utf-8-sig"
    )
    record = json.dumps(json.loads(table[:1].to_json(orient="records"))).encode()

    running = Running(UnconfiguredEdge(), folder, [])
    try:
        running.wait_until_ready([])
        until = time.perf_counter() + 2
        alone_ms = call_online(running, record, lambda: time.perf_counter() < until)
        small = score(running, saved, folder / "spreadsheet-out.csv", record)
        large = score(running, whole, folder / "out.csv", record)
        posted_s, beside_post_ms = post_whole(running, tenth, record)
    finally:
        running.stop()

    out = pd.read_csv(folder / "out.csv", dtype=dict.fromkeys(_AMOUNTS, np.float32))
    german = pd.read_csv(folder / "spreadsheet-out.csv", sep=";", decimal=",")
    scores = [f"output_probability_{label}" for label in pipeline.classes_]
    expected = pipeline.predict_proba(table[_COLUMNS])
    gap = np.abs(out[scores].to_numpy() - expected).max()
    german_gap = np.abs(german[scores].to_numpy() - expected[: rows // 10]).max()
    wrong = int((out["output_label"] != pipeline.predict(table[_COLUMNS])).sum())
    growth_mb = max(large.command_peak_mb - small.command_peak_mb, large.server_peak_mb - small.server_peak_mb)
    checks = {
        f"equals scikit-learn: {wrong} labels differ, probabilities by {gap:.1e}": not wrong and gap < _TOLERANCE,
        f"so does a file with semicolons, decimal commas, a byte-order mark and blank rows: {german_gap:.1e}": (
            german_gap < _TOLERANCE
        ),
        "the input's columns come back": out[table.columns].equals(table),
        f"flat memory from {rows // 10:,} rows to {rows:,}: the command peaks at {small.command_peak_mb:.0f} and "
        f"{large.command_peak_mb:.0f} MB, the server at {small.server_peak_mb:.0f} and {large.server_peak_mb:.0f}": (
            growth_mb < _GROWTH_BOUND_MB
        ),
        f"online p99 under {_P99_BOUND_MS} ms: {_latencies(large.latencies_ms)}": (
            np.percentile(large.latencies_ms, 99) < _P99_BOUND_MS
        ),
    }
    print(f"edge score: {rows:,} rows in {large.seconds:.1f} s, {rows / large.seconds:,.0f} a second")
    print(f"the online caller alone: {_latencies(alone_ms)}")
    print(f"beside one POST of {rows // 10:,} rows of CSV, which took {posted_s:.2f} s: {_latencies(beside_post_ms)}")
    for finding, holds in checks.items():
        print(f"{'ok  ' if holds else 'MISS'} {finding}")
    return all(checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.tables", description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    with tempfile.TemporaryDirectory(prefix="edge-bench-") as folder:
        return int(not measure(Path(folder), parser.parse_args().rows))


if __name__ == "__main__":
    sys.exit(main())
