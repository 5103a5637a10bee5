"""What TensorRT needs beyond CUDA: the shapes to build an engine for, and a folder to keep it in."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from msgspec import json
from msgspec.structs import replace

from edge.core.errors import quoted
from edge.core.spec import DEFAULT_BATCH_SIZE, ModelSettings, ModelSpec, OptionValue
from edge.core.tensors import Signature
from edge.runtime.probe import MOST_ROWS
from edge.runtime.providers import PROFILE_OPTIONS, choose_providers
from edge.runtime.snapshot import CALIBRATION_TABLE, content_hash


def derive_profile(spec: ModelSpec, signature: Signature) -> dict[str, OptionValue]:
    """The profile options that cover every batch, or none if no shape varies. Raises ValueError with the obstacle.

    Without them, TensorRT builds its engine again inside whichever request brings a new shape.
    """
    settings, padding = spec.settings, spec.settings.padding
    reshaped = {tensor.name for tensor in spec.inputs if tensor.reshape is not None}
    rows = settings.batch_size or DEFAULT_BATCH_SIZE
    items: list[list[str]] = []
    for tensor in signature.inputs:
        if tensor.shape is not None and -1 not in tensor.shape:
            continue
        if tensor.shape is None or tensor.name in reshaped or ":" in tensor.name or "," in tensor.name:
            raise ValueError(f"no range of shapes can be written for input {quoted(tensor.name)}")
        ranges = []
        for axis, size in enumerate(tensor.shape):
            if size != -1:
                ranges.append((size, size, size))
            elif axis == 0 and signature.shares_rows and not tensor.optional:
                ranges.append((1, rows, max(rows, MOST_ROWS, *settings.pad_batch_to)))
            elif padding and tensor.name in padding.inputs and padding.inputs[tensor.name].axis == axis:
                ranges.append((1, padding.buckets[len(padding.buckets) // 2], padding.buckets[-1]))
            else:
                raise ValueError(f"nothing bounds axis {axis} of input {quoted(tensor.name)}")
        items.append([f"{tensor.name}:{'x'.join(map(str, shape))}" for shape in zip(*ranges, strict=True)])
    return {option: ",".join(shapes) for option, shapes in zip(PROFILE_OPTIONS, zip(*items, strict=True), strict=False)}


def engine_key(model_hash: str, settings: ModelSettings, graph_level: str, platform: str) -> str:
    """Names the folder for a model's engines. ONNX Runtime's own cache key covers neither weights nor options."""
    options = choose_providers("tensorrt", settings)[0][1]
    # The table lies in another snapshot at each start. Its content is in the hash.
    options.pop(CALIBRATION_TABLE, None)
    options |= {f"batchAxis {name}": axis for name, axis in settings.moved_axes.items()}
    return hashlib.sha256(json.encode([model_hash, options, graph_level, platform], order="sorted")).hexdigest()[:32]


def locate_calibration_table(spec: ModelSpec) -> tuple[ModelSettings, str]:
    """The settings with the INT8 table's whole path, and its hash. ONNX Runtime would look among the engines."""
    tensorrt = spec.settings.tensorrt
    if tensorrt is None or CALIBRATION_TABLE not in tensorrt.options:
        return spec.settings, ""
    name = Path(str(tensorrt.options[CALIBRATION_TABLE])).name
    folder = Path(next((each for each in spec.folders if Path(each, name).is_file()), Path(spec.path).parent))
    tensorrt = replace(tensorrt, options=tensorrt.options | {CALIBRATION_TABLE: str(folder / name)})
    return replace(spec.settings, tensorrt=tensorrt), content_hash(folder, [name])


@contextlib.contextmanager
def engine_folder(cache_dir: str, key: str) -> Iterator[str | None]:
    """A folder for TensorRT's engines, held so that one process at a time builds them. None if it is not writable."""
    folder = Path(cache_dir, "tensorrt", key)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError:
        yield None
        return
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # A first builder that was killed may have left half an engine.
        complete = folder / "complete"
        if not complete.exists():
            for leftover in folder.iterdir():
                if leftover.name != "lock":
                    leftover.unlink()
        yield str(folder)
        complete.touch()
    finally:
        os.close(lock)
