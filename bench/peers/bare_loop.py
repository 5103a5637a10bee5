"""Runs full batches with no server around them: `python -m bench.peers.bare_loop MODEL SECONDS` prints a `Run`."""

import sys
import time
from itertools import cycle

import msgspec
import numpy as np
import psutil

from bench.figures import Run
from bench.peers.session import DTYPES, Feed, Session
from bench.samples import Sample, load_model
from bench.workloads import BATCH_SIZE


def full_batch(sample: Sample) -> Feed:
    return {
        tensor.name: np.frombuffer(tensor.raw, DTYPES[tensor.datatype]).reshape(tensor.shape).repeat(BATCH_SIZE, 0)
        for tensor in sample.inputs
    }


def main(name: str, seconds: float) -> None:
    model = load_model(name)
    session = Session(model.path)
    batches = [full_batch(sample) for sample in {s.inputs[0].shape: s for s in model.samples}.values()]
    for batch in batches:
        session.run(batch)
    times_s: list[float] = []
    cpu_start = time.process_time()
    start = last = time.perf_counter()
    for batch in cycle(batches):
        session.run(batch)
        now = time.perf_counter()
        times_s.append(now - last)
        last = now
        # Stopping between passes gives every length the same weight.
        if now - start >= seconds and len(times_s) % len(batches) == 0:
            break
    rows = len(times_s) * BATCH_SIZE
    run = Run(
        rate=rows / (last - start),
        cpu_us=(time.process_time() - cpu_start) / rows * 1e6,
        p50_ms=float(np.percentile(times_s, 50)) * 1e3,
        p99_ms=float(np.percentile(times_s, 99)) * 1e3,
        pss_mb=psutil.Process().memory_full_info().pss / 1e6,
    )
    print(msgspec.json.encode(run).decode())


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
