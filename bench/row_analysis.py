"""The row analysis's share of a model's load, for docs/batching.md: `python -m bench.row_analysis MODEL...`."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from edge.core.spec import ModelSettings, ModelSpec
from edge.ipc.messages import Start
from edge.ipc.slot import Slot
from edge.runtime.lanes import Lane
from edge.runtime.load.graph import read_graph
from edge.runtime.load.loading import load
from edge.runtime.load.rewrites import rewrite
from edge.runtime.load.row_analysis import analyse_rows
from edge.runtime.model_file import read_model_file

_RUNS = 3


def table_row(path: Path) -> str:
    model, signature = read_model_file(path), read_graph(path).signature
    rewrite(model)
    analysis_ms, load_ms = _median_ms(lambda: analyse_rows(model, signature)), _median_ms(lambda: _load(path))
    return f"| {path} | {analysis_ms:,.1f} ms | {load_ms:,.0f} ms | {analysis_ms / load_ms:.1%} |"


def _load(path: Path) -> None:
    """As a version's first worker does, with nothing cached."""
    settings = ModelSettings(device_type="cpu")
    spec = ModelSpec(name="model", version="1", path=str(path), folders=(str(path.parent),), settings=settings)
    with tempfile.TemporaryDirectory() as state:
        cache, snapshot = f"{state}/cache", f"{state}/snapshot"
        start = Start(spec, None, device_id=0, threads=1, may_spin=False, cache_dir=cache, snapshot_dir=snapshot)
        load(start, [Lane(Slot(), Slot(), start.max_output_bytes) for _ in range(2)])


def _median_ms(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_RUNS):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return 1000 * median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", metavar="MODEL", nargs="+", type=Path, help="an .onnx or .ort file")
    paths = parser.parse_args().models
    print("| Model | Analysis | Whole load | Share |\n|---|---|---|---|")
    for path in paths:
        print(table_row(path.absolute()), flush=True)


if __name__ == "__main__":
    main()
