"""The OpenAPI document is valid, and true of what a real server takes and gives."""

import json
import re
from pathlib import Path

import pytest
from openapi_schema_validator import OAS31Validator
from openapi_spec_validator import OpenAPIV31SpecValidator

from edge.repository.sources.layout import examples_path
from tests.support.server import Server

IRIS = json.loads(Path(examples_path(), "iris", "request.json").read_text())
INFER = "/v2/models/{model}/infer"


@pytest.fixture(scope="module")
def server():
    flags = ("--api-key", "key", "--enable-model-api", "--load-model", "iris", "--no-allow-grpc")
    with Server(*flags, headers={"authorization": "Bearer key"}) as server:
        yield server


@pytest.fixture(scope="module")
def document(server):
    return server.client.get("/openapi.json").json()


def operations(document):
    return [(method, path, each) for path, methods in document["paths"].items() for method, each in methods.items()]


def problems(document, schema, value):
    return [
        error.message for error in OAS31Validator(schema | {"components": document["components"]}).iter_errors(value)
    ]


def call(server, document, method, path, model="iris", **options):
    """Makes a call, and holds its reply against the document."""
    response = server.client.request(
        method, path.format(model=model, version="1", region="absent", owner="absent"), **options
    )
    listed = document["paths"][path][method]["responses"]
    status = str(response.status_code)
    assert status in listed or response.is_error, (method, path, status)
    content = listed.get(status, listed["default"]).get("content", {})
    assert bool(content) == bool(response.content), (method, path, status)
    if content:
        media_type = response.headers["content-type"].partition(";")[0]
        value = response.json() if media_type == "application/json" else response.text
        assert problems(document, content[media_type]["schema"], value) == [], (method, path, status)
    return response.status_code


def test_it_is_valid_openapi(document):
    assert [error.message for error in OpenAPIV31SpecValidator(document).iter_errors()] == []


def test_every_operation_has_a_tag_and_the_parameters_of_its_own_path(document):
    for _, path, operation in operations(document):
        in_path = {each["name"] for each in operation["parameters"] if each["in"] == "path"}
        assert operation["tags"] and in_path == set(re.findall(r"{(\w+)}", path)), path


def test_it_asks_for_the_key_exactly_where_the_server_does(server, document):
    assert server.client.get("/openapi.json", headers={"authorization": ""}).status_code == 401
    assert document["components"]["securitySchemes"]["bearer"]["scheme"] == "bearer"
    for method, path, operation in operations(document):
        status = call(server, document, method, path, headers={"authorization": ""})
        assert (status == 401) == ({"bearer": []} in operation["security"]), (method, path)


def test_every_reading_route_answers_as_documented(server, document):
    assert call(server, document, "post", INFER, json=IRIS) == 200
    for method, path, _ in operations(document):
        if method == "get" and "{region}" in path:
            assert call(server, document, method, path) == 404
        elif path == "/info" or path.startswith("/v1/models/"):
            assert call(server, document, method, path, model="absent") == 404, "no text model is served"
        elif method in ("get", "head") and not path.startswith("/predictions"):
            assert call(server, document, method, path) == 200, path
            assert (call(server, document, method, path, model="absent") >= 400) == ("{model}" in path), path


def test_predictions_and_changes_answer_as_documented(server, document):
    def status(*arguments, **options):
        return call(server, document, *arguments, **options)

    assert status("post", "/predictions/{model}", json={"X": [[1, 2, 3, 4]]}) == 200
    assert status("post", "/predictions/{model}", content="{") == 400
    assert status("post", "/v2/repository/index") == 200
    assert status("put", "/models/{model}", params={"min_worker": 1}) == 202
    assert status("put", "/models/{model}", json={"min_worker": 1, "synchronous": True}) == 200
    assert status("put", "/models/{model}/{version}/set-default") == 200
    assert status("post", "/v2/repository/models/{model}/load") == 200
    assert status("post", "/v2/repository/models/{model}/unload", model="half_plus_two") == 200
    assert status("post", "/models", params={"url": "half_plus_two"}) == 200
    assert status("delete", "/models/{model}", model="half_plus_two") == 200
    assert "min_worker" in [each["name"] for each in document["paths"]["/models/{model}"]["put"]["parameters"]]


@pytest.mark.parametrize(
    ("body", "is_valid"),
    [
        (IRIS, True),
        ({**IRIS, "id": "a", "outputs": [{"name": "output_label"}], "parameters": {"timeout": 10**8, "own": 1}}, True),
        ({"inputs": [IRIS["inputs"][0] | {"data": [[1, 2, 3.5, 4]]}]}, True),
        ({}, False),
        ({**IRIS, "input": []}, False),
        ({"inputs": [IRIS["inputs"][0] | {"datatype": "FLOAT"}]}, False),
        ({"inputs": [IRIS["inputs"][0] | {"shape": "1x4"}]}, False),
    ],
)
def test_the_infer_body_schema_agrees_with_the_server(server, document, body, is_valid):
    for path in (INFER, "/v2/models/{model}/versions/{version}/infer"):
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert (not problems(document, schema, body)) == is_valid
        assert call(server, document, "post", path, json=body) == (200 if is_valid else 400)
