"""What the fuzz targets share: exact buffers, and the start of a run."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import atheris
import numpy as np

from edge._native import tensor_json


def exact(data: bytes) -> memoryview:
    """A copy that ends where its allocation does. After `bytes` comes a NUL that would hide a read of one too many."""
    return np.frombuffer(data, np.uint8).copy().data


def fuzz(target: Callable[[bytes], None], seeds: Iterable[bytes]) -> None:
    if b"__asan_report" not in Path(tensor_json.__file__).read_bytes():
        sys.exit("The native modules are not instrumented; use `make fuzz`.")
    if (corpus := Path(sys.argv[1])).is_dir():
        for index, seed in enumerate(seeds):
            (corpus / f"seed-{index}").write_bytes(seed)
    atheris.Setup(sys.argv, target)
    atheris.Fuzz()
