"""What the workers' fork server does once for all of them, and what each must then have of its own."""

import contextlib
import ctypes
import importlib
import os
import sys
from random import getrandbits

import numpy as np
import onnxruntime

from edge.runtime.cuda.libraries import DRIVER
from edge.runtime.model_file import onnx_schema
from edge.runtime.providers import CPU


def preload() -> None:
    """It leaves no thread and no CUDA, so a forked worker can still start CUDA itself and use any GPU."""
    for name in ("batches", "load.repairs", "load.row_analysis"):
        importlib.import_module(f"edge.runtime.{name}")
    _open_first_session()
    with contextlib.suppress(OSError):
        ctypes.CDLL(DRIVER, os.RTLD_NOLOAD)
        raise RuntimeError("an import has loaded CUDA, which does not work after a fork")


def reseed() -> None:
    """Python seeds `random` again after a fork. These two, in older releases, are seeded only on import."""
    onnxruntime.set_seed(getrandbits(31))
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _open_first_session() -> None:
    """The first session registers ONNX Runtime's operators and kernels, which would take 2 MiB in each worker."""
    tensor = {"tensor_type": {"elem_type": onnx_schema().TensorProto.FLOAT}}
    graph = {
        "node": [{"op_type": "Add", "input": ["x", "x"], "output": ["y"]}],
        "input": [{"name": "x", "type": tensor}],
        "output": [{"name": "y", "type": tensor}],
    }
    model = onnx_schema().ModelProto(ir_version=8, opset_import=[{"version": 17}], graph=graph)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU]).run(None, {"x": np.zeros(1, np.float32)})
