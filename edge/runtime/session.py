"""An ONNX Runtime session that takes and gives tensors as clients see them."""

import contextlib
import ctypes
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from edge.core.errors import LoadError
from edge.core.spec import ModelSpec
from edge.core.tensors import Shape, Signature, TensorSpec, numpy_dtype
from edge.runtime.arrays import reshape, reshapes
from edge.runtime.building import LOG_FATAL
from edge.runtime.failures import classify, classify_on_cpu
from edge.runtime.limits import Limits
from edge.runtime.model import Arrays, RunFailure
from edge.runtime.providers import CPU, CUDA, TENSORRT

_ONNX_BFLOAT16 = 16
_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
#: The id of a run that is no CUDA graph. A run that names none would be captured as graph 0.
NO_GRAPH = -1


class Session:
    """For one thread, but `run` on the CPU is safe from two. `tolerance` is the relative error of its rounding."""

    def __init__(self, inner: Any, spec: ModelSpec, signature: Signature, limits: Limits, tolerance: float) -> None:
        self.signature = signature
        self.limits = limits
        self.shares_scalars = spec.shares_scalars
        self.tolerance = tolerance
        self.on_gpu = inner.get_providers()[0] in (CUDA, TENSORRT)
        #: Every provider but the CPU's own has memory of its own, and copies an input there when it is bound.
        self.copies_inputs = inner.get_providers()[0] != CPU
        #: The Python wrapper repeats the front's checks at twice the cost of a small model, and keeps a rewritten
        #: model's bytes alive.
        self.native = inner._sess
        #: Input that is known to work. After an unknown GPU error it shows whether the device still does.
        self.canary: Arrays | None = None
        self._output_names = [tensor.name for tensor in signature.outputs]
        self._input_reshapes = reshapes(spec.inputs, signature.inputs)
        self._output_reshapes = reshapes(spec.outputs, signature.outputs)
        self._bf16_inputs = {tensor.name for tensor in signature.inputs if tensor.datatype == "BF16"}
        gives_bf16 = any(tensor.datatype == "BF16" for tensor in signature.outputs)
        if gives_bf16 and any(tensor.datatype == "BYTES" for tensor in signature.inputs):
            raise LoadError("ONNX Runtime's Python API cannot run a model that has both BYTES inputs and BF16 outputs")

        self._has_arena = spec.session.memory_arena
        self._run_entries = dict(spec.session.run_entries)
        if _SHRINKAGE in self._run_entries:
            self._run_entries[_SHRINKAGE] = _arenas_that_exist(self._run_entries[_SHRINKAGE], inner, spec)
        self.options = self.run_options()
        if gives_bf16:
            self._session = inner
        self._run = self._run_with_bf16_outputs if gives_bf16 else self.native.run

    def run_options(self, graph_id: int = NO_GRAPH, *, waits: bool = True) -> Any:
        """Unless it `waits`, a run returns once its work is queued on the device."""
        options = onnxruntime.RunOptions()
        # A failed run is reported to its caller. Logged here too, bad requests would flood the log.
        options.log_severity_level = LOG_FATAL
        entries = self._run_entries | ({"gpu_graph_id": str(graph_id)} if self.on_gpu else {})
        for key, value in (entries if waits else entries | {"disable_synchronize_execution_providers": "1"}).items():
            options.add_run_config_entry(key, value)
        return options

    def graph_shape(self, name: str, array: NDArray[Any], *, is_input: bool) -> Shape:
        """The shape in which the graph takes or gives a tensor that clients see as `array`. Raises ValueError."""
        if is_input and name in self._input_reshapes:
            return reshape(array, *self._input_reshapes[name]).shape
        if not is_input and name in self._output_reshapes:
            return reshape(array, *self._output_reshapes[name]).shape
        return array.shape

    def run(self, inputs: Arrays) -> Arrays:
        try:
            return self._infer(inputs)
        except Exception as error:
            raise self.diagnose(error) from None

    def attempt(self, inputs: Arrays) -> Arrays | RunFailure:
        """For input that may well fail. Only a fatal failure is raised."""
        try:
            return self.run(inputs)
        except RunFailure as failure:
            if failure.kind == "fatal":
                raise
            return failure

    def shrink_arena(self) -> None:
        """Gives back the CPU memory that runs have left unused.

        ONNX Runtime does that only as a run ends, so this begins one that is told to stop before its first node.
        """
        if self.on_gpu or not self._has_arena:
            return
        inputs = self.canary or {spec.name: _smallest(spec) for spec in self.signature.inputs if not spec.optional}
        usual, self.options = self.options, onnxruntime.RunOptions()
        self.options.log_severity_level, self.options.terminate = LOG_FATAL, True
        self.options.add_run_config_entry(_SHRINKAGE, "cpu:0")
        with contextlib.suppress(Exception):
            self._infer(inputs)
        self.options = usual

    def _infer(self, inputs: Arrays) -> Arrays:
        if self._input_reshapes:
            inputs = {name: self._reshaped(name, array) for name, array in inputs.items()}
        self.limits.check_values(inputs)
        self.limits.check_shapes(inputs)
        if self._bf16_inputs:
            inputs = inputs | {name: _as_bf16_value(inputs[name]) for name in self._bf16_inputs & inputs.keys()}
        outputs = dict(zip(self._output_names, self._run(self._output_names, inputs, self.options)))  # noqa: B905
        for name, (served, in_graph) in self._output_reshapes.items():
            outputs[name] = reshape(outputs[name], in_graph, served)
        return outputs

    def _reshaped(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        try:
            return array.reshape(self.graph_shape(name, array, is_input=True))
        except ValueError as error:
            raise RunFailure("rejected", f"input {name!r}: {error}") from None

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

    def diagnose(self, error: Exception) -> RunFailure:
        """What an exception from a run, or from waiting for one, means."""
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


def _smallest(spec: TensorSpec) -> NDArray[Any]:
    shape = [abs(size) for size in spec.shape or ()]
    return np.full(shape, "", object) if spec.datatype == "BYTES" else np.zeros(shape, numpy_dtype(spec.datatype))


def _as_bf16_value(array: NDArray[Any]) -> Any:
    bits = np.asarray(array, order="C").view(np.uint16)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _ONNX_BFLOAT16)


def _arenas_that_exist(names: str, session: Any, spec: ModelSpec) -> str:
    """ONNX Runtime fails every run that is told to shrink an arena which it does not have."""
    arenas = ["cpu", "cpu:0"] * spec.session.memory_arena
    if cuda := session.get_provider_options().get(CUDA):
        arenas.append(f"gpu:{cuda['device_id']}")
    asked = {"gpu:0" if name.strip() == "gpu" else name.strip() for name in names.split(";")}
    return ";".join(arena for arena in arenas if arena in asked)
