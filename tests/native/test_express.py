"""A stencil gives just what the general code would, or nothing."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs

from edge._native.batcher import Job
from edge._native.http_text import reply_head, server_timing
from edge.api.http.reader import Reader
from edge.api.http.stencils import cut_reply, cut_request
from edge.api.oip.exchange import HEADER_LENGTH, content_lines
from edge.core.inference import Batching, InferRequest, ModelFacts, RequestedOutput
from edge.core.tensors import Signature, TensorSpec, from_array
from edge.wire.oip import decode_request, encode_response
from tests.support import raw_http

LIMIT_BYTES = 400
A = {"name": "a", "datatype": "FP32", "shape": [2, 2], "data": [[1.5, -2], [3e-3, 4]]}
B = {"data": [7], "name": "b", "datatype": "UINT8", "shape": [1]}
BINARY = {"name": "c", "datatype": "INT16", "shape": [2], "parameters": {"binary_data_size": 4}}


def message(*inputs, binary=b"", headers=None, **envelope):
    text = json.dumps({"inputs": inputs, **envelope}).encode()
    lengths = {"inference_header_content_length": len(text)} if binary else {}
    return raw_http.request("/v2/models/m/versions/3/infer", text + binary, **(headers or {}) | lengths)


FORMS = {
    "json": message(A, B, parameters={"timeout": 5}),
    "ids": message(A, id="first-1", outputs=[{"name": "y"}], headers={"X-Request-ID": "abc", "authorization": "key"}),
    "binary": message(BINARY, binary=b"\1\2\3\4", parameters={"binary_data_output": True}),
    "mixed": message(BINARY, A, binary=b"\1\2\3\4", id="x-9"),
}


def read_call(data):
    """The one call that the real reader finds in these bytes."""
    calls = []
    server = SimpleNamespace(
        now=1.0, next_request_id=lambda: b"new", harmless_length_digits=2, max_input_bytes=LIMIT_BYTES, release=id
    )
    reader = Reader(server, SimpleNamespace(objection=lambda _: None, accept=calls.append, invite_body=lambda: None))
    reader.feed(data)
    (call,) = calls
    assert call.error is None and reader.is_between_calls
    return call


def decode(data):
    call = read_call(data)
    request = decode_request(call.take_body(), call.headers.get(HEADER_LENGTH), call.target.model, call.target.version)
    return structs.replace(request, headers=call.headers)


def stencil_of(data):
    return cut_request(data, read_call(data), LIMIT_BYTES)


def with_true_length(data):
    head, gap, body = data.partition(b"\r\n\r\n")
    before, name, after = head.partition(b"content-length: ")
    return before + name + b"%d" % len(body) + after.lstrip(b"0123456789") + gap + body


@pytest.mark.parametrize("form", FORMS)
def test_whatever_a_request_stencil_accepts_the_general_code_decodes_alike(form):
    original, generator, accepted = FORMS[form], random.Random(0), 0
    stencil = stencil_of(original)
    assert stencil.read(original, lambda: b"new") == decode(original)
    pieces = [b"", b"0", b"9", b"-", b".", b"e", b",", b"[", b"]", b"}", b'"', b"\\", b" ", b"\r\n", b"\xff", b"NaN"]
    for _ in range(20_000):
        data = bytearray(original)
        for _ in range(generator.randint(1, 2)):
            at = generator.randrange(len(data) + 1)
            data[at : at + generator.randint(0, 2)] = generator.choice([*pieces, b"1" * 300, data[at : at + 9]])
        data = with_true_length(bytes(data)) if generator.random() < 0.8 else bytes(data)
        if (request := stencil.read(data, lambda: b"new")) is not None:
            assert request == decode(data), data
            accepted += data != original
    assert accepted > 20


def test_a_length_padded_past_the_limit_on_headers_does_not_fit():
    padded = FORMS["json"].replace(b"content-length: ", b"content-length: " + b"0" * 70_000)
    assert stencil_of(FORMS["json"]).read(padded, bytes) is None


@pytest.mark.parametrize(
    "data",
    [
        message(B | {"datatype": "BYTES", "data": ["a"]}),
        message(BINARY | {"datatype": "BOOL", "shape": [4]}, binary=bytes(4)),
        message(A, id="a"),
        message(A, A),
        message(A | {"shape": [3]}),
        message(A, headers={"expect": "100-continue"}),
        message(A, headers={"content_encoding": "identity"}),
        message(A, headers={"x_request_id": "one", "X-Request-Id": "two"}),
        b"\r\n\r\n" + message(A),
    ],
)
def test_no_stencil_is_cut_where_there_is_doubt(data):
    assert stencil_of(data) is None


SIGNATURE = Signature((), (TensorSpec("y", "FP32", (-1,)), TensorSpec("z", "INT64", (-1,))))
FACTS = ModelFacts(SIGNATURE, "hash", Batching(0, ""))


def answered(values, headers=None, **fields):
    job = Job(InferRequest("m", "", [], headers={b"x-request-id": b"r-1"} | (headers or {}), **fields), None, 0.0)
    job.outputs = [from_array("y", "FP32", np.float32(values)), from_array("z", "INT64", np.int64([len(str(values))]))]
    job.facts, job.version, job.queue_s, job.run_s = FACTS, "3", 0.0012345, 12.5
    return job


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"id": "id-1"},
        {"binary_outputs": True, "id": "id-1"},
        {"outputs": [RequestedOutput("z"), RequestedOutput("y")]},
        {"outputs": [RequestedOutput("z", binary=True)]},
    ],
)
def test_a_reply_stencil_writes_what_the_general_code_would(fields):
    stencil = cut_reply(answered([1, 2], **fields), b"STATUS\r\n")
    job = answered([float("nan"), -1e-7], **fields | ({"id": "id-2"} if "id" in fields else {}))
    chunks, json_bytes = encode_response(job.request, job.version, job.outputs, SIGNATURE)
    lines, body = b"date\r\n" + server_timing(job.queue_s, job.run_s), b"".join(chunks)
    assert b"queue;dur=1.235, run;dur=12500.000\r\n" in lines
    expected = reply_head(b"STATUS\r\n", content_lines(json_bytes), lines, b"r-1", len(body)) + body
    assert stencil.write(job, b"date\r\n") == expected


def test_a_reply_stencil_declines_what_it_was_not_cut_for():
    stencil = cut_reply(answered([1, 2], binary_outputs=True, id="ab"), b"")
    other_shape, other_id = answered([1], binary_outputs=True, id="ab"), answered([1, 2], binary_outputs=True, id="abc")
    reloaded, other_version = (answered([1, 2], binary_outputs=True, id="ab") for _ in range(2))
    reloaded.facts, other_version.version = structs.replace(FACTS), "4"
    assert [stencil.write(job, b"") for job in (other_shape, other_id, reloaded, other_version)] == [None] * 4


@pytest.mark.parametrize(
    "job",
    [
        answered([1], outputs=[RequestedOutput("y", classification=1)]),
        answered([1], outputs=[RequestedOutput("y"), RequestedOutput("z", binary=True)]),
        answered([1] * 50, headers={b"accept-encoding": b"gzip"}),
    ],
)
def test_no_reply_stencil_is_cut_where_values_could_change_the_rest(job):
    assert cut_reply(job, b"") is None
