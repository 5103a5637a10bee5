"""Completes Litestar's OpenAPI document with what happens outside Litestar: bodies, keys and the shape of errors."""

import re
from collections.abc import Iterator
from typing import Any

from litestar import Litestar, MediaType
from litestar.openapi.plugins import OpenAPIRenderPlugin
from litestar.routes import HTTPRoute
from msgspec import Struct, json

from edge.api.paths import Target, is_torchserve, read_target
from edge.api.responses import HttpRequest
from edge.core.inference import HTTP_INFER, HTTP_PREDICTIONS
from edge.wire.schemas import ErrorResponse

Node = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_BEARER = {
    "type": "http",
    "scheme": "bearer",
    "description": "Needed when the server has `--api-key`. Changes need the `--admin-key`, if it has one.",
}
_BYTES = {"type": "string", "contentMediaType": "application/octet-stream"}
_HEADER_LENGTH = "Inference-Header-Content-Length"
_HEADER_LENGTH_FIELD = {
    "description": "The size of the JSON at the start of a body that goes on with binary tensors.",
    "schema": {"type": "integer", "minimum": 0},
}
_METRIC_NAMES = {"name": "name[]", "in": "query", "schema": {"type": "array", "items": {"type": "string"}}}
_PREDICTION_BODY = {
    "application/json": {"schema": {}},
    "application/octet-stream": {"schema": _BYTES},
    "multipart/form-data": {"schema": {"type": "object", "properties": {"data": _BYTES}}},
}


class TorchServeError(Struct, frozen=True):
    code: int
    type: str
    message: str


class Document(OpenAPIRenderPlugin):
    """Mounted at `/openapi.json`. It claims that name beneath too, or Litestar would serve its own draft there."""

    def __init__(self) -> None:
        super().__init__(path=("/", "/openapi.json"), media_type=MediaType.JSON)
        self._rendered = b""

    def render(self, request: HttpRequest, openapi_schema: Node) -> bytes:
        self._rendered = self._rendered or json.encode(_complete(_loosened(openapi_schema), request.app))
        return self._rendered


def _loosened(node: Any) -> Any:
    """A copy with `anyOf` for unions. Litestar writes `oneOf`, under which a whole number is no `int | float`."""
    if isinstance(node, dict):
        return {"anyOf" if key == "oneOf" else key: _loosened(value) for key, value in node.items()}
    return [_loosened(each) for each in node] if isinstance(node, list) else node


def _complete(document: Node, app: Litestar) -> Node:
    schemas = document["components"]["schemas"]
    document["components"]["securitySchemes"] = {"bearer": _BEARER}
    for path, method, options in _routes(app):
        if (operation := document["paths"].get(path, {}).get(method)) is None:
            continue
        target = read_target(re.sub("[{}]", "", path).encode())
        operation["operationId"] = "_".join([method, *re.findall(r"\w+", path)])
        _prune_parameters(operation, path)
        _describe_bodies(operation, target, options, schemas)
        _describe_errors(operation, target, schemas)
        # The empty requirement is a server that has no key.
        operation["security"] = [] if target.is_open else [{"bearer": []}, {}]
        if method == "head":
            for response in operation["responses"].values():
                response.pop("content", None)
    return document


def _routes(app: Litestar) -> Iterator[tuple[str, str, Node]]:
    for route in app.routes:
        if isinstance(route, HTTPRoute):
            for handler in route.route_handlers:
                for method in handler.http_methods:
                    yield route.path_format, method.lower(), handler.opt


def _schema(kind: Any, schemas: Node) -> Node:
    """msgspec decodes these types, so its account of them replaces Litestar's."""
    (schema,), components = json.schema_components([kind], ref_template=_REFERENCE)
    schemas.update(components)
    return schema


def _json(schema: Node) -> Node:
    return {"application/json": {"schema": schema}}


def _prune_parameters(operation: Node, path: str) -> None:
    """A handler with several paths is given the parameters of all of them."""
    operation["parameters"] = [
        each | {"required": True, "schema": {"type": "string"}} if each["in"] == "path" else each
        for each in operation.get("parameters", ())
        if each["in"] != "path" or f"{{{each['name']}}}" in path
    ]


def _describe_bodies(operation: Node, target: Target, options: Node, schemas: Node) -> None:
    if kind := options.get("body_schema"):
        content = _json(_schema(kind, schemas))
        operation["requestBody"] = {"required": not options.get("body_optional"), "content": content}
        if is_torchserve(target.path):
            _describe_torchserve_change(operation, schemas[kind.__name__]["properties"])
    if target.method == HTTP_INFER:
        reply = operation["responses"]["200"]
        for message in (operation["requestBody"], reply):
            message["content"]["application/octet-stream"] = {"schema": _BYTES}
        operation["parameters"].append({"name": _HEADER_LENGTH, "in": "header", **_HEADER_LENGTH_FIELD})
        reply["headers"] = {_HEADER_LENGTH: _HEADER_LENGTH_FIELD}
    elif target.method == HTTP_PREDICTIONS:
        operation["requestBody"] = {"required": True, "content": _PREDICTION_BODY}
        operation["responses"]["200"]["content"] = _json({}) | {"*/*": {"schema": _BYTES}}
    elif target.area == "metrics":
        operation["parameters"].append(_METRIC_NAMES)
    elif target.path.endswith(("/load", "/unload")):
        del operation["responses"]["200"]["content"]


def _describe_torchserve_change(operation: Node, fields: Node) -> None:
    """Each field of its body may be in the query instead, and one of them chooses between two statuses."""
    operation["parameters"] += [{"name": name, "in": "query", "schema": field} for name, field in fields.items()]
    if "synchronous" in fields:
        responses = operation["responses"]
        success = responses.get("200") or responses["202"]
        responses["200"] = success | {"description": "Done."}
        responses["202"] = success | {"description": "Accepted. Without `synchronous`, workers start afterwards."}


def _describe_errors(operation: Node, target: Target, schemas: Node) -> None:
    responses = operation["responses"]
    # Litestar adds its own shape of a 400 to every route with a parameter, and no caller ever gets that shape.
    if "status_code" in str(responses.get("400")):
        del responses["400"]
    error = _json(_schema(TorchServeError if is_torchserve(target.path) else ErrorResponse, schemas))
    if not target.is_open:
        responses.setdefault("401", {"description": "The key is missing or wrong.", "content": error})
    if target.area == "health" and not target.path.endswith("/live"):
        status = "500" if is_torchserve(target.path) else "503"
        responses.setdefault(status, {"description": "No, with the reason.", "content": responses["200"]["content"]})
    responses.setdefault("default", {"description": "Any other error.", "content": error})
    for status, response in responses.items():
        if status.startswith("2") and response["description"].startswith("Request fulfilled"):
            response["description"] = "Success."
    operation["responses"] = dict(sorted(responses.items()))
