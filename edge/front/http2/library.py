"""Loads libnghttp2."""

from pathlib import Path

from edge._native import http2
from edge.core.errors import StartupError

_NAME = "libnghttp2.so.14"


def load_nghttp2() -> None:
    """The machine's own copy comes first, since it gets security updates. The wheel and the single file hold one."""
    if not (http2.load_library(_NAME) or http2.load_library(Path(http2.__file__).with_name(_NAME))):
        raise StartupError(
            f"gRPC needs {_NAME}, which cannot be loaded; run `sudo apt install libnghttp2-14` or "
            "`sudo dnf install libnghttp2`, or give --no-allow-grpc"
        )
