"""Runs full batches whose data stays on the GPU: `python -m bench.peers.device_loop MODEL PRECISION SECONDS`.

It prints the rows a second. This is the ceiling for a server with the same session: no copy, no wait but the last.
"""

import sys
import time

import onnx
import onnxruntime

from bench.peers.bare_loop import full_batch
from bench.samples import load_model
from bench.workloads import BATCH_SIZE
from edge.core.spec import ModelSettings
from edge.runtime.cuda.libraries import open_gpu
from edge.runtime.load.opening import convert_to_fp16
from edge.runtime.providers import CUDA, choose_providers

_RUNS_BETWEEN_WAITS = 8


def main(name: str, precision: str, seconds: float) -> None:
    open_gpu("cuda", 0)
    model = load_model(name)
    graph = convert_to_fp16(onnx.load(model.path), "") if precision == "fp16" else model.path
    session = onnxruntime.InferenceSession(graph, providers=choose_providers("cuda", ModelSettings(), 0))
    if session.get_providers()[0] != CUDA:
        sys.exit(f"ONNX Runtime could not start its {CUDA}")
    binding, options = session.io_binding(), onnxruntime.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    for input_name, array in full_batch(model.samples[0]).items():
        binding.bind_ortvalue_input(input_name, onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", 0))
    binding.bind_output(session.get_outputs()[0].name, "cuda")

    def run_some() -> None:
        for _ in range(_RUNS_BETWEEN_WAITS):
            session.run_with_iobinding(binding, options)
        binding.synchronize_outputs()

    run_some()
    runs, start = 0, time.perf_counter()
    while (elapsed_s := time.perf_counter() - start) < seconds:
        run_some()
        runs += _RUNS_BETWEEN_WAITS
    print(runs * BATCH_SIZE / elapsed_s)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]))
