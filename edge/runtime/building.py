"""Creates an ONNX Runtime session on exactly the providers that are asked for, with a model's own operators."""

import os
from pathlib import Path
from typing import Any

import onnxruntime
from msgspec import Struct

from edge.core.errors import LoadError, quoted
from edge.core.spec import ModelSpec
from edge.ipc.messages import Start
from edge.repository.config.op_libraries import EXTENSIONS
from edge.runtime.failures import describe
from edge.runtime.providers import CPU, TENSORRT, Provider

_GRAPH_LEVELS = {
    "all": "ORT_ENABLE_ALL", "extended": "ORT_ENABLE_EXTENDED", "basic": "ORT_ENABLE_BASIC",
    "disabled": "ORT_DISABLE_ALL",
}  # fmt: skip
LOG_ERRORS, LOG_FATAL = 3, 4
#: The fused operator refuses negative indices on the CPU and reads outside its table on CUDA. Gather takes them.
_UNSAFE_OPTIMIZERS = ["EmbedLayerNormFusion"]
_UNKNOWN_OPERATOR = "is not a registered function/op"
_EXTENSIONS_DOMAINS = ("ai.onnx.contrib", "com.microsoft.extensions")


class Build(Struct, frozen=True):
    """How one session is made."""

    providers: list[Provider]
    #: Where it is not the model's own file: the path of another, or a graph that was rewritten.
    model: str | bytes | None = None
    #: The first provider is a plug-in, and this is the device that it offers.
    plugin_device: Any = None
    #: The graph is run as it is, because it has been optimised already or its provider does that.
    optimizes: bool = True
    #: Also writes the optimised graph here, with its weights beside it in the layout that the kernels use.
    save_to: Path | None = None


def create(start: Start, build: Build) -> Any:
    """Raises LoadError."""
    path, (first, first_options) = Path(start.spec.path), build.providers[0]
    # What goes wrong is raised. Only TensorRT says more in the log than that.
    severity = LOG_ERRORS if first == TENSORRT else LOG_FATAL
    onnxruntime.set_default_logger_severity(severity)
    try:
        options = _session_options(start, build)
        options.log_severity_level = severity
        if build.plugin_device:
            options.add_provider_for_devices([build.plugin_device], first_options)
        # A list of providers would take the plug-in's place.
        providers = None if build.plugin_device else build.providers
        session = onnxruntime.InferenceSession(
            build.model or str(path), options, providers, enable_fallback=0, disabled_optimizers=_UNSAFE_OPTIMIZERS
        )
    except LoadError:
        raise
    except Exception as error:
        reason = describe(error)
        raise LoadError(f"ONNX Runtime cannot load {path.name}: {reason}{_advice(reason)}") from None
    session.disable_fallback()
    # A provider whose library does not load is skipped without an exception, whatever the fallback setting.
    if session.get_providers()[0] != first:
        raise LoadError(f"ONNX Runtime could not start its {first}")
    return session


def _session_options(start: Start, build: Build) -> Any:
    wanted, has_other_provider = start.spec.session, build.providers[0][0] != CPU
    options = onnxruntime.SessionOptions()
    # Left to itself, ONNX Runtime pins a thread to every core of the host, whatever the affinity mask and quota.
    options.intra_op_num_threads = start.threads
    options.inter_op_num_threads = wanted.inter_op_threads or (start.threads if wanted.parallel else 1)
    if wanted.parallel:
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    level = _GRAPH_LEVELS[wanted.graph_level if build.optimizes else "disabled"]
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.enable_cpu_mem_arena = wanted.memory_arena
    # A pattern is one block for each shape, so on a GPU every new batch size would take more than the load proved.
    options.enable_mem_pattern = wanted.memory_pattern and not has_other_provider
    spin = str(int(start.may_spin))
    entries = {"session.intra_op.allow_spinning": spin, "session.inter_op.allow_spinning": spin}
    # Spinning on after a run would take a core from the front, just when it has replies to write.
    entries["session.force_spinning_stop"] = "1"
    if has_other_provider:
        entries["session.record_ep_graph_assignment_info"] = "1"
    if isinstance(build.model, bytes):
        entries["session.model_external_initializers_file_folder_path"] = start.spec.weights_folder
    if build.save_to:
        options.optimized_model_filepath = str(build.save_to)
        entries["session.optimized_model_external_initializers_file_name"] = "weights.bin"
        entries["session.save_external_prepacked_constant_initializers"] = "1"
    for key, value in (entries | wanted.session_entries).items():
        options.add_session_config_entry(key, value)
    _register_op_libraries(options, start.spec)
    return options


def _register_op_libraries(options: Any, spec: ModelSpec) -> None:
    """Those that `customOps` names. Raises LoadError."""
    packaged = [_extensions_library()] if EXTENSIONS in spec.settings.custom_ops else []
    for path in (*packaged, *spec.op_libraries):
        try:
            options.register_custom_ops_library(path)
        except Exception as error:
            reason = describe(error)
            if os.statvfs(path).f_flag & os.ST_NOEXEC:
                reason = "it lies on a noexec mount; Edge loads its copy in --state-dir, so that must allow code"
            raise LoadError(f"the operator library {quoted(os.path.basename(path))} cannot be used: {reason}") from None


def _advice(failure: str) -> str:
    """What to add to the message of a session that could not be made. Empty unless an operator was unknown."""
    if _UNKNOWN_OPERATOR not in failure:
        return ""
    if any(domain in failure for domain in _EXTENSIONS_DOMAINS):
        return f"; if it is one of onnxruntime-extensions, set customOps: [{EXTENSIONS}]"
    return "; if it is a custom operator, name its library in customOps"


def _extensions_library() -> str:
    try:
        from onnxruntime_extensions import get_library_path
    except ImportError:
        raise LoadError(f"customOps {EXTENSIONS} needs an extra: pip install 'edge-infer[{EXTENSIONS}]'") from None
    return str(get_library_path())
