"""An ONNX Runtime session that takes and gives tensors as clients see them, on exactly the device asked for."""

import ctypes
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from edge.errors import LoadError
from edge.ipc.messages import Start
from edge.runtime.declared import reshape, reshapes
from edge.runtime.failures import classify, classify_on_cpu, describe
from edge.runtime.model import Arrays, RunFailure
from edge.runtime.providers import CPU, Provider
from edge.tensors import Signature, numpy_dtype

_GRAPH_LEVELS = {
    "all": "ORT_ENABLE_ALL", "extended": "ORT_ENABLE_EXTENDED", "basic": "ORT_ENABLE_BASIC",
    "disabled": "ORT_DISABLE_ALL",
}  # fmt: skip
_LOG_ERRORS, _LOG_FATAL = 3, 4
_ONNX_BFLOAT16 = 16
_SHRINKAGE = "memory.enable_memory_arena_shrinkage"


class Session:
    def __init__(self, start: Start, signature: Signature, providers: list[Provider], rewritten: bytes | None) -> None:
        spec = start.spec
        self.signature = signature
        self.on_gpu = providers[0][0] != CPU
        #: Input that is known to work. After an unknown GPU error it shows whether the device still does.
        self.canary: Arrays | None = None
        self._output_names = [tensor.name for tensor in signature.outputs]
        self._input_reshapes = reshapes(spec.inputs, signature.inputs)
        self._output_reshapes = reshapes(spec.outputs, signature.outputs)
        self._bf16_inputs = {tensor.name for tensor in signature.inputs if tensor.datatype == "BF16"}
        self._converts_inputs = bool(self._input_reshapes or self._bf16_inputs)
        gives_bf16 = any(tensor.datatype == "BF16" for tensor in signature.outputs)
        if gives_bf16 and any(tensor.datatype == "BYTES" for tensor in signature.inputs):
            raise LoadError("ONNX Runtime's Python API cannot run a model that has both BYTES inputs and BF16 outputs")

        self._options = onnxruntime.RunOptions()
        # A failed run is reported to its caller. Logged here too, bad requests would flood the log.
        self._options.log_severity_level = _LOG_FATAL
        for key, value in spec.session.run_entries.items():
            if key == _SHRINKAGE:
                # ONNX Runtime fails every run that is told to shrink an arena which it does not have.
                arenas = ["cpu", "cpu:0"] * spec.session.memory_arena + [f"gpu:{start.device_id}"] * self.on_gpu
                asked = {"gpu:0" if each.strip() == "gpu" else each.strip() for each in value.split(";")}
                value = ";".join(arena for arena in arenas if arena in asked)
            self._options.add_run_config_entry(key, value)
        session = _create(start, providers, rewritten)
        if gives_bf16:
            self._session = session
            self._run = self._run_with_bf16_outputs
        else:
            # The wrapper's `run` has the same arguments, but repeats the front's checks at twice the cost of a small
            # model, and keeps a rewritten model's bytes alive.
            self._run = getattr(session, "_sess", session).run

    def run(self, inputs: Arrays) -> Arrays:
        try:
            return self._infer(inputs)
        except Exception as error:
            raise self._diagnose(error) from None

    def attempt(self, inputs: Arrays) -> Arrays | RunFailure:
        """For input that may well fail. Only a fatal failure is raised."""
        try:
            return self.run(inputs)
        except RunFailure as failure:
            if failure.kind == "fatal":
                raise
            return failure

    def _infer(self, inputs: Arrays) -> Arrays:
        if self._converts_inputs:
            inputs = {name: self._convert(name, array) for name, array in inputs.items()}
        outputs = dict(zip(self._output_names, self._run(self._output_names, inputs, self._options)))  # noqa: B905
        for name, (served, in_graph) in self._output_reshapes.items():
            outputs[name] = reshape(outputs[name], in_graph, served)
        return outputs

    def _convert(self, name: str, array: NDArray[Any]) -> Any:
        if name in self._input_reshapes:
            try:
                array = reshape(array, *self._input_reshapes[name])
            except ValueError as error:
                raise RunFailure("rejected", f"input {name!r}: {error}") from None
        if name in self._bf16_inputs:
            bits = np.asarray(array, order="C").view(np.uint16)
            return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _ONNX_BFLOAT16)
        return array

    def _run_with_bf16_outputs(self, names: list[str], inputs: dict[str, Any], options: Any) -> list[NDArray[Any]]:
        """numpy has no BF16 of its own, so these cross as raw values."""
        wrap = onnxruntime.OrtValue.ortvalue_from_numpy
        values = {
            name: wrap(np.asarray(each, order="C")) if isinstance(each, np.ndarray) else each
            for name, each in inputs.items()
        }
        arrays = []
        for value in self._session.run_with_ort_values(names, values, options):
            if value.data_type() == "tensor(bfloat16)":
                array = np.empty(value.shape(), numpy_dtype("BF16"))
                if array.size:
                    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
            else:
                array = value.numpy().copy()
            arrays.append(array)
        return arrays

    def _diagnose(self, error: Exception) -> RunFailure:
        if not self.on_gpu:
            return classify_on_cpu(error)
        failure = classify(error)
        # A broken context can surface as any cuBLAS or cuDNN error.
        if failure.kind == "internal" and self.canary is not None:
            try:
                self._infer(self.canary)
            except Exception:
                return RunFailure("fatal", f"{failure.message} (input that worked before now fails too)")
        return failure


def _create(start: Start, providers: list[Provider], rewritten: bytes | None) -> Any:
    path = Path(start.spec.path)
    onnxruntime.set_default_logger_severity(_LOG_ERRORS)
    try:
        options = _session_options(start, from_bytes=rewritten is not None)
        session = onnxruntime.InferenceSession(rewritten or str(path), options, providers, enable_fallback=0)
    except Exception as error:
        raise LoadError(f"ONNX Runtime cannot load {path.name}: {describe(error)}") from None
    session.disable_fallback()
    # A provider whose library does not load is skipped without an exception, whatever the fallback setting.
    if session.get_providers()[0] != providers[0][0]:
        raise LoadError(f"ONNX Runtime could not start its {providers[0][0]}")
    return session


def _session_options(start: Start, *, from_bytes: bool) -> Any:
    wanted = start.spec.session
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ERRORS
    # Left to itself, ONNX Runtime pins a thread to every core of the host, whatever the affinity mask and quota.
    options.intra_op_num_threads = start.threads
    options.inter_op_num_threads = wanted.inter_op_threads or (start.threads if wanted.parallel else 1)
    if wanted.parallel:
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, _GRAPH_LEVELS[wanted.graph_level])
    options.enable_cpu_mem_arena = wanted.memory_arena
    options.enable_mem_pattern = wanted.memory_pattern
    spin = str(int(start.may_spin))
    entries = {"session.intra_op.allow_spinning": spin, "session.inter_op.allow_spinning": spin}
    # Spinning on after a run would take a core from the front, just when it has replies to write.
    entries["session.force_spinning_stop"] = "1"
    if from_bytes:
        entries["session.model_external_initializers_file_folder_path"] = str(Path(start.spec.path).parent)
    for key, value in (entries | wanted.session_entries).items():
        options.add_session_config_entry(key, value)
    return options
