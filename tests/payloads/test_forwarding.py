"""The `http(s)://` processor against a real receiver."""

import base64
import json
import re
import shutil
import signal
import ssl
import threading

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient

from edge.payloads.uri import read_uris
from tests.payloads.receiver import Receiver, message_of
from tests.payloads.watching import FIXTURES, metric, wait_for_metric
from tests.support import graphs
from tests.support.certificates import make_certificate
from tests.support.server import Server, outputs_of, tensor


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    graphs.save(graphs.sum_and_difference(), folder / "pair" / "model.onnx")
    return folder


def post(server, caller_id, a=((1, 2, 3, 4),), **more):
    a = np.array(a, np.float32)
    body = {"id": caller_id, "inputs": [tensor("a", a), tensor("b", a * 3)], **more}
    return server.client.post("/v2/models/pair/infer", json=body)


def label_of(receiver):
    return receiver.url.removesuffix("/consumer/kserve/v2")


def arrays_of(entries, raw_contents):
    assert all(entry.datatype == "FP32" for entry in entries) and not raw_contents
    return {entry.name: np.float32(entry.contents.fp32_contents).reshape(entry.shape) for entry in entries}


def send_mixed(server, numbers, calls):
    """By JSON, binary HTTP and gRPC in turn; every fourth call asks for one output."""
    with (
        httpclient.InferenceServerClient(server.address) as http,
        grpcclient.InferenceServerClient(server.grpc_address) as grpc,
    ):
        for number in numbers:
            a = np.random.default_rng(number).standard_normal((1 + number % 5, 4)).astype(np.float32)
            sent, names = {"a": a, "b": a * 3}, ["sum", "difference"][number % 4 == 0 :]
            if number % 3 == 0:
                got = outputs_of(post(server, str(number), a, outputs=[{"name": name} for name in names]))
            else:
                module, client = (httpclient, http) if number % 3 == 1 else (grpcclient, grpc)
                inputs = [module.InferInput(name, x.shape, "FP32").set_data_from_numpy(x) for name, x in sent.items()]
                wanted = [module.InferRequestedOutput(name) for name in names] if len(names) == 1 else None
                result = client.infer("pair", inputs, outputs=wanted, request_id=str(number))
                got = {name: result.as_numpy(name) for name in names}
            calls[str(number)] = sent, got


def test_calls_arrive_as_pairs_across_an_outage_and_a_restart(models, tmp_path):
    """Sixty calls in a row have every mix of protocol, rows and outputs."""
    calls = {}
    with Receiver() as receiver:
        flags, label = (models, "--state-dir", tmp_path, "--payload-processor", receiver.url), label_of(receiver)
        with Server(*flags) as server:
            send_mixed(server, range(60), calls)
            wait_for_metric(server, "delivered_calls_total", label, 60)
            receiver.down()
            send_mixed(server, range(60, 120), calls)
            server.wait_for_log("cannot be reached .*calls wait in the spool")
            assert metric(server, "spooled_bytes", label) > 0
            assert server.stop() == 0
        assert len(receiver.accepted) == 120
        with Server(*flags) as server:
            send_mixed(server, range(120, 180), calls)
            server.wait_for_log("calls wait in the spool")
            receiver.up()
            send_mixed(server, range(180, 240), calls)
            wait_for_metric(server, "delivered_calls_total", label, 180)
            assert server.stop() == 0
    assert len(receiver.accepted) == 480
    assert len({payload["id"] for payload in receiver.accepted}) == 240
    for request, response in zip(receiver.accepted[::2], receiver.accepted[1::2], strict=True):
        about = {"id": request["id"], "modelid": "pair", "vModelId": None, "metadata": {}, "data": ""}
        assert request | {"data": ""} == about | {"kind": "request", "status": ""}
        assert response | {"data": ""} == about | {"kind": "response", "status": "OK"}
        asked, answered = message_of(request), message_of(response)
        assert (asked.model_name, answered.model_name, answered.model_version) == ("pair", "pair", "1")
        assert asked.id == answered.id
        sent, got = calls.pop(asked.id)
        np.testing.assert_equal(arrays_of(asked.inputs, asked.raw_input_contents), sent)
        np.testing.assert_equal(arrays_of(answered.outputs, answered.raw_output_contents), got)
    assert not calls
    assert not list(tmp_path.glob("spool/*/*.jsonl"))


@pytest.fixture(scope="module")
def over_tls(models, tmp_path_factory):
    certificate, key = make_certificate(tmp_path_factory.mktemp("tls"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with Receiver(context) as receiver:
        uri = receiver.url.replace("//", "//edge:p%40ssword@") + "?pair&tenant=a&timeout_secs=1"
        flags = ("--payload-processor", uri, "--payload-header", "X-Site")
        with Server(models, *flags, env={"SSL_CERT_FILE": str(certificate)}, headers={"x-site": "dock"}) as server:
            yield server, receiver


@pytest.fixture
def posting(over_tls):
    server, receiver = over_tls
    receiver.accepted.clear()
    receiver.answer = lambda payload: 200
    return server, receiver


def test_credentials_go_to_the_receiver_and_nowhere_else(posting):
    server, receiver = posting
    post(server, "one")
    server.wait_until(receiver.caller_ids)
    path, headers = receiver.posts[-1]
    assert path == "/consumer/kserve/v2?pair&tenant=a"
    assert base64.b64decode(headers["Authorization"].removeprefix("Basic ")) == b"edge:p@ssword"
    assert headers["Content-Type"] == "application/json"
    assert receiver.accepted[0]["metadata"] == {"x-site": "dock"}
    assert "ssword" not in server.log + server.client.get("/metrics").text


def test_a_malformed_call_has_a_status_and_no_response_data(posting):
    server, receiver = posting
    server.client.post("/v2/models/pair/infer", content=b"{")
    server.wait_until(receiver.caller_ids)
    request, response = receiver.accepted[0], receiver.accepted[-1]
    assert message_of(request).model_name == "pair"
    assert (response["status"], response["data"]) == ("INVALID_ARGUMENT", "")


def test_a_classification_arrives_as_it_was_returned(posting):
    server, receiver = posting
    reply = post(server, "top", outputs=[{"name": "sum", "parameters": {"classification": 1}}])
    server.wait_until(receiver.caller_ids)
    assert message_of(receiver.accepted[0]).outputs[0].parameters["classification"].int64_param == 1
    (returned,) = reply.json()["outputs"][0]["data"]
    assert message_of(receiver.accepted[-1]).outputs[0].contents.bytes_contents == [returned.encode()]


@pytest.mark.parametrize("status", [400, 500])
def test_a_call_that_the_receiver_never_takes_does_not_block_the_rest(posting, status):
    server, receiver = posting
    failed = metric(server, "failed_calls_total", label_of(receiver))
    receiver.answer = lambda payload: status if message_of(payload).id == "poison" else 200
    for name in ("poison", *"abcde"):
        post(server, name)
    server.wait_until(lambda: "e" in receiver.caller_ids())
    assert set(receiver.caller_ids()) == set("abcde")
    wait_for_metric(server, "failed_calls_total", label_of(receiver), failed + 1)


@pytest.mark.parametrize("status", [401, 500])
def test_nothing_is_lost_while_the_receiver_refuses_every_response(posting, status):
    server, receiver = posting
    refusals = []
    receiver.answer = lambda payload: 200 if payload["kind"] == "request" else refusals.append(payload) or status
    for name in "abcdef":
        post(server, name)
    server.wait_until(lambda: len(refusals) >= (9 if status == 500 else 3))
    receiver.answer = lambda payload: 200
    server.wait_until(lambda: set(receiver.caller_ids()) == set("abcdef"))


def test_a_silent_receiver_is_tried_again(posting):
    server, receiver = posting
    release = threading.Event()
    receiver.answer = lambda payload: release.wait(60) and 503
    post(server, "late")
    server.wait_for_log("timed out")
    receiver.answer = lambda payload: 200
    server.wait_until(lambda: "late" in receiver.caller_ids())
    release.set()


def test_a_full_spool_drops_new_calls_and_what_it_holds_survives_a_kill(models, tmp_path):
    with Receiver() as receiver:
        receiver.down()
        flags = (models, "--state-dir", tmp_path, "--payload-processor", f"{receiver.url}?max_bytes=8000")
        with Server(*flags) as server:
            for number in range(50):
                post(server, str(number))

            def kept():
                return sum(path.read_bytes().count(b"\n") for path in tmp_path.glob("spool/*/*.jsonl"))

            server.wait_until(lambda: kept() + metric(server, "dropped_calls_total", label_of(receiver)) == 50)
            count = kept()
            assert 5 < count < 50
            assert sum(path.stat().st_size for path in tmp_path.glob("spool/*/*.jsonl")) <= 8000
            assert all(path.stat().st_mode & 0o077 == 0 for path in (tmp_path / "spool").rglob("*"))
            server.stop(signal.SIGKILL)
        receiver.up()
        with Server(*flags) as server:
            wait_for_metric(server, "delivered_calls_total", label_of(receiver), count)
    assert receiver.caller_ids() == [str(number) for number in range(count)]


def test_the_spool_of_a_former_url_is_named_and_can_be_sent_to_the_new_one(models, tmp_path):
    former = shutil.copytree(FIXTURES / "spool-1", tmp_path / "spool" / "former")
    with Receiver() as receiver:
        flags = (models, "--state-dir", tmp_path, "--payload-processor", receiver.url)
        with Server(*flags) as server:
            name = server.wait_for_log(rf"the spool {re.escape(str(former))} holds calls .* has the spool (\w+)")[1]
            assert server.stop() == 0
        assert not receiver.accepted
        shutil.rmtree(former.with_name(name))
        former.rename(former.with_name(name))
        with Server(*flags) as server:
            wait_for_metric(server, "delivered_calls_total", label_of(receiver), 2)
            assert "holds calls" not in server.log


def test_a_spool_of_format_1_is_sent_from_its_cursor(models, tmp_path):
    """The sample's cursor is in the middle of its second call, and its last line is torn."""
    with Receiver() as receiver:
        (spec,) = read_uris([receiver.url], str(tmp_path))
        shutil.copytree(FIXTURES / "spool-1", spec.folder)
        assert json.loads((FIXTURES / "spool-1" / "cursor.json").read_text())["format"] == 1
        with Server(models, "--state-dir", tmp_path, "--payload-processor", receiver.url) as server:
            post(server, "new")
            wait_for_metric(server, "delivered_calls_total", label_of(receiver), 3)
    assert receiver.caller_ids("request") == ["third", "new"]
    assert receiver.caller_ids("response") == ["second", "third", "new"]
    answered = message_of(receiver.accepted[0])
    assert arrays_of(answered.outputs, answered.raw_output_contents)["y"].tolist() == [3.0]
