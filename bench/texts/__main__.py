"""Embeds real sentences with all-MiniLM-L6-v2: in a bare loop, through Edge, and optionally through infinity-emb.

Every vector is checked against the bare loop's. The exit status is 1 if Edge misses a target.
"""

import argparse
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import mean, median

import numpy as np

from bench.host import BenchError, describe_machine, say
from bench.peers.session import Array
from bench.process import Running, serving
from bench.texts.bare import BareLoop
from bench.texts.callers import embed_all, lone_latencies_s
from bench.texts.servers import EdgeFromHub, Infinity, onnx_copy

#: Callers, and the texts in each request.
SINGLES, BULK = LOADS = (64, 1), (4, 256)
#: sentence-transformers' default, and one with less padding. The faster is the mark.
BARE_BATCH_SIZES = (32, 8)
TEXTS = BULK[0] * BULK[1]
QUERY = "How do I catch an exception?"
_BARE = "Bare loop, batches of %d"
LEAST_SHARE, MOST_BATCH_TIMES = 0.9, 3


class Trial:
    """Times ways to embed the same texts."""

    def __init__(self, bare: BareLoop) -> None:
        self.texts = bare.sentences(TEXTS)
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self._expected: Array | None = None

    def time(self, label: str, embed: Callable[[list[str]], Array]) -> None:
        began = time.perf_counter()
        vectors = embed(self.texts)
        self.seconds[label].append(time.perf_counter() - began)
        say(f"{label}: {TEXTS / self.seconds[label][-1]:.0f} texts/s")
        self._expected = vectors if self._expected is None else self._expected
        if not (difference := np.abs(vectors - self._expected).max()) < 1e-3:
            raise BenchError(f"{label}: a vector differs from the bare loop's by {difference}")

    def time_load(self, running: Running, load: tuple[int, int]) -> None:
        self.time(
            _label(running.server.label, load), partial(embed_all, running.ports.http, callers=load[0], each=load[1])
        )

    def rate(self, label: str) -> float:
        return TEXTS / median(self.seconds[label])


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.texts", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of each load; the median counts (default: 3)")
    parser.add_argument("--lone-seconds", type=float, default=15, help="of lone queries beside the bulk (default: 15)")
    parser.add_argument("--infinity", action="store_true", help="also install and run infinity-emb, for one round")
    options = parser.parse_args()
    bare = BareLoop(onnx_copy(), len(os.sched_getaffinity(0)))
    trial, latencies_s = Trial(bare), {}
    bare.embed(trial.texts[:64], max(BARE_BATCH_SIZES))

    with serving(EdgeFromHub(), []) as running:
        embed_all(running.ports.http, trial.texts[:64], 2, 32)
        bulk_batches = 0
        for number in range(options.rounds):
            # After the first round, only the faster of them.
            for size in [max(BARE_BATCH_SIZES, key=lambda n: trial.rate(_BARE % n))] if number else BARE_BATCH_SIZES:
                trial.time(_BARE % size, partial(bare.embed, batch_size=size))
            trial.time_load(running, SINGLES)
            bulk_batches -= _batches(running)
            trial.time_load(running, BULK)
            bulk_batches += _batches(running)
        latencies_s["Edge"] = lone_latencies_s(running.ports.http, trial.texts, QUERY, BULK[0], options.lone_seconds)
    for peer in map(Infinity, ("optimum", "torch")) if options.infinity else ():
        peer.install()
        with serving(peer, []) as running:
            embed_all(running.ports.http, trial.texts[:64], 2, 32)
            for load in LOADS:
                trial.time_load(running, load)
            latencies_s[peer.label] = lone_latencies_s(
                running.ports.http, trial.texts, QUERY, BULK[0], options.lone_seconds
            )

    mark = max(trial.rate(label) for label in trial.seconds if label.startswith("Bare"))
    batch_s = sum(trial.seconds[_label("Edge", BULK)]) / bulk_batches
    lengths = [len(bare.encode(text)) for text in trial.texts]
    print(*(f"{key}: {value}" for key, value in describe_machine().items()), sep="\n")
    print(f"texts: {TEXTS}, of {min(lengths)} to {max(lengths)} tokens, {mean(lengths):.0f} on average\n")
    print("| | Texts/s | Of the bare loop |\n|---|--:|--:|")
    for label in trial.seconds:
        print(f"| {label} | {trial.rate(label):.0f} | {trial.rate(label) / mark:.0%} |")
    print(
        f"\n| A lone query beside the bulk | Queries | Median | p99 | In Edge's batches, of {batch_s * 1000:.0f} ms |"
    )
    print("|---|--:|--:|--:|--:|")
    p99_s = {label: np.quantile(each, 0.99, method="higher") for label, each in latencies_s.items()}
    for label, each in latencies_s.items():
        times = f"{median(each) * 1000:.0f} ms | {p99_s[label] * 1000:.0f} ms | {p99_s[label] / batch_s:.1f}"
        print(f"| {label} | {len(each)} | {times} |")
    is_fast = all(trial.rate(_label("Edge", load)) >= LEAST_SHARE * mark for load in LOADS)
    return 0 if is_fast and p99_s["Edge"] < MOST_BATCH_TIMES * batch_s else 1


def _label(server: str, load: tuple[int, int]) -> str:
    return f"{server}, {load[0]} callers of {load[1]}"


def _batches(running: Running) -> int:
    return int(json.loads(running.request("/status").content)["models"][0]["totals"]["runs"])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchError as error:
        sys.exit(str(error))
