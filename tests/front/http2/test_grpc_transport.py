"""The gRPC port as an HTTP/2 server: tools, compression, deadlines, and callers that misbehave."""

import contextlib
import json
import re
import shutil
import signal
import socket
import ssl
import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest
from onnx.helper import make_node
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.support import graphs
from tests.support import http2_frames as h2
from tests.support.certificates import make_certificate
from tests.support.grpc_calls import OPTIONS, SERVICE, Upload, answer, connect, failure, open_stream, request
from tests.support.scrape import metric
from tests.support.server import Server

ROW = [[1, 2, 3, 4]]
MIB = 1 << 20
KEY = [("authorization", "Bearer use-key")]
NO_WINDOW_GROWTH = ("grpc.http2.bdp_probe", 0)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    graphs.save(graphs.identity(), root / "echo" / "model.onnx")
    nodes = [make_node("Expand", ["x", "size"], ["y"])]
    wide = graphs.build(nodes, [graphs.value("x", [1, 1])], [graphs.value("y", [1, MIB // 4])], size=[1, MIB // 4])
    graphs.save(wide, root / "wide" / "model.onnx")
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server(root, "--api-key", "use-key", "--max-body-bytes", 8 * MIB, "--access-log") as running:
        yield running


@pytest.fixture(scope="module")
def impatient(root):
    flags = ["--http-idle-timeout-secs", 1, "--http-read-timeout-secs", 1, "--max-connections", 2]
    with Server(root / "echo", *flags) as running:
        yield running


@pytest.fixture
def stub(server):
    with connect(server) as connected:
        yield connected


def upload(server, *arguments, **options):
    return contextlib.closing(Upload(server, *arguments, **options))


def h2load(server, method, folder, messages, *flags):
    (folder / "body").write_bytes(h2.message(request("echo", ROW).SerializeToString()) * messages)
    headers = ["-H", "content-type: application/grpc", "-H", ": ".join(KEY[0])]
    url = f"http://{server.grpc_address}{SERVICE}/{method}"
    subprocess.run(["h2load", *flags, "-d", folder / "body", *headers, url], check=True, timeout=60)


def frames_until_closed(server, data):
    with socket.create_connection(("127.0.0.1", server.ports["grpc"]), timeout=60) as caller:
        caller.sendall(data)
        return [kind for kind, *_ in h2.split_frames(caller.makefile("rb").read())]


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_every_kind_of_call_may_be_compressed(stub, compression):
    options, zeros = {"metadata": KEY, "compression": compression}, np.zeros((1, 50_000))
    assert answer(stub.ModelInfer(request("echo", zeros), **options)).shape == zeros.shape
    replies = stub.ModelStreamInfer(iter([request("echo", zeros), request("echo", ROW)]), **options)
    assert [answer(reply.infer_response).size for reply in replies] == [50_000, 4]
    assert not stub.ModelReady(service_pb2.ModelReadyRequest(name="m" * 5000), **options).ready
    assert failure(stub.ModelReady, service_pb2.ModelReadyRequest(name="m" * MIB), **options)[0] == "RESOURCE_EXHAUSTED"


def test_the_front_loads_neither_grpcio_nor_numpy(server, stub):
    stub.ModelInfer(request("echo", ROW), metadata=KEY)
    stub.ModelConfig(service_pb2.ModelConfigRequest(name="echo"), metadata=KEY)
    libraries = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "libnghttp2" in libraries and "cygrpc" not in libraries and "numpy" not in libraries


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_gives_the_services_and_their_files(stub, version):
    def field(number, text):
        return bytes([number << 3 | 2, len(text)]) + text

    reflect = stub.channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
    questions = [field(7, b""), field(4, b"inference.GRPCInferenceService.ModelInfer"), field(3, b"nope")]
    services, files, missing = reflect(iter(questions), metadata=KEY)
    assert field(1, field(1, b"inference.GRPCInferenceService")) in services and b"grpc.health.v1.Health" in services
    assert all(each.serialized_pb in files for each in (service_pb2.DESCRIPTOR, *service_pb2.DESCRIPTOR.dependencies))
    assert field(7, b"\x08\x05" + field(2, b"no such file or symbol")) in missing
    assert failure(list, reflect(iter(questions)))[0] == "UNAUTHENTICATED"


@needs("grpcurl")
def test_grpcurl_needs_no_proto_file(server):
    def grpcurl(*arguments, data="{}"):
        command = ["grpcurl", "-plaintext", "-H", ": ".join(KEY[0]), "-d", data, server.grpc_address, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    assert "rpc Watch" in grpcurl("describe")
    assert "SERVING" in grpcurl("grpc.health.v1.Health/Check")
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 1], "contents": {"fp32_contents": [1]}}]
    reply = grpcurl(f"{SERVICE[1:]}/ModelInfer", data=json.dumps({"model_name": "echo", "inputs": inputs}))
    assert json.loads(reply)["raw_output_contents"] == ["AACAPw=="]


@needs("h2load")
def test_calls_from_many_connections_are_all_answered_and_share_batches(server, tmp_path):
    def counts():
        return np.array([metric(server, f"nv_inference_{name}", model="echo") for name in ("count", "exec_count")])

    before = counts()
    h2load(server, "ModelInfer", tmp_path, 1, "-n640", "-c8", "-m8")
    requests, runs = counts() - before
    assert requests == 640 and runs < 640


@needs("h2load")
def test_streams_that_send_all_at_once_do_not_overflow_the_queue(server, tmp_path):
    before = metric(server, "nv_inference_count", model="echo")
    h2load(server, "ModelStreamInfer", tmp_path, 300, "-n8", "-c8")
    assert metric(server, "nv_inference_count", model="echo") == before + 8 * 300


def test_what_is_no_call_of_ours_is_refused(server, stub):
    assert failure(stub.channel.unary_unary("/no.Such/Method"), b"")[0] == "UNIMPLEMENTED"
    with upload(server, "ServerLive", 0, headers={"content-type": "text/plain"}) as call:
        assert b"only gRPC" in call.wait_for_end()
    with upload(server, "ServerLive", 0, headers={f"h{n}": "a" for n in range(500)}) as call:
        assert b"over the limit of 16384 bytes" in call.wait_for_end()
    assert frames_until_closed(server, b"GET / HTTP/1.1\r\n\r\n")[0] == h2.SETTINGS


def test_the_key_and_the_size_are_judged_before_a_message_comes(server):
    with upload(server, "ModelInfer", MIB) as call:
        assert b"send the API key" in call.wait_for_end()
    for method in ("ModelInfer", "ModelStreamInfer"):
        with upload(server, method, 65 * MIB, headers=dict(KEY)) as call:
            assert b"--http-max-input-size" in call.wait_for_end()
    with upload(server, "ServerLive", 65 * 1024) as call:
        assert b"over the limit of 65536 bytes" in call.wait_for_end()


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer", "ModelMetadata"])
def test_the_server_keeps_a_deadline_that_the_caller_does_not(server, method):
    with upload(server, method, 100, headers=dict(KEY) | {"grpc-timeout": "20m"}) as call:
        assert b"deadline has passed" in call.wait_for_end()
    with upload(server, method, 100, headers=dict(KEY) | {"grpc-timeout": "soon"}) as call:
        assert b"grpc-timeout is 'soon'" in call.wait_for_end()


def test_a_status_arrives_exactly_as_it_was_written(stub):
    assert failure(stub.ModelInfer, request("50% é", ROW), metadata=KEY)[1].count("'50% é'") == 1
    assert failure(stub.ModelInfer, request("echo", [1, 2]), metadata=KEY)[1].endswith("got [2]. ")


def test_small_requests_for_large_replies_that_are_not_read_cannot_fill_the_memory(server):
    def rows_run():
        return metric(server, "nv_inference_count", model="wide")

    data, before = request("wide", [[1]]).SerializeToString(), rows_run()
    with upload(server, "ModelStreamInfer", len(data), headers=dict(KEY)) as call:
        call.send_data(data + h2.message(data) * 299)
        server.wait_until(lambda: rows_run() > before)
        server.wait_until(lambda: not metric(server, "nv_inference_pending_request_count", model="wide"))
        # The window takes 256, and those that are still queued when the first answer shows its size are put off.
        assert rows_run() < before + 128
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 < 200 * MIB


def test_stalled_readers_are_ended_once_their_replies_are_over_the_budget(server, stub):
    with connect(server, NO_WINDOW_GROWTH) as stalled, contextlib.ExitStack() as streams:
        for _ in range(10):
            send, _ = streams.enter_context(open_stream(stalled, metadata=[*KEY, ("x-request-id", "stalled")]))
            for _ in range(20):
                send(request("echo", np.ones((1, 15_000))))
        server.wait_for_log(r"ModelStreamInfer status=UNAVAILABLE .* request_id=stalled")
        server.wait_until(lambda: not stub.ModelInfer.future(request("wide", [[1]]), metadata=KEY).exception())


def test_a_silent_caller_is_pinged_and_then_dropped(impatient):
    assert h2.PING in frames_until_closed(impatient, h2.PREFACE + h2.frame(h2.SETTINGS, 0, 0))
    assert frames_until_closed(impatient, h2.PREFACE[:5])[0] == h2.SETTINGS


def test_a_connection_over_the_limit_gets_health_checks_and_is_sent_away(impatient):
    def is_served():
        with connect(impatient) as stub:
            return not stub.ModelInfer.future(request("echo", ROW)).exception()

    with connect(impatient) as first, connect(impatient) as second, connect(impatient) as third:
        for stub in (first, second, third):
            assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
        assert "--max-connections" in failure(third.ModelInfer, request("echo", ROW))[1]
        with upload(impatient, "ServerLive", 0) as call:
            call.wait_for(h2.GOAWAY)
    impatient.wait_until(is_served)


def test_callers_are_sent_away_when_shutdown_begins_and_new_ones_are_still_served(root):
    with Server(root / "echo", "--shutdown-delay-secs", 600, "--exit-timeout-secs", 900) as server:
        with upload(server, "ModelStreamInfer", 100) as call:
            call.wait_for(h2.HEADERS)
            server.process.send_signal(signal.SIGTERM)
            call.wait_for(h2.GOAWAY)
            assert call.ending is None
        with connect(server) as stub:
            assert answer(stub.ModelInfer(request("echo", ROW))).tolist() == ROW


def test_over_tls_only_the_grpc_port_offers_http2_and_large_messages_pass(root, tmp_path):
    certificate, key = make_certificate(tmp_path)
    context = ssl.create_default_context(cafile=certificate)
    context.set_alpn_protocols(["h2", "http/1.1"])
    with Server(root / "echo", "--tls-cert", certificate, "--tls-key", key, wait="listening") as server:
        for name, expected in (("grpc", "h2"), ("http", None)):
            plain = socket.create_connection(("127.0.0.1", server.ports[name]), timeout=60)
            with context.wrap_socket(plain, server_hostname="127.0.0.1") as caller:
                assert caller.selected_alpn_protocol() == expected
        credentials, large = grpc.ssl_channel_credentials(certificate.read_bytes()), np.arange(3 * MIB)[None]
        with grpc.secure_channel(server.grpc_address, credentials, OPTIONS) as channel:
            replies = GRPCInferenceServiceStub(channel).ModelStreamInfer(request("echo", large) for _ in range(3))
            assert [np.array_equal(answer(reply.infer_response), large) for reply in replies] == [True] * 3


def test_without_the_library_the_start_fails_with_the_install_command(root, tmp_path):
    subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", tmp_path / h2.LIBRARY], check=True)
    with Server(root / "echo", env={"LD_LIBRARY_PATH": str(tmp_path)}, wait=None) as server:
        assert server.process.wait(60) != 0
        (line,) = server.log.splitlines()
        assert "apt install libnghttp2-14" in line and "--no-allow-grpc" in line
