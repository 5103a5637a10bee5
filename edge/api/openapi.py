"""Writes the route table as an OpenAPI document. msgspec decodes the bodies, so it also gives their schemas."""

import inspect
import re
from collections.abc import Sequence
from typing import Any, get_args, get_origin, get_type_hints

from litestar import Response
from msgspec import Struct, json

from edge import __version__
from edge.core.call import Endpoint
from edge.front.routing import Doc, Route
from edge.wire import predictions
from edge.wire.schemas import ErrorResponse

Node = dict[str, Any]

_DESCRIPTION = "An inference server for ONNX models: the Open Inference Protocol, and TorchServe's APIs."
_BEARER = {
    "type": "http",
    "scheme": "bearer",
    "description": "Needed when the server has `--api-key`. Changes need the `--admin-key`, if it has one.",
}


class TorchServeError(Struct, frozen=True):
    code: int
    type: str
    message: str


def write_document(routes: Sequence[Route]) -> bytes:
    paths: dict[str, Node] = {}
    schemas: Node = {}
    for route in routes:
        for path in route.paths if route.doc else ():
            for method in route.methods:
                name = method.decode().lower()
                paths.setdefault(path, {})[name] = _operation(route, path, name, schemas)
    return json.encode(
        {
            "openapi": "3.1.0",
            "info": {"title": "Edge", "version": __version__, "description": _DESCRIPTION},
            "servers": [{"url": "/"}],
            "paths": paths,
            "components": {"schemas": schemas, "securitySchemes": {"bearer": _BEARER}},
        }
    )


def _operation(route: Route, path: str, method: str, schemas: Node) -> Node:
    doc = route.doc
    assert doc is not None
    places = (("path", dict.fromkeys(re.findall(r"{(\w+)}", path), str)), ("query", doc.query), ("header", doc.headers))
    operation: Node = {
        "tags": [doc.tag],
        "summary": doc.summary,
        "description": doc.description if isinstance(route.action, Endpoint) else inspect.getdoc(route.action) or "",
        "operationId": "_".join([method, *re.findall(r"\w+", path)]),
        "parameters": [
            {"name": name, "in": place, "required": place == "path", "schema": _schema(kind, schemas)}
            for place, kinds in places
            for name, kind in kinds.items()
        ],
        "responses": _responses(route, doc, method != "head", schemas),
        # The empty requirement is a server that has no key.
        "security": [] if route.key == "none" else [{"bearer": []}, {}],
    }
    if route.key == "change":
        operation["x-changes-models"] = True
    if doc.body and method != "get":
        operation["requestBody"] = {"required": not doc.is_body_optional, **_content(doc.body, schemas)}
    return operation


def _responses(route: Route, doc: Doc, have_bodies: bool, schemas: Node) -> Node:
    reply = doc.reply
    if reply is None:
        returned = get_type_hints(route.action)["return"]
        reply = {"application/json": get_args(returned)[0] if get_origin(returned) is Response else returned}
    usual_error = TorchServeError if route.encode_error is predictions.encode_error else ErrorResponse
    error = {"application/json": doc.error or usual_error}
    errors: dict[Any, str] = {"default": "Any other error.", **doc.errors}
    if route.key != "none":
        errors[401] = "The key is missing or wrong."
    responses = {
        str(status): {"description": text, **_content(body if have_bodies else {}, schemas)}
        for body, texts in ((reply, {200: "Success.", **doc.statuses}), (error, errors))
        for status, text in texts.items()
    }
    responses["200"]["headers"] = {name: {"schema": _schema(kind, schemas)} for name, kind in doc.headers.items()}
    return dict(sorted(responses.items()))


def _content(kinds: dict[str, Any], schemas: Node) -> Node:
    return {"content": {media: {"schema": _schema(kind, schemas)} for media, kind in kinds.items()}} if kinds else {}


def _schema(kind: Any, schemas: Node) -> Node:
    if kind is bytes:
        return {"type": "string", "contentMediaType": "application/octet-stream"}
    if isinstance(kind, dict):
        return {"type": "object", "properties": {name: _schema(each, schemas) for name, each in kind.items()}}
    (schema,), components = json.schema_components([kind], ref_template="#/components/schemas/{name}")
    for component in components.values():
        for field in component.get("properties", {}).values():
            # Generators of clients need the type of an enumeration, which msgspec leaves out.
            if all(isinstance(value, str) for value in field.get("enum", [None])):
                field["type"] = "string"
    schemas.update(components)
    return schema
