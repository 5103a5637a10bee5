"""Tells from an exception what kind of failure it is, and rewords it for a caller."""

import contextlib
import math
import re

from edge.runtime.model import FailureKind, RunFailure

_MESSAGE_LIMIT = 600
#: The CUDA errors after which only a new process can use the device, by code, by name and by description.
_STICKY = re.compile(
    r"CUDA (?:failure|error):? (?:226|700|702|710|71[4-9]|721|810|911)\b"
    r"|cudaError(?:Contained|IllegalAddress|LaunchTimeout|Assert|HardwareStackError|IllegalInstruction"
    r"|MisalignedAddress|InvalidAddressSpace|InvalidPc|LaunchFailure|TensorMemoryLeak|MpsClientTerminated"
    r"|ExternalDevice|ECCUncorrectable)"
    r"|an illegal (?:memory access|instruction) was encountered|unspecified launch failure"
    r"|device-side assert triggered|uncorrectable ECC error"
)
_OUT_OF_MEMORY = re.compile(
    r"Failed to allocate memory|Available memory of|bad_alloc|cudaErrorMemoryAllocation|CUDA failure 2\b"
    r"|CUDA (?:error: )?out of memory|_STATUS_ALLOC_FAILED|_ALLOCATION_FAILED|\[Errno 12\]|can't start new thread"
)
_REQUESTED = re.compile(r"requested buffer of size (\d{1,18})\b")
_DEVICE = re.compile(r"\b(?:CUDA|CUBLAS|CUDNN|CUDNN_FE|CUFFT|CURAND) (?:failure|error)|TensorRT EP")
#: ONNX Runtime's exceptions share no base class, and a kernel may refuse values with any of these.
_REFUSALS = ("InvalidArgument", "Fail", "RuntimeException")
#: A run with bound buffers raises a plain RuntimeError that starts like this, whatever went wrong.
_BOUND_RUN_FAILED = "Error in execution: "

_SOURCE_POSITION = r"(?<!\S)\S+\.(?:cc|cpp|cu|cuh|h|hpp):\d+ "
_CPP_SIGNATURE = r"[^()]{0,200}::[^()]{0,100}\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with .*?\])? "
_NODE_FAILED = r"Non-zero status code returned while running (\S+) node\. Name:"
#: Patterns and their replacements, in order.
_REWORDINGS = (
    (r"\s+", " "),
    (rf"^{_BOUND_RUN_FAILED}|Stacktrace:.*|\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", ""),
    (r" ?; (?:GPU|hostname|file|line|expr)=[^;]*", ""),
    (f"{_SOURCE_POSITION}(?:{_CPP_SIGNATURE})?", ""),
    (f"{_NODE_FAILED}'' Status Message:", r"\1 node:"),
    (f"{_NODE_FAILED}('.*?') Status Message:", r"\1 node \2:"),
    (r'(?<=")/(?:[^/"]+/)+', ""),
    # Folders. Nodes are often named like paths too, but come in single quotes and not after a colon.
    (r"(?<![\w'/.:])/(?:[^\s/\"']+/)+|(?<=: ')/(?:[^\s/\"']+/)+", ""),
)


def classify(error: BaseException) -> RunFailure:
    """For an exception from anywhere in a run, a handler's code included."""
    if isinstance(error, RunFailure):
        return error
    text = str(error)
    kind: FailureKind = "internal"
    if _STICKY.search(text):
        kind = "fatal"
    elif isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
        return RunFailure("out_of_memory", describe(error), _requested_bytes(error))
    elif _is_refusal(error) and not _DEVICE.search(text):
        kind = "rejected"
    return RunFailure(kind, describe(error))


def classify_on_cpu(error: BaseException) -> RunFailure:
    """A message can quote a caller's text, which must not pass for the fault of a device that is not in use."""
    failure = classify(error)
    if _is_refusal(error) and failure.kind != "out_of_memory":
        return RunFailure("rejected", failure.message)
    return failure


def describe(error: BaseException) -> str:
    """One line, without host names, folders or source positions."""
    text = str(error)[: 4 * _MESSAGE_LIMIT]
    for pattern, replacement in _REWORDINGS:
        text = re.sub(pattern, replacement, text)
    text = text.strip(" ;").encode(errors="replace").decode()
    return text[:_MESSAGE_LIMIT] or type(error).__name__


def _requested_bytes(error: BaseException) -> int:
    """Of the allocation that failed, if ONNX Runtime or numpy says."""
    if requested := _REQUESTED.search(str(error)):
        return int(requested[1])
    with contextlib.suppress(AttributeError, TypeError):
        return min(int(math.prod(error.shape) * error.dtype.itemsize), 1 << 62)  # type: ignore[attr-defined]
    return 0


def _is_refusal(error: BaseException) -> bool:
    if type(error) is RuntimeError:
        return str(error).startswith(_BOUND_RUN_FAILED)
    return type(error).__module__.startswith("onnxruntime") and type(error).__name__ in _REFUSALS
