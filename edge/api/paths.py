"""What a path is for, as far as a connection must know before the body arrives."""

import re
from functools import lru_cache
from typing import Literal
from urllib.parse import unquote

import httptools
from msgspec import Struct

from edge.core.inference import HTTP_INFER, HTTP_PREDICTIONS

Area = Literal["health", "metrics", "page", "inference", "management", "other"]

_INFER = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_PREDICTIONS = re.compile(r"/predictions/([^/]+)(?:/([^/]+))?")
_HEALTH = re.compile(r"/ping|/v2/health/(live|ready)|/v2/models/[^/]+(/versions/[^/]+)?/ready")
_PAGE = re.compile(r"/|/docs|/static/[\w.-]+")
_MANAGEMENT = re.compile(r"/models(/.*)?|/v2/repository(/.*)?")


class Target(Struct, frozen=True):
    """The app is given `path`, so that it can never route a request otherwise than it was judged here."""

    path: str
    query: bytes
    area: Area
    #: For an inference call: its `InferRequest.method`, model and version.
    method: str = ""
    model: str = ""
    version: str = ""

    @property
    def is_open(self) -> bool:
        """No key is needed. Pages are static, and ask for the key to fetch what they show."""
        return self.area in ("health", "metrics", "page")


UNREADABLE = Target("", b"", "other")


def is_torchserve(path: str) -> bool:
    return path.startswith(("/predictions", "/models", "/ping"))


@lru_cache(maxsize=256)
def read_target(url: bytes) -> Target:
    try:
        parts = httptools.parse_url(url)
    except httptools.HttpParserInvalidURLError:
        return UNREADABLE
    segments = unquote((parts.path or b"").decode(errors="replace")).split("/")
    path, query = "/" + "/".join(filter(None, map(str.strip, segments))), parts.query or b""
    for pattern, method in ((_INFER, HTTP_INFER), (_PREDICTIONS, HTTP_PREDICTIONS)):
        if match := pattern.fullmatch(path):
            return Target(path, query, "inference", method, match[1], match[2] or "")
    if _HEALTH.fullmatch(path):
        return Target(path, query, "health")
    if _PAGE.fullmatch(path):
        return Target(path, query, "page")
    if _MANAGEMENT.fullmatch(path):
        return Target(path, query, "management")
    return Target(path, query, "metrics" if path == "/metrics" else "other")
