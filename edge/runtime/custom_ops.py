"""Gives a session the operator libraries that `customOps` names."""

import os
from typing import Any

from edge.core.errors import LoadError, quoted
from edge.core.spec import ModelSpec
from edge.repository.config.op_libraries import EXTENSIONS
from edge.runtime.failures import describe

_UNKNOWN_OPERATOR = "is not a registered function/op"
_EXTENSIONS_DOMAINS = ("ai.onnx.contrib", "com.microsoft.extensions")


def register(options: Any, spec: ModelSpec) -> None:
    """`options` are `SessionOptions`. Raises LoadError."""
    packaged = [_extensions_library()] if EXTENSIONS in spec.settings.custom_ops else []
    for path in (*packaged, *spec.op_libraries):
        try:
            options.register_custom_ops_library(path)
        except Exception as error:
            reason = describe(error)
            if os.statvfs(path).f_flag & os.ST_NOEXEC:
                reason = "it lies on a noexec mount; Edge loads its copy in --state-dir, so that must allow code"
            raise LoadError(f"the operator library {quoted(os.path.basename(path))} cannot be used: {reason}") from None


def advice(failure: str) -> str:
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
