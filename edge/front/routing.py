"""The form of the route table, and the lookup that tells a connection what a path is for before the body comes."""

import re
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote

import httptools
from msgspec import Struct

from edge.core.call import Endpoint, Reply
from edge.core.errors import EdgeError
from edge.wire.oip import encode_error

#: A port serves some areas, or all.
Area = Literal["health", "metrics", "page", "inference", "management", "other"]


class Doc(Struct, frozen=True):
    """A route's entry in the OpenAPI document. A handler's docstring and return type add to it."""

    tag: str
    summary: str
    description: str = ""
    #: By media type, the schema's Python type. `bytes` is raw content.
    body: dict[str, Any] = {}
    is_body_optional: bool = False
    #: Likewise, where the handler's return type does not say.
    reply: dict[str, Any] | None = None
    #: By name, the types of query parameters, and of headers that both a request and a reply may have.
    query: dict[str, Any] = {}
    headers: dict[str, Any] = {}
    #: Further statuses: those with the same body as a success, and those with an error's.
    statuses: dict[int, str] = {}
    errors: dict[int, str] = {}
    #: The type of an error's body, where it is neither the Open Inference Protocol's nor TorchServe's.
    error: Any = None


class Route(Struct, frozen=True):
    """One row of the table. A row with no methods serves nothing, and only says how unknown paths are treated."""

    methods: tuple[bytes, ...]
    #: `{name}` is one segment, and `*` is any text.
    paths: tuple[str, ...]
    #: An `Endpoint` for inference, and a Litestar handler for all else.
    action: Endpoint | Callable[..., Awaitable[Any]] | None
    doc: Doc | None = None
    area: Area = "other"
    #: As `Access` checks them. A connection judges a path by its first row, so all rows of an open path must be open.
    key: Literal["none", "use", "change"] = "use"
    encode_error: Callable[[EdgeError], Reply] = encode_error


class Target(Struct, frozen=True):
    """A URL and its row. The app is given `path`, so that it never routes a request otherwise than it was judged."""

    path: str
    query: bytes
    route: Route
    #: These three are of an inference route. One with no model in its path takes it from `?model=`.
    endpoint: Endpoint | None = None
    model: str = ""
    version: str = ""
    #: How many of them `path` has lost.
    trailing_slashes: int = 0


UNKNOWN = Route((), ("*",), None)
UNREADABLE = Target("", b"", UNKNOWN)


class RouteTable:
    """Finds a URL's first row."""

    def __init__(self, routes: Sequence[Route]) -> None:
        self._patterns = [(_pattern(path), route) for route in routes for path in route.paths]
        self.find = lru_cache(maxsize=256)(self._find)

    def _find(self, url: bytes) -> Target:
        try:
            parts = httptools.parse_url(url)
        except httptools.HttpParserInvalidURLError:
            return UNREADABLE
        segments = unquote((parts.path or b"").decode(errors="replace")).split("/")
        path, query = "/" + "/".join(filter(None, map(str.strip, segments))), parts.query or b""
        for pattern, route in self._patterns:
            if found := pattern.fullmatch(path):
                if not isinstance(route.action, Endpoint):
                    sent = parts.path or b""
                    return Target(path, query, route, trailing_slashes=len(sent) - len(sent.rstrip(b"/")))
                names = found.groupdict()
                model = names.get("model") or dict(parse_qsl(query.decode("latin-1"))).get("model", "")
                return Target(path, query, route, route.action, model, names.get("version", ""))
        return Target(path, query, UNKNOWN)


def _pattern(path: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\\{(\w+)\\}", r"(?P<\1>[^/]+)", re.escape(path)).replace(r"\*", ".*"), re.DOTALL)
