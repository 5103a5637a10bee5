"""What is particular to a Triton Python model's configuration: whether it is one, what it may say, and its view."""

from pathlib import Path
from typing import Any

from edge.core.errors import LoadError, quoted
from edge.core.spec import SessionOptions
from edge.repository import folders
from edge.repository.config import triton_tuning

BACKEND = "python"
_ENVIRONMENT = "EXECUTION_ENV_PATH"


def is_python(message: Any, root: Path) -> bool:
    """As in Triton, a configuration that names no backend has that of its model file."""
    if message.backend or message.platform:
        return BACKEND in (message.backend, message.platform)
    if message.default_model_filename:
        return bool(message.default_model_filename.endswith(".py"))
    return not message.HasField("ensemble_scheduling") and folders.holds_python_model(root)


def complete(message: Any) -> None:
    """Fills in the backend and its file. Raises LoadError for what cannot work."""
    if message.backend not in ("", BACKEND) or message.platform not in ("", BACKEND):
        raise LoadError(f"platform {quoted(message.platform)} and backend {quoted(message.backend)} do not go together")
    if _ENVIRONMENT in message.parameters:
        raise LoadError(
            f"the parameter {_ENVIRONMENT} is not supported, because a Python model runs on Edge's own interpreter; "
            "install its packages beside Edge, and remove the parameter"
        )
    message.backend = BACKEND
    message.default_model_filename = message.default_model_filename or folders.PYTHON_FILE


def check_override(message: Any, own: Any, root: Path) -> None:
    """A load call cannot name code: `own`, the model's configuration on disk, must run the same file."""
    file_name = own.default_model_filename or folders.PYTHON_FILE
    if not is_python(own, root) or (message.default_model_filename or folders.PYTHON_FILE) != file_name:
        raise LoadError("only the model's own config.pbtxt can make it a Python model, or name the file to run")


def read_tuning(message: Any) -> tuple[dict[str, Any], SessionOptions, list[str]]:
    """As `triton_tuning.read`. The parameters are the model's own, and it may still complete its batching."""
    plain = type(message)()
    plain.CopyFrom(message)
    plain.ClearField("parameters")
    values, session, warnings = triton_tuning.read(plain)
    if message.WhichOneof("scheduling_choice") is None:
        values.pop("batchSize", None)
    return values, session, warnings


def adjust_view(config: Any, given: Any) -> None:
    """Makes the normalised configuration of an ONNX model true of a Python one."""
    config.platform, config.backend = given.platform, BACKEND
    if given.HasField("model_transaction_policy"):
        config.model_transaction_policy.CopyFrom(given.model_transaction_policy)
