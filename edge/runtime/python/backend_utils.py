"""What a model gets when it imports `triton_python_backend_utils`."""

import sys
import time
from enum import IntEnum
from typing import Any

import numpy as np

from edge.core.tensors import numpy_dtype
from edge.runtime.python.config import ModelConfig
from edge.runtime.python.requests import (
    SEQUENCE_END,
    SEQUENCE_START,
    InferenceRequest,
    InferenceTrace,
    PreferredMemory,
)
from edge.runtime.python.responses import FINAL, InferenceResponse, InferenceResponseSender, TritonError
from edge.runtime.python.tensors import (
    DATATYPES,
    Tensor,
    TritonModelException,
    datatype_of,
    deserialize_bytes_tensor,
    serialize_byte_tensor,
)

#: The second is Triton's native half, from which some models import the classes.
NAMES = ("triton_python_backend_utils", "c_python_backend_utils")
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = SEQUENCE_START, SEQUENCE_END
TRITONSERVER_RESPONSE_COMPLETE_FINAL = FINAL
TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 1, 2
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1
TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    f"TYPE_{datatype.replace('BYTES', 'STRING')}": numpy_dtype(datatype).type for datatype in DATATYPES
} | {"TYPE_BOOL": bool}
_LOAD_CHECK_S = 0.05
#: The worker sets it, before it imports the model.
model_dir = ""


class Logger:
    """Writes to the server's log, as all that the model prints does. Verbose messages are left out."""

    LogLevel = IntEnum("LogLevel", "INFO WARNING ERROR VERBOSE", start=0)
    INFO, WARNING, ERROR, VERBOSE = range(len(LogLevel))

    @staticmethod
    def log(message: object, level: int = INFO) -> None:
        if level != Logger.VERBOSE:
            sys.stderr.write(f"{('', 'warning: ', 'error: ')[level]}{message}\n")

    @staticmethod
    def log_info(message: object) -> None:
        Logger.log(message)

    @staticmethod
    def log_warn(message: object) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: object) -> None:
        Logger.log(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: object) -> None:
        Logger.log(message, Logger.VERBOSE)


class MetricFamily:
    """The model's own metrics, which it can keep and read. They are not on `/metrics`, and the log says so."""

    COUNTER, GAUGE, HISTOGRAM = range(3)

    def __init__(self, name: str, description: str, kind: int) -> None:
        Logger.log_warn(f"the custom metric {name!r} is not shown on /metrics")
        self._metrics: dict[frozenset[tuple[str, str]], Metric] = {}

    def Metric(self, labels: dict[str, str] | None = None, buckets: object = None) -> "Metric":
        return self._metrics.setdefault(frozenset((labels or {}).items()), Metric())


class Metric:
    def __init__(self) -> None:
        self._value = 0.0

    def value(self) -> float:
        return self._value

    def set(self, value: float) -> None:
        self._value = float(value)

    def increment(self, value: float) -> None:
        self._value += value

    observe = increment


def get_model_dir() -> str:
    return model_dir


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_request.inputs() if tensor.name() == name), None)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response.output_tensors() if tensor.name() == name), None)


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> dict[str, Any] | None:
    return next((each for each in model_config.get("input", ()) if each["name"] == name), None)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> dict[str, Any] | None:
    return next((each for each in model_config.get("output", ()) if each["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return numpy_dtype(DATATYPES[data_type - 1]).type


def numpy_to_triton_type(data_type: np.dtype[Any]) -> int:
    return DATATYPES.index(datatype_of(data_type)) + 1


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return InferenceRequest.front.ask("ready", 0, str(model_name), str(model_version))


def load_model(model_name: str, config: str = "", files: object = None) -> None:
    """Only waits for a model that is served, since models often call it just to be sure."""
    while InferenceRequest.front.ask("loading", 0, str(model_name)):
        time.sleep(_LOAD_CHECK_S)
    if config or files or not is_model_ready(model_name):
        raise TritonModelException(f"a model cannot load {model_name!r}; serve it, or load it through the API")


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    raise TritonModelException(f"a model cannot unload {model_name!r}; unload it through the API")


#: Those that are only passed on, besides all that is defined here.
_IMPORTED = (
    InferenceResponseSender, InferenceTrace, ModelConfig, PreferredMemory, TritonError, deserialize_bytes_tensor,
    serialize_byte_tensor,
)  # fmt: skip
