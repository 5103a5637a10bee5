"""What callers really send, right and wrong, to a real server in both lanes."""

import gzip
import json
import math
import re
import struct
import zlib

import httpx
import numpy as np
import pytest

from tests.support import graphs, raw_http
from tests.support.server import Server, outputs_of

LIMIT_BYTES = 1_000_000
DATATYPES = ("UINT8", "INT64", "FP16", "FP32", "BYTES")
CLEAN = {"name": "x", "shape": [2, 2], "datatype": "FP32", "data": [1, 2, 3, 4]}
CLEAN_BODY = json.dumps({"inputs": [CLEAN]}).encode()
INFER = "/v2/models/FP32/infer"


@pytest.fixture(scope="module", params=["--express", "--no-express"])
def server(request, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for datatype in DATATYPES:
        graphs.save(graphs.identity(datatype), models / f"{datatype}.onnx")
    graphs.save(graphs.identity(shape=()), models / "scalar.onnx")
    graphs.save(graphs.sum_and_difference(), models / "pair.onnx")
    with Server(models, request.param, "--http-max-input-size", LIMIT_BYTES) as server:
        yield server


def post(server, body, model="FP32", **headers):
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return server.client.post(f"/v2/models/{model}/infer", content=body, headers=headers)


def post_values(server, datatype, *values):
    entry = f'{{"name":"x","datatype":"{datatype}","shape":[1,{len(values)}],"data":[{",".join(values)}]}}'
    return post(server, f'{{"inputs":[{entry}]}}'.encode(), datatype)


def post_binary(server, datatype, shape, data, extra=b"", header_length=None):
    entry = {"name": "x", "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": len(data)}}
    head = json.dumps({"inputs": [entry]}).encode()
    return post(server, head + data + extra, datatype, inference_header_content_length=header_length or len(head))


def runs(server):
    return sum(model["execution_count"] for model in server.client.get("/v2/models/stats").json()["model_stats"])


@pytest.fixture
def refusal(server):
    """Gives a refusal's message, and holds that no worker ran or died during the test."""
    before = runs(server)

    def message(response, status=400):
        assert response.status_code == status, response.text
        assert list(response.json()) == ["error"]
        return response.json()["error"]

    yield message
    assert runs(server) == before
    assert "ERROR" not in server.log and "the model rejected" not in server.log


def assert_clean_answer(response):
    assert outputs_of(response)["y"].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    "body",
    [b'{"inputs":[{"name":"x', b'{"id":"a\nb","inputs":[]}', b"", b'{"id":"\xff\xfe","inputs":[]}', b"[" * 100_000],
    ids=["unterminated", "raw newline", "empty", "not UTF-8", "deep"],
)
def test_broken_json_is_refused_with_its_position_and_logged(server, refusal, body, request):
    request_id = re.sub(r"\W", "-", request.node.callspec.id)
    assert re.search(r"byte \d+", refusal(post(server, body, x_request_id=request_id)))
    line = server.wait_for_log(f"(?m)^.* request_id={request_id}$")[0]
    assert re.match(r"\S+ WARNING 400 ", line) and len(line) < 700


@pytest.mark.parametrize(
    "body",
    [
        b"\xef\xbb\xbf" + CLEAN_BODY,
        json.dumps({"inputs": [CLEAN]}, indent="\t").replace("\n", "\r\n").encode(),
        {"inputs": [dict(reversed(CLEAN.items()))]},
        {"inputs": [CLEAN | {"data": [[1, 2], [3, 4]]}]},
        {"inputs": [CLEAN | {"parameters": None}], "id": None, "outputs": None, "parameters": None},
        {"inputs": [CLEAN], "model_name": "FP32"},
        {"inputs": [CLEAN], "outputs": [{"name": "y", "shape": [2, 2], "datatype": "FP32"}]},
        {"inputs": [CLEAN | {"parameters": {"content_type": "np"}}], "parameters": {"trace": {"deep": [1]}}},
        {"inputs": [CLEAN], "name": "FP32", "model_version": "1"},
        {"inputs": [CLEAN | {"data": [[[[1], [2]], [[3], [4]]]]}]},
        {"inputs": [CLEAN | {"shape": [2.0, 2.0]}], "parameters": {"timeout": 6e7}},
        b"\r\n\n" + CLEAN_BODY + b"\r\n\n",
    ],
    ids=[
        *("BOM", "CRLF", "data first", "nested", "nulls", "model_name", "described output", "parameters"),
        *("name and version", "axes of size 1", "sizes as floats", "blank lines"),
    ],
)
def test_other_spellings_of_a_request_get_the_same_answer(server, body):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
        for _ in range(5):
            assert_clean_answer(client.post(INFER, content=json.dumps(body) if isinstance(body, dict) else body))


def test_a_size_that_is_not_whole_is_refused(server, refusal):
    assert "`$.inputs[0].shape[1]`" in refusal(post(server, {"inputs": [CLEAN | {"shape": [2, 2.5]}]}))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_utf16_body_is_refused_by_name(server, encoding):
    for path, text in ((INFER, CLEAN_BODY.decode()), ("/predictions/FP32", "[[1]]"), ("/v2/repository/index", "{}")):
        reply = server.client.post(path, content=text.encode(encoding))
        assert reply.status_code == 400 and "expected UTF-8 text, found UTF-16" in reply.text


def test_a_repository_call_may_have_a_byte_order_mark(server):
    reply = server.client.post("/v2/repository/index", content='{"ready": true}\r\n'.encode("utf-8-sig"))
    assert "FP32" in [entry["name"] for entry in reply.json()]


def test_the_content_type_and_framing_do_not_matter(server):
    assert_clean_answer(post(server, CLEAN_BODY))
    assert_clean_answer(post(server, CLEAN_BODY, content_type="application/x-www-form-urlencoded"))
    assert_clean_answer(post(server, iter([CLEAN_BODY[:9], CLEAN_BODY[9:]])))


def test_a_caller_that_expects_100_continue_is_invited(server):
    with server.connect() as connection, connection.makefile("rb") as replies:
        connection.sendall(raw_http.request(INFER, content_length=len(CLEAN_BODY), expect="100-continue"))
        assert raw_http.read_reply(replies)[0] == 100
        connection.sendall(CLEAN_BODY)
        assert raw_http.read_reply(replies)[2]["outputs"][0]["data"] == [1, 2, 3, 4]


PAIR = [CLEAN | {"name": name, "shape": [1, 4]} for name in "ab"]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"inputs": PAIR, "output": []}, ["output", "outputs", "parameters"]),
        ({"inputs": [PAIR[0] | {"dtype": "FP32"}, PAIR[1]]}, ["dtype", "datatype"]),
        ({"inputs": [PAIR[0] | {"datatype": "fp32"}, PAIR[1]]}, ["fp32", "FP32", "INT64"]),
        ({"inputs": [PAIR[0], PAIR[1] | {"name": "c"}]}, ["'c'", "'a', 'b'"]),
        ({"inputs": [PAIR[0], PAIR[0]]}, ["already", "'a', 'b'"]),
        ({"inputs": PAIR[:1]}, ["missing 'b'", "'a', 'b'"]),
        ({"inputs": PAIR, "outputs": [{"name": "product"}]}, ["'product'", "'sum', 'difference'"]),
        ({"inputs": [PAIR[0] | {"datatype": "FP64"}, PAIR[1]]}, ["FP64", "FP32"]),
        ({"inputs": [PAIR[0] | {"shape": [2, 2]}, PAIR[1]]}, ["[-1,4]", "[2,2]"]),
        ({"inputs": [PAIR[0] | {"shape": [2, 4], "data": [0] * 8}, PAIR[1]]}, ["batch size does not match"]),
    ],
)
def test_a_wrong_name_is_refused_with_the_right_ones(server, refusal, body, named):
    message = refusal(post(server, body, "pair"))
    assert all(name in message for name in named), message


@pytest.mark.parametrize(
    "change", [{"shape": [-1, 4]}, {"shape": [2**32, 2**32]}, {"data": [1, 2, 3]}, {"data": [[1, 2], [3]]}]
)
def test_a_shape_that_the_data_does_not_fill_is_refused(server, refusal, change):
    assert "'x'" in refusal(post(server, {"inputs": [CLEAN | change]}))


@pytest.mark.parametrize(
    ("datatype", "value"),
    [("UINT8", "256"), ("INT64", str(2**63)), ("INT64", "1.5"), ("FP32", '"1"'), ("FP32", "null"), ("FP16", "70000")],
)
def test_a_value_that_does_not_fit_is_never_wrapped_rounded_or_retyped(server, refusal, datatype, value):
    assert datatype in refusal(post_values(server, datatype, "0", value))


@pytest.mark.parametrize(
    ("datatype", "value", "expected"),
    [("INT64", "9007199254740993", 9007199254740993), ("INT64", "3.0", 3), ("FP32", "3", 3), ("FP16", "0.5", 0.5)],
)
def test_a_value_that_fits_is_exact(server, datatype, value, expected):
    assert post_values(server, datatype, value).json()["outputs"][0]["data"] == [expected]


def test_nan_and_infinity_are_read_and_written_as_bare_words(server):
    assert b"[NaN,Infinity,-Infinity]" in post_values(server, "FP32", "NaN", "Infinity", "-Infinity").content


@pytest.mark.parametrize(("model", "shape"), [("FP32", (0, 3)), ("FP32", (2, 0)), ("scalar", ())])
def test_empty_tensors_and_scalars_keep_their_shape(server, model, shape):
    sent = np.full(shape, 7, np.float32)
    answer = outputs_of(server.infer(model, x=sent))["y"]
    assert answer.shape == shape and answer.tolist() == sent.tolist()


def test_strings_are_exact(server):
    texts = ["", "é", "a\0b"]
    assert post_values(server, "BYTES", *map(json.dumps, texts)).json()["outputs"][0]["data"] == texts


def test_binary_strings_must_be_whole_and_utf8(server, refusal):
    assert "'x'" in refusal(post_binary(server, "BYTES", [1, 1], struct.pack("<I", 9) + b"abc"))
    assert "UTF-8" in refusal(post_binary(server, "BYTES", [1, 1], struct.pack("<I", 2) + b"\xff\xfe"))


@pytest.mark.parametrize("header_length", ["-5", "99999", "9" * 30, "ten"])
def test_a_bad_header_length_is_refused(server, refusal, header_length):
    response = post_binary(server, "FP32", [1, 1], bytes(4), header_length=header_length)
    assert "Inference-Header-Content-Length" in refusal(response)


def test_bytes_left_over_are_refused(server, refusal):
    assert "3" in refusal(post_binary(server, "FP32", [1, 1], bytes(4), extra=b"abc"))


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compression_works_both_ways(server, coding, compress):
    values = np.arange(40_000).reshape(2, -1)
    body = json.dumps({"inputs": [CLEAN | {"shape": values.shape, "data": values.tolist()}]}).encode()
    response = post(server, compress(body), content_encoding=coding, accept_encoding=coding)
    assert response.headers["content-encoding"] == coding
    assert (outputs_of(response)["y"] == values).all()


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_cut_or_swelling_compressed_body_is_refused(server, refusal, coding, compress):
    assert coding in refusal(post(server, compress(CLEAN_BODY)[:-9], content_encoding=coding))
    swelling = post(server, compress(CLEAN_BODY + b" " * 20 * LIMIT_BYTES), content_encoding=coding)
    assert "--http-max-input-size" in refusal(swelling, 413)


def test_an_unknown_coding_is_refused(server, refusal):
    assert "gzip" in refusal(post(server, CLEAN_BODY, content_encoding="br"), 415)


def test_a_caller_that_sends_all_of_a_huge_body_first_can_still_read_its_413(server, refusal):
    piece = bytes(LIMIT_BYTES)
    assert "--http-max-input-size" in refusal(post(server, piece * 30), 413)
    assert "--http-max-input-size" in refusal(post(server, iter([piece] * 30)), 413)


def test_a_body_of_exactly_the_limit_is_served(server):
    assert_clean_answer(post(server, CLEAN_BODY.ljust(LIMIT_BYTES)))


def test_an_unknown_model_or_version_is_not_found(server, refusal):
    assert refusal(post(server, CLEAN_BODY, "nope"), 404) == "Request for unknown model: 'nope' is not found"
    assert "version 9 is not found" in refusal(post(server, CLEAN_BODY, "FP32/versions/9"), 404)


def test_a_reply_says_where_its_time_went(server):
    response = post(server, {"inputs": [CLEAN], "id": "mine"}, "FP32/versions/1")
    queue_ms, run_ms = map(
        float, re.fullmatch(r"queue;dur=(.+), run;dur=(.+)", response.headers["server-timing"]).groups()
    )
    assert run_ms > 0 and math.fsum([queue_ms, run_ms]) < response.elapsed.total_seconds() * 1000
    assert response.json() | {"outputs": 0} == {"id": "mine", "model_name": "FP32", "model_version": "1", "outputs": 0}
