"""`--unix-socket`."""

import contextlib
import socket
import ssl
import tempfile
from pathlib import Path

import httpx
import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.support import graphs
from tests.support.certificates import make_certificate
from tests.support.grpc_calls import RawCaller
from tests.support.raw_http import read_reply, request
from tests.support.server import Server, outputs_of, tensor

KEY = {"authorization": "Bearer key"}


@pytest.fixture
def path():
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "edge.sock")


@pytest.fixture
def model(tmp_path):
    return graphs.save(graphs.identity(), tmp_path / "echo.onnx")


def test_one_socket_serves_both_protocols_with_keys_and_without_tls(model, path, tmp_path):
    with socket.create_server(str(path), family=socket.AF_UNIX):
        pass  # As a killed server leaves it.
    certificate, key = make_certificate(tmp_path)
    flags = "--unix-socket", path, "--api-key", "key", "--tls-cert", certificate, "--tls-key", key
    with Server(model, *flags, verify=ssl.create_default_context(cafile=certificate)) as server:
        for x in (np.float32([[1, 2]]), np.arange(300_000, dtype=np.float32)[None]):
            with httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), base_url="http://localhost") as client:
                reply = client.post("/v2/models/echo/infer", json={"inputs": [tensor("x", x)]}, headers=KEY)
                np.testing.assert_array_equal(outputs_of(reply)["y"], x)
                assert client.get("/v2").status_code == 401
            with triton.InferenceServerClient(f"unix:{path}") as client:
                inputs = [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]
                np.testing.assert_array_equal(client.infer("echo", inputs, headers=KEY).as_numpy("y"), x)
                with pytest.raises(triton.InferenceServerException, match="UNAUTHENTICATED"):
                    client.infer("echo", inputs)
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            connection.connect(str(path))
            # Its first byte is also that of HTTP/2's greeting.
            for byte in request("/predictions/echo", b"[[3]]", **KEY):
                connection.sendall(bytes([byte]))
            assert read_reply(replies)[::2] == (200, [[3]])
        with socket.socket(socket.AF_UNIX) as connection:
            connection.bind("")  # To an abstract address.
            connection.settimeout(60)
            connection.connect(str(path))
            with contextlib.closing(RawCaller(connection)) as caller:
                connection.sendall(caller.call("ServerLive", bytes(5)))
                assert caller.wait_for_codes(1) == [0]
        assert server.stop() == 0
    assert not path.exists()


@pytest.mark.parametrize("is_socket", [True, False])
def test_a_live_socket_or_another_file_stops_the_start_and_is_kept(model, path, is_socket):
    with (
        socket.create_server(str(path), family=socket.AF_UNIX) if is_socket else path.open("w"),
        Server(model, "--unix-socket", path, wait=None) as server,
    ):
        assert server.process.wait(60) != 0
        assert "(--unix-socket): another server listens there, or it is a file" in server.log
        assert path.exists()
