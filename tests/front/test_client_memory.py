"""Tensors in a client's shared memory, with real clients and real objects."""

import contextlib
import os
import queue
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, shared_memory

from edge.core.tensors import pack_strings
from edge.payloads.records import from_line
from tests.support import graphs
from tests.support.model_folders import write
from tests.support.server import EDGE, Server, tensor

ADMIN, USER = {"authorization": "Bearer admin"}, {"authorization": "Bearer user"}
X = np.arange(8, dtype=np.float32).reshape(2, 4)
MAX_INPUT_BYTES, MAX_BODY_BYTES = 8 << 20, 32 << 20


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return tmp_path_factory.mktemp("capture")


@pytest.fixture(scope="module")
def server(tmp_path_factory, capture):
    root = tmp_path_factory.mktemp("models")
    graphs.save(graphs.sum_and_difference(("n", "m")), root / "pair" / "model.onnx")
    graphs.save(graphs.identity("BYTES", ("n",)), root / "text" / "model.onnx")
    for name in ("echo", "held"):
        graphs.save(graphs.identity(), root / name / "model.onnx")
    write(root / "held" / "model-config.yaml", "batchSize: 4\nmaxBatchDelay: 600000\nclientTimeoutInMills: 0")
    flags = ["--allow-client-shm=true", "--api-key=user", "--admin-key=admin", "--payload-interval-secs=0.05"]
    flags += [f"--http-max-input-size={MAX_INPUT_BYTES}", f"--payload-processor=file://{capture}?held"]
    with Server(root, *flags, f"--max-body-bytes={MAX_BODY_BYTES}", headers=ADMIN) as running:
        yield running


@pytest.fixture
def new_path(server):
    """Makes names for objects, which are removed and unregistered afterwards."""
    paths = []
    yield lambda: paths.append(Path("/dev/shm", f"edge-test-{uuid.uuid4().hex}")) or paths[-1]
    assert server.client.post("/v2/systemsharedmemory/unregister").status_code == 200
    for path in paths:
        path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)


@pytest.fixture
def region(server, new_path):
    def make(name, content, offset=0):
        path = write(new_path(), bytes(offset) + content)
        assert register(server, name, f"/{path.name}", len(content), offset).status_code == 200
        return path

    return make


def register(server, name, key, size, offset=0, **options):
    body = {"key": key, "byte_size": size, "offset": offset}
    return server.client.post(f"/v2/systemsharedmemory/region/{name}/register", json=body, **options)


def place(name, size, offset=0):
    return {"shared_memory_region": name, "shared_memory_byte_size": size, "shared_memory_offset": offset}


def infer(server, model, source, target=None, shape=X.shape, datatype="FP32", **fields):
    body = {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "parameters": source, **fields}]}
    body["outputs"] = [{"name": "y", "parameters": target}]
    return server.client.post(f"/v2/models/{model}/infer", json=body)


def status_of(server):
    return server.client.get("/status").json()


def assert_error(response, status, fragment):
    assert (response.status_code, fragment in response.json()["error"]) == (status, True), response.text


@pytest.mark.parametrize("columns", [4, 200_000])
@pytest.mark.parametrize("way", ["http", "grpc", "stream"])
def test_tritonclient_mixes_shared_and_inline_tensors(server, new_path, way, columns):
    module = tritonclient.http if way == "http" else tritonclient.grpc
    a, b = np.random.default_rng(0).random((2, 2, columns), np.float32)
    key, size = f"/{new_path().name}", a.nbytes
    handle = shared_memory.create_shared_memory_region("both", key, 4096 + 2 * size)
    shared_memory.set_shared_memory_region(handle, [a], offset=4096)
    inputs = [module.InferInput(name, list(a.shape), "FP32") for name in "ab"]
    inputs[0].set_shared_memory("both", size)
    inputs[1].set_data_from_numpy(b)
    outputs = [module.InferRequestedOutput(name) for name in ("sum", "difference")]
    outputs[0].set_shared_memory("both", size, offset=size)
    with module.InferenceServerClient(server.address if way == "http" else server.grpc_address) as client:
        client.register_system_shared_memory("both", key, 2 * size, offset=4096, headers=ADMIN)
        if way == "stream":
            results = queue.Queue()
            client.start_stream(lambda result, error: results.put(error or result), headers=USER)
            client.async_stream_infer("pair", inputs, outputs=outputs)
            result = results.get(timeout=60)
        else:
            result = client.infer("pair", inputs, outputs=outputs, headers=dict(USER))
        client.unregister_system_shared_memory("both", headers=ADMIN)
    described = result.get_output("sum")
    if way == "http":
        assert described == {"name": "sum", "datatype": "FP32", "shape": [2, columns]}
    else:
        assert (described.shape, result.get_response().raw_output_contents[0]) == ([2, columns], b"")
    assert np.array_equal(result.as_numpy("difference"), a - b)
    assert np.array_equal(shared_memory.get_contents_as_numpy(handle, np.float32, a.shape, 4096 + size), a + b)
    shared_memory.destroy_shared_memory_region(handle)


def test_a_stream_is_paced_by_what_its_requests_read(server, region):
    size, count = 4 << 20, 40
    assert size * count > 2 * MAX_BODY_BYTES
    region("r", bytes(2 * size))
    source, target = (
        tritonclient.grpc.InferInput("x", [1, size // 4], "FP32"),
        tritonclient.grpc.InferRequestedOutput("y"),
    )
    source.set_shared_memory("r", size)
    target.set_shared_memory("r", size, offset=size)
    errors = queue.Queue()
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: errors.put(error), headers=USER)
        for _ in range(count):
            client.async_stream_infer("echo", [source], outputs=[target])
        assert [errors.get(timeout=60) for _ in range(count)] == [None] * count


def test_a_shared_output_goes_beside_a_reply_that_is_written_in_pieces(server, region):
    a = np.ones((1, 300_000), np.float32)
    path, source = region("r", a.tobytes()), place("r", a.nbytes)
    inputs = [{"name": name, "datatype": "FP32", "shape": a.shape, "parameters": source} for name in "ab"]
    outputs = [{"name": "sum", "parameters": source}, {"name": "difference"}]
    response = server.client.post("/v2/models/pair/infer", json={"inputs": inputs, "outputs": outputs})
    assert response.headers["transfer-encoding"] == "chunked"
    assert [each.get("data") for each in response.json()["outputs"]] == [None, [0] * a.size]
    assert path.read_bytes() == (a + a).tobytes()


def test_both_transports_share_the_regions(server, region):
    key = f"/{region('r', bytes(16), offset=8).name}"
    expected = {"name": "r", "key": key, "offset": 8, "byte_size": 16}
    for path in ("status", "region/r/status"):
        assert server.client.get(f"/v2/systemsharedmemory/{path}").json() == [expected]
    assert "system_shared_memory" in server.client.get("/v2").json()["extensions"]
    assert_error(register(server, "r", key, 1), 400, "shared memory region 'r' already in manager")
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        assert client.get_system_shared_memory_status(headers=USER).regions["r"].byte_size == 16
        with pytest.raises(InferenceServerException, match="ALREADY_EXISTS"):
            client.register_system_shared_memory("r", key, 1, headers=ADMIN)
        client.unregister_system_shared_memory("unknown", headers=ADMIN)
        client.unregister_system_shared_memory(headers=ADMIN)
    response = server.client.get("/v2/systemsharedmemory/region/r/status")
    assert_error(response, 404, "Unable to find system shared memory region: 'r'")


def test_only_the_admin_key_registers_and_unregisters(server, region):
    key = region("r", bytes(4)).name
    assert register(server, "other", key, 4, headers=USER).status_code == 401
    assert server.client.post("/v2/systemsharedmemory/unregister", headers=USER).status_code == 401
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.register_system_shared_memory("other", key, 4, headers=USER)
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.unregister_system_shared_memory(headers=USER)


def test_it_is_not_offered_to_a_network_without_an_admin_key():
    command = [*EDGE, "serve", "--allow-client-shm", "--host=0.0.0.0", "--api-key=user"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode and "--allow-client-shm" in done.stderr and "--admin-key" in done.stderr


def test_a_key_names_only_a_plain_object(server, new_path, tmp_path):
    outside, plain, twice = write(tmp_path / "file", bytes(8)), write(new_path(), bytes(8)), write(new_path(), bytes(8))
    symlink, hard_link, fifo, folder = (new_path() for _ in range(4))
    symlink.symlink_to(outside)
    hard_link.hardlink_to(twice)
    os.mkfifo(fifo)
    folder.mkdir()
    keys = [each.name for each in (symlink, hard_link, fifo, folder)]
    for key in [
        *keys,
        str(outside),
        f"../..{outside}",
        f"{folder.name}/../{plain.name}",
        "///",
        "..",
        "a\0",
        "k" * 300,
    ]:
        assert_error(register(server, "r", key, 0), 400, "invalid shm key")
    assert_error(register(server, "r", f"/sem.{plain.name}", 8), 400, "reserved prefix")
    assert_error(register(server, "r", new_path().name, 8), 400, "Unable to open shared memory region")
    assert_error(register(server, "r", plain.name, 8, offset=1), 400, "region 'r': invalid args")
    assert_error(register(server, "r", plain.name, -1), 400, "byte_size")
    assert server.client.get("/v2/systemsharedmemory/status").json() == []


def test_regions_are_bounded_and_give_their_descriptors_back(server, new_path):
    path, front = write(new_path(), bytes(8)), psutil.Process(server.process.pid)
    with (
        tritonclient.grpc.InferenceServerClient(server.grpc_address) as client,
        pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*at most \d+ shared memory regions"),
    ):
        for number in range(1025):
            client.register_system_shared_memory(str(number), path.name, 8, headers=ADMIN)
    server.client.post("/v2/systemsharedmemory/unregister")

    def is_closed():
        with contextlib.suppress(OSError):
            return str(path) not in [each.path for each in front.open_files()]

    server.wait_until(is_closed, "the object to be closed")
    assert register(server, "r", path.name, 8).status_code == 200


@pytest.mark.parametrize(
    ("source", "target", "status", "fragment"),
    [
        (place("nope", 32), None, 404, "Unable to find shared memory region: 'nope'"),
        (place("r", 32), place("nope", 32), 404, "Unable to find shared memory region: 'nope'"),
        (place("r", 32, 64), None, 400, "Invalid offset for shared memory region"),
        (place("r", 32, 33), None, 400, "Invalid offset + byte size for shared memory region"),
        (place("r", 32), place("r", 2**63 - 1, 1), 400, "Invalid offset + byte size for shared memory region"),
        (place("r", 32, -1), None, 400, "shared_memory_offset"),
        (place("r", 28), None, 400, "input byte size mismatch"),
        (place("r", 32), place("r", 31, 32), 400, "should be at least 32 bytes to hold the results"),
        (place("r", 32), place("r", 32) | {"classification": 1}, 400, "can't set both 'shared_memory_region' and"),
        (place("r", 32), place("r", 32) | {"binary_data": True}, 400, "can't set both 'shared_memory_region' and"),
        (place("r", 32) | {"binary_data_size": 0}, None, 400, "must set only one of"),
        ({"shared_memory_region": "r"}, None, 400, "must be specified along with"),
        ({"shared_memory_offset": 0}, None, 400, "can not be specified without"),
    ],
)
def test_a_bad_request_is_refused_and_writes_nothing(server, region, source, target, status, fragment):
    path = region("r", X.tobytes() + bytes(32))
    assert_error(infer(server, "echo", source, target), status, fragment)
    assert path.read_bytes() == X.tobytes() + bytes(32)


def test_inputs_count_towards_the_size_of_a_request(server, region):
    size = MAX_INPUT_BYTES // 2 + 4
    region("r", bytes(size))
    inputs = [{"name": n, "datatype": "FP32", "shape": [1, size // 4], "parameters": place("r", size)} for n in "ab"]
    assert_error(server.client.post("/v2/models/pair/infer", json={"inputs": inputs}), 413, "--http-max-input-size")


def test_pages_that_the_server_makes_are_charged_until_the_region_goes(server, new_path, region):
    size, path = 4 << 20, write(new_path(), b"")
    os.truncate(path, 1 << 30)
    region("in", bytes(size))
    register(server, "sparse", path.name, 1 << 30)
    for offset in (0, size, 0):
        response = infer(server, "echo", place("in", size), place("sparse", size, offset), (1, size // 4))
        assert response.status_code == 200
    server.wait_until(lambda: status_of(server)["memory"]["request_bytes"] == 2 * size, "the charge")
    server.client.post("/v2/systemsharedmemory/unregister")
    server.wait_until(lambda: status_of(server)["memory"]["request_bytes"] == 0, "its end")


@pytest.mark.parametrize("act", ["rewrite", "remove", "unregister", "shrink"])
def test_a_change_in_mid_request_touches_nobody_else(server, region, capture, act):
    mine = X + len(act) + ord(act[2])
    path = region("r", mine.tobytes() + bytes(32))
    with ThreadPoolExecutor(1) as pool, path.open("r+b", buffering=0) as file:
        waiting = pool.submit(infer, server, "held", place("r", 32), place("r", 32, 32))
        server.wait_until(lambda: any(model["queued_requests"] for model in status_of(server)["models"]), "the queue")
        {
            "rewrite": lambda: file.write(b"\xff" * 64),
            "remove": path.unlink,
            "unregister": lambda: server.client.post("/v2/systemsharedmemory/region/r/unregister"),
            "shrink": lambda: file.truncate(0),
        }[act]()
        batch_mate = server.client.post("/v2/models/held/infer", json={"inputs": [tensor("x", -X)]})
        assert batch_mate.json()["outputs"][0]["data"] == (-X).ravel().tolist()
        if act == "shrink":
            assert_error(waiting.result(), 400, "has shrunk")
            assert_error(infer(server, "echo", place("r", 32)), 400, "has shrunk")
            return
        assert waiting.result().status_code == 200
        assert os.pread(file.fileno(), 32, 32) == mine.tobytes()

    def captured():
        lines = [line for file in capture.rglob("*.jsonl*") for line in file.read_bytes().split(b"\n")[:-1]]
        return [call for call in map(from_line, lines) if call.inputs[0].data == mine.tobytes()]

    (call,) = server.wait_until(captured, "the capture")
    assert call.outputs[0].data == mine.tobytes()


def test_strings_are_checked_after_they_are_copied(server, region):
    good = pack_strings([b"a" * 3000, "é".encode()])
    forms = [good, b"\xff" * len(good), good[:-2] + b"\xff\xff", None]
    path, out, stop = region("r", good), region("out", bytes(len(good))), threading.Event()
    before = server.worker_pids("text")

    def send():
        return infer(server, "text", place("r", len(good)), place("out", len(good)), (2,), "BYTES")

    def change(form):
        os.truncate(path, 0) if form is None else os.pwrite(file.fileno(), form, 0)

    def churn():
        while not stop.wait(0.0001):
            for form in (*forms, good):
                change(form)

    with path.open("r+b") as file, ThreadPoolExecutor(1) as pool:
        for form, status in zip(forms, (200, 400, 400, 400), strict=True):
            change(form)
            assert send().status_code == status
        assert out.read_bytes() == good
        pool.submit(churn)
        try:
            assert {send().status_code for _ in range(100)} <= {200, 400}
        finally:
            stop.set()
    assert server.worker_pids("text") == before
