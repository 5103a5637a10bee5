import contextlib
import gzip
import json
import re
import signal
import socket
import subprocess
import sys

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import InferenceServerClient, service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from edge._native.http2 import STEPS_PER_TURN
from tests.support import graphs
from tests.support import http2_frames as h2
from tests.support.grpc_calls import OPTIONS, Upload, answer, connect, connect_raw, failure, open_stream, request
from tests.support.model_folders import write
from tests.support.scrape import metric
from tests.support.server import Server, tensor, wait_until

ROW = [[1, 2, 3, 4]]
MIB = 1024 * 1024
USER, ADMIN = [("authorization", "Bearer use-key")], [("authorization", "Bearer admin-key")]
Health = health_pb2.HealthCheckResponse


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("echo", "held"):
        graphs.save(graphs.identity(), root / name / "model.onnx")
    write(root / "held" / "model-config.yaml", "batchSize: 4\nmaxBatchDelay: 600000\nclientTimeoutInMills: 0")
    return root


@pytest.fixture(scope="module")
def guarded(root):
    keys = ["--api-key", "use-key", "--admin-key", "admin-key"]
    with Server(root, *keys, "--model-control-mode", "explicit", "--load-model", "echo", "--access-log") as running:
        yield running


@pytest.fixture(scope="module")
def tight(root):
    bounds = {"max-connections": 16, "max-body-bytes": MIB, "http-max-input-size": 8 * MIB, "max-queued-bytes": 8 * MIB}
    with Server(root, *(f"--{flag}={value}" for flag, value in bounds.items())) as running:
        yield running


@pytest.fixture(scope="module")
def impatient(root):
    flags = ["--http-idle-timeout-secs", 2, "--max-body-bytes", MIB, "--access-log"]
    with Server(root / "echo", *flags, wait="loaded") as running:
        yield running


def pending(server):
    return metric(server, "nv_inference_pending_request_count", model="held")


@contextlib.contextmanager
def suspended(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()


def framed(model, x):
    return h2.message(request(model, x).SerializeToString())


def test_only_inference_takes_a_large_message(guarded):
    with connect(guarded) as stub:
        assert failure(stub.ModelReady, service_pb2.ModelReadyRequest(name="m" * MIB))[0] == "RESOURCE_EXHAUSTED"
        rows = np.ones((MIB // 8, 4))
        assert answer(stub.ModelInfer(request("echo", rows), metadata=USER)).shape == rows.shape


def test_everything_but_health_needs_the_key(guarded):
    health = {"ServerLive", "ServerReady", "ModelReady"}
    methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
    with connect(guarded) as stub:
        for method in methods:
            call = getattr(stub, method.name)
            message = getattr(service_pb2, method.input_type.name)()
            for metadata in ([], [("authorization", "Bearer wrong"), ("trace-bin", b"\xff")]):
                if method.name in health:
                    call(message, metadata=metadata)
                elif method.client_streaming:
                    assert failure(list, call(iter([message]), metadata=metadata))[0] == "UNAUTHENTICATED"
                else:
                    assert failure(call, message, metadata=metadata)[0] == "UNAUTHENTICATED", method.name
        assert answer(stub.ModelInfer(request("echo", ROW), metadata=USER)).tolist() == ROW
        assert not next(stub.ModelStreamInfer(iter([request("echo", ROW)]), metadata=ADMIN)).error_message
    guarded.wait_for_log("401 for '': send the API key")


def test_the_health_service_is_open_and_knows_its_services(guarded):
    with connect(guarded) as stub:
        check = health_pb2_grpc.HealthStub(stub.channel).Check
        for service in ("", "inference.GRPCInferenceService"):
            assert check(health_pb2.HealthCheckRequest(service=service)).status == Health.SERVING
        assert failure(check, health_pb2.HealthCheckRequest(service="other"))[0] == "NOT_FOUND"


def test_the_admin_key_loads_and_unloads(guarded):
    with InferenceServerClient(guarded.grpc_address) as client:
        with pytest.raises(InferenceServerException, match="admin key"):
            client.load_model("held", headers=dict(USER))
        assert not client.is_model_ready("held")
        client.load_model("held", headers=dict(ADMIN), config='{"max_batch_size": 3}')
        assert client.get_model_config("held", headers=dict(USER)).config.max_batch_size == 3
        index = client.get_model_repository_index(headers=dict(USER)).models
        assert [(each.name, each.version, each.state) for each in index] == [
            ("echo", "1", "READY"),
            ("held", "1", "READY"),
        ]
        client.unload_model("held", headers=dict(ADMIN))
        assert not client.is_model_ready("held")


def test_what_repository_calls_lack_is_refused_by_name(guarded):
    def load(**fields):
        message = service_pb2.RepositoryModelLoadRequest(model_name="echo", **fields)
        return failure(stub.RepositoryModelLoad, message, metadata=ADMIN)

    with connect(guarded) as stub:
        for fields, expected, name in [
            ({"repository_name": "other"}, "UNIMPLEMENTED", "repository_name"),
            ({"parameters": {"file:1/model.onnx": {"bytes_param": b"x"}}}, "UNIMPLEMENTED", "file:1/model.onnx"),
            ({"parameters": {"config": {"bool_param": True}}}, "INVALID_ARGUMENT", "config"),
            ({"parameters": {"confg": {"string_param": "{}"}}}, "INVALID_ARGUMENT", "confg"),
        ]:
            code, message = load(**fields)
            assert code == expected and name in message


def test_models_cannot_be_changed_in_mode_none(tight):
    with connect(tight) as stub:
        _, message = failure(stub.RepositoryModelUnload, service_pb2.RepositoryModelUnloadRequest(model_name="echo"))
        assert "explicit" in message
    assert tight.is_ready("echo")


def test_the_access_log_has_each_call(guarded):
    with connect(guarded) as stub:
        stub.ModelInfer(request("echo", ROW), metadata=[*USER, ("x-request-id", "first")])
        list(stub.ModelStreamInfer(iter([request("nope", ROW)]), metadata=USER))
        stub.ServerLive(service_pb2.ServerLiveRequest())
    guarded.wait_for_log(r"/ModelInfer status=OK ms=\S+ model='echo' client=127.0.0.1 request_id=first")
    guarded.wait_for_log(r"/ModelStreamInfer status=NOT_FOUND ms=\S+ model='nope'")
    guarded.wait_for_log(r"/ServerLive status=OK")
    assert "use-key" not in guarded.log


def test_calls_over_the_limit_are_refused_while_health_is_answered(tight):
    with connect(tight) as stub:
        with contextlib.ExitStack() as streams:
            for _ in range(16):
                send, replies = streams.enter_context(open_stream(stub))
                send(request("echo", ROW))
                next(replies)
            code, message = failure(stub.ModelInfer, request("echo", ROW))
            assert code == "UNAVAILABLE" and "--max-connections" in message
            assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
        tight.wait_until(lambda: stub.ModelInfer.future(request("echo", ROW)).exception() is None)


def test_large_requests_are_refused_while_others_fill_the_budget_and_small_ones_are_not(tight):
    large = np.ones((1, MIB // 4))
    with connect(tight) as stub:
        filling = stub.ModelInfer.future(request("held", large))
        tight.wait_until(lambda: pending(tight) == 1)
        code, message = failure(stub.ModelInfer, request("echo", large))
        assert code == "UNAVAILABLE" and "--max-body-bytes" in message
        refused, small = stub.ModelStreamInfer(iter([request("echo", large, id="large"), request("echo", ROW)]))
        assert (refused.infer_response.id, refused.error_message) == ("large", message)
        assert answer(small.infer_response).tolist() == ROW
        filling.cancel()
        tight.wait_until(lambda: pending(tight) == 0)
        # A stream by itself is slowed down, not refused.
        replies = stub.ModelStreamInfer(request("echo", large) for _ in range(10))
        assert [reply.error_message for reply in replies] == [""] * 10


def test_a_compressed_request_counts_as_inflated_until_its_reply_or_its_cancel(tight):
    def padded(model, x=ROW):
        message = request(model, x)
        message.parameters["note"].string_param = "a" * 600_000
        return message

    def post(padding=b" "):
        body = json.dumps({"inputs": [tensor("x", np.float32(ROW))]}).encode() + padding * 600_000
        headers = {"content-encoding": "gzip"}
        return tight.client.post("/v2/models/echo/infer", content=gzip.compress(body), headers=headers).status_code

    zipped = {"compression": grpc.Compression.Gzip}
    with connect(tight) as stub:
        filling = stub.ModelInfer.future(padded("held"), **zipped)
        tight.wait_until(lambda: pending(tight) == 1)
        for options in (zipped, {}):
            assert "--max-body-bytes" in failure(stub.ModelInfer, padded("echo"), **options)[1]
        assert "--max-body-bytes" in next(stub.ModelStreamInfer(iter([padded("echo")]), **zipped)).error_message
        control = service_pb2.ModelMetadataRequest(name="m" * 600_000)
        assert "--max-body-bytes" in failure(stub.ModelMetadata, control, **zipped)[1]
        assert post() == 503
        filling.cancel()
        tight.wait_until(lambda: pending(tight) == 0)
        # Two do not fit, so each of these shows that the one before it has been released.
        assert failure(stub.ModelInfer, padded("nope"), **zipped)[0] == "NOT_FOUND"
        assert failure(stub.ModelInfer, padded("echo", [1]), **zipped)[0] == "INVALID_ARGUMENT"
        assert not next(stub.ModelStreamInfer(iter([padded("echo")]), **zipped)).error_message
        assert [post(b"x"), post(), post()] == [400, 200, 200]


def test_a_stream_of_small_requests_is_not_refused_for_its_backlog(tight):
    with connect(tight) as stub, connect_raw(tight) as caller:
        filling = stub.ModelInfer.future(request("held", np.ones((1, MIB // 4))))
        tight.wait_until(lambda: pending(tight) == 1)
        caller.allow(8 * MIB)
        caller.socket.sendall(caller.call("ModelStreamInfer", framed("echo", np.ones((1, 256))) * 800))
        assert caller.wait_for_codes(1) == [0]
        assert caller.replies[1].count(np.ones(256, np.float32).tobytes()) == 800
        filling.cancel()
        tight.wait_until(lambda: pending(tight) == 0)


def test_a_connection_is_not_read_while_backlogs_are_over_their_limit(tight):
    # The empty messages wait behind the first and fill the stream's window, so that the rest is backlog.
    data = framed("echo", ROW) + h2.message(b"") * 255 + h2.message(bytes(2_000_000))
    with connect_raw(tight) as caller, suspended(*tight.worker_pids("echo")):
        caller.socket.sendall(b"".join(caller.call("ModelStreamInfer", data, {"grpc-timeout": "1S"}) for _ in range(6)))
        caller.ping()
        # Only the end of a call made room to read on.
        assert set(caller.codes.values()) == {4}


@pytest.mark.parametrize("flood", ["messages", "calls"])
def test_a_connection_whose_requests_fail_at_once_gives_way_to_others(guarded, flood):
    headers = {"x-request-id": flood}
    with connect_raw(guarded) as caller, connect_raw(guarded) as other:
        if flood == "messages":
            frames = [caller.call("ModelStreamInfer", h2.message(b"") * 600, headers | dict(USER))]
        else:
            frames = [caller.call("ModelInfer", b"", headers) for _ in range(600)]
        # Both are then there to be read in one turn.
        with suspended(guarded.process.pid):
            caller.socket.sendall(b"".join(frames))
            other.socket.sendall(other.call("ModelInfer", b"", {"x-request-id": f"after-{flood}"}))
        caller.allow(MIB)
        caller.wait_for_codes(len(frames))
    guarded.wait_until(lambda: len(re.findall(rf"gRPC .* request_id=(after-)?{flood}", guarded.log)) == 601)
    assert re.findall(rf"gRPC .* request_id=(after-)?{flood}", guarded.log).index("after-") <= STEPS_PER_TURN


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_messages_that_never_finish_arriving_cannot_fill_the_memory(root, method):
    bounds = {"max-body-bytes": MIB, "http-max-input-size": 8 * MIB, "max-queued-bytes": MIB}
    flags = [f"--{flag}={value}" for flag, value in bounds.items()]
    with Server(root / "echo", *flags) as server, contextlib.ExitStack() as uploads:
        front = psutil.Process(server.process.pid)
        before, sent = front.memory_info().rss, []
        for _ in range(60):
            upload = uploads.enter_context(contextlib.closing(Upload(server, method, 8 * MIB)))
            upload.send(7 * MIB)
            sent.append(upload)
        assert b"--max-body-bytes" in sent[1].wait_for_end()
        server.wait_until(lambda: front.memory_info().rss - before < 30 * 7 * MIB, "memory to be given back")
        with connect(server) as stub:
            assert answer(stub.ModelInfer(request("echo", ROW))).tolist() == ROW


def test_a_stalled_call_times_out_and_an_idle_stream_does_not(impatient):
    with connect(impatient) as stub, open_stream(stub) as (send, replies):
        send(request("echo", ROW))
        next(replies)
        with contextlib.closing(Upload(impatient, "ModelInfer", 100)) as upload:
            assert b"did not arrive" in upload.wait_for_end()
        send(request("echo", ROW))
        assert answer(next(replies).infer_response).tolist() == ROW


def test_a_stream_whose_replies_are_not_read_gives_back_its_share_of_the_budget(impatient):
    large = request("echo", np.ones((1, MIB // 4)))
    with connect(impatient, ("grpc.http2.bdp_probe", 0)) as stub, open_stream(stub) as (send, replies):
        send(large)
        impatient.wait_for_log("ModelStreamInfer status=DEADLINE_EXCEEDED")
        assert stub.ModelInfer(large).raw_output_contents == large.raw_input_contents
        assert failure(list, replies)[0] == "DEADLINE_EXCEEDED"


def test_replies_that_wait_for_their_turn_on_a_connection_that_is_read_have_not_stalled(impatient):
    def read_a_little():
        caller.allow(1024)
        caller.ping()

    with connect_raw(impatient) as caller:
        # Together they are over the budget.
        caller.socket.sendall(b"".join(caller.call("ModelInfer", framed("echo", [[1] * 15_000])) for _ in range(40)))
        impatient.wait_until(lambda: read_a_little() or len(caller.replies) == 40)
        # The end of a call that does stall shows that the timeout has passed.
        caller.socket.sendall(caller.call("ModelInfer", b"", ends=False))
        impatient.wait_until(lambda: read_a_little() or 81 in caller.codes)
        assert caller.codes.pop(81) == 4 and len(caller.codes) < 40
        caller.allow(8 * MIB)
        assert caller.wait_for_codes(40) == [0] * 40


def test_shutdown_answers_what_was_accepted_and_waits_for_no_idle_caller(root):
    flags = ["--exit-timeout-secs", 600]
    with Server(root, *flags) as server, connect(server) as stub, contextlib.ExitStack() as stack:
        watch = health_pb2_grpc.HealthStub(stub.channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == Health.SERVING
        send_idle, idle = stack.enter_context(open_stream(stub))
        send_idle(request("echo", ROW))
        next(idle)
        stack.enter_context(contextlib.closing(Upload(server, "ModelInfer", 100)))
        (worker,) = map(psutil.Process, server.worker_pids("held"))
        worker.suspend()
        send, busy = stack.enter_context(open_stream(stub))
        for _ in range(3):
            send(request("held", ROW))
        server.wait_until(lambda: pending(server) == 3)
        unary = stub.ModelInfer.future(request("held", ROW))
        server.wait_until(lambda: pending(server) == 0)

        server.process.send_signal(signal.SIGTERM)
        assert next(watch).status == Health.NOT_SERVING
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.resume()
        assert answer(unary.result()).tolist() == ROW
        assert [answer(next(busy).infer_response).tolist() for _ in range(3)] == [ROW] * 3
        assert {failure(next, each)[0] for each in (busy, idle, watch)} == {"UNAVAILABLE"}
        assert server.process.wait(60) == 0


def test_a_taken_port_is_one_line_even_if_its_holder_would_share(root):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        port = holder.getsockname()[1]
        with Server(root / "echo", "--grpc-port", port, wait=None) as server:
            assert server.process.wait(60) != 0
            (line,) = [line for line in server.log.splitlines() if "echo/1" not in line]
            assert f"127.0.0.1:{port} (--grpc-port): Address already in use" in line


def test_with_a_certificate_the_port_speaks_only_tls(root, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=edge", "-days", "2"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run(command, check=True, capture_output=True)
    with Server(root / "echo", "--tls-cert", cert, "--tls-key", key, wait="listening") as server:
        credentials = grpc.ssl_channel_credentials(cert.read_bytes())
        with grpc.secure_channel(server.grpc_address, credentials, OPTIONS) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            assert answer(stub.ModelInfer(request("echo", ROW))).tolist() == ROW
        with connect(server) as stub:
            assert failure(stub.ModelInfer, request("echo", ROW))[0] == "UNAVAILABLE"


def test_the_transport_does_not_import_numpy_and_shares_its_classes_with_tritonclient():
    code = """
import sys
import edge.api.grpc.server, edge.repository.config.triton_view
assert "numpy" not in sys.modules and "grpc" not in sys.modules
from edge.wire.triton_messages import service_pb2 as ours
from tritonclient.grpc import InferenceServerClient, service_pb2 as theirs
assert ours.ModelInferRequest is theirs.ModelInferRequest
"""
    subprocess.run([sys.executable, "-c", code], check=True)
