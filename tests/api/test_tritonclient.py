"""Each of tritonclient's four clients, against one server."""

import asyncio
import contextlib
import inspect
import queue

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from edge import __version__
from tests.support import graphs
from tests.support.model_folders import write
from tests.support.server import Server

FLAVOURS = {
    "http": tritonclient.http,
    "http.aio": tritonclient.http.aio,
    "grpc": tritonclient.grpc,
    "grpc.aio": tritonclient.grpc.aio,
}
# ONNX Runtime cannot run BYTES and BF16 in one model.
DATATYPES = {"most": [datatype for datatype in graphs.ELEMENT_TYPES if datatype != "BF16"], "brain": ["BF16"]}
SCORES = np.array([[0.1, 0.7, 0.2], [3, 1, 2]], np.float32)
SCORES_CONFIG = """
max_batch_size: 8
input {name: "x" data_type: TYPE_FP32 dims: 3}
output {name: "y" data_type: TYPE_FP32 dims: 3 label_filename: "labels.txt"}
"""


def echo(datatypes):
    """Each input comes back as the output of its name in lower case."""
    nodes = [graphs.node("Identity", [name], [name.lower()]) for name in datatypes]
    inputs, outputs = ([graphs.value(case(name), ("n", "m"), name) for name in datatypes] for case in (str, str.lower))
    return graphs.build(nodes, inputs, outputs)


def extremes(datatype):
    if datatype == "BYTES":
        return np.array([[b"", "é模🙂".encode()], [b'"a\\\n', b"x" * 300]], object)
    dtype = np.dtype(triton_to_np_dtype(datatype))
    if datatype == "BOOL":
        return np.array([[True, False], [False, True]])
    if "INT" in datatype:
        return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max], [0, 1]], dtype)
    return np.array([[0.1, -1.5], [np.inf, np.nan]]).astype(dtype)


def assert_same(result, datatype):
    found, expected = result.as_numpy(datatype.lower()), extremes(datatype)
    if datatype == "BYTES":
        texts = [[each.encode() if isinstance(each, str) else each for each in row] for row in found]
        assert texts == expected.tolist()
    else:
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


class Client:
    """Gives the four the same blocking calls, whose results are dicts where gRPC's would be messages."""

    def __init__(self, flavour, server, runner):
        self.module, self.is_grpc, self._runner = FLAVOURS[flavour], "grpc" in flavour, runner

        async def create():
            return self.module.InferenceServerClient(server.grpc_address if self.is_grpc else server.address)

        self.inner = runner.run(create())

    def __getattr__(self, name):
        method = getattr(self.inner, name)

        def call(*arguments, **options):
            if "as_json" in inspect.signature(method).parameters:
                options["as_json"] = True
            result = method(*arguments, **options)
            return self._runner.run(result) if inspect.iscoroutine(result) else result

        return call

    def tensor(self, name, datatype, array, **options):
        tensor = self.module.InferInput(name, list(array.shape), datatype)
        tensor.set_data_from_numpy(array, **options)
        return tensor

    def tensors(self, model):
        return [self.tensor(datatype, datatype, extremes(datatype)) for datatype in DATATYPES.get(model, ())]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, datatypes in DATATYPES.items():
        graphs.save(echo(datatypes), root / name / "1" / "model.onnx")
    for name in ("scores", "held"):
        graphs.save(graphs.identity(shape=("n", 3)), root / name / "1" / "model.onnx")
    write(root / "scores" / "config.pbtxt", SCORES_CONFIG)
    write(root / "scores" / "labels.txt", "cat\ndog\nbird\n")
    write(root / "held" / "model-config.yaml", "batchSize: 64\nmaxBatchDelay: 600000\nclientTimeoutInMills: 0")
    with Server(root, "--id", "box-7") as running:
        yield running


@pytest.fixture
def runner():
    with asyncio.Runner() as opened:
        yield opened


@pytest.fixture(params=FLAVOURS)
def client(request, server, runner):
    with contextlib.closing(Client(request.param, server, runner)) as opened:
        yield opened


@pytest.mark.parametrize("model", DATATYPES)
def test_every_datatype_comes_back_bit_for_bit(client, model):
    result = client.infer(model, client.tensors(model))
    for datatype in DATATYPES[model]:
        assert_same(result, datatype)


@pytest.mark.parametrize("client", ["http", "http.aio"], indirect=True)
def test_every_datatype_that_the_client_can_write_as_json_comes_back(client):
    binary = {datatype: datatype == "FP16" for datatype in DATATYPES["most"]}
    inputs = [client.tensor(each, each, extremes(each), binary_data=binary[each]) for each in binary]
    outputs = [client.module.InferRequestedOutput(each.lower(), binary_data=binary[each]) for each in binary]
    result = client.infer("most", inputs, outputs=outputs)
    for datatype in binary:
        assert ("data" in result.get_output(datatype.lower())) != binary[datatype]
        assert_same(result, datatype)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_calls_are_answered(client, algorithm):
    names = (
        ["compression_algorithm"]
        if client.is_grpc
        else [f"{way}_compression_algorithm" for way in ("request", "response")]
    )
    x = np.tile(SCORES, (500, 1))
    result = client.infer("scores", [client.tensor("x", "FP32", x)], **dict.fromkeys(names, algorithm))
    assert np.array_equal(result.as_numpy("y"), x)


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("scores", "1")
    assert not client.is_model_ready("nope") and not client.is_model_ready("scores", "9")
    about = client.get_server_metadata()
    assert (about["name"], about["version"]) == ("box-7", __version__)
    metadata = client.get_model_metadata("most")
    assert (metadata["versions"], metadata["platform"]) == (["1"], "onnxruntime_onnx")
    assert [(each["datatype"], list(map(int, each["shape"]))) for each in metadata["inputs"]] == [
        (datatype, [-1, -1]) for datatype in DATATYPES["most"]
    ]
    config = client.get_model_config("scores")
    assert config.get("config", config)["max_batch_size"] == 8
    index = client.get_model_repository_index()
    assert {"name": "scores", "version": "1", "state": "READY"} in (index["models"] if client.is_grpc else index)
    for call in (client.get_model_metadata, client.get_model_config, client.get_inference_statistics):
        with pytest.raises(InferenceServerException, match="Request for unknown model: 'nope' is not found"):
            call("nope")


def test_statistics_count_rows_and_runs(client):
    def counts():
        (found,) = client.get_inference_statistics("scores")["model_stats"]
        success = found["inference_stats"]["success"]
        return np.array(
            [found.get("inference_count", 0), found.get("execution_count", 0), success.get("count", 0)], int
        )

    before = counts()
    client.infer("scores", [client.tensor("x", "FP32", SCORES)])
    assert (counts() - before).tolist() == [2, 1, 1]


def test_classification_gives_the_top_classes_with_their_labels(client):
    outputs = [client.module.InferRequestedOutput("y", class_count=2)]
    result = client.infer("scores", [client.tensor("x", "FP32", SCORES)], outputs=outputs)
    assert result.as_numpy("y").tolist() == [
        [b"0.700000:1:dog", b"0.200000:2:bird"],
        [b"3.000000:0:cat", b"2.000000:2:bird"],
    ]


def test_a_timeout_ends_the_wait_in_the_queue(client):
    with pytest.raises(InferenceServerException, match="Request timeout expired") as raised:
        client.infer("held", [client.tensor("x", "FP32", SCORES)], timeout=20_000)
    assert raised.value.status() in ("503", "StatusCode.UNAVAILABLE")


def test_a_priority_and_parameters_of_the_callers_own_are_accepted(client):
    parameters = {"text": "a", "number": 3, "flag": True}
    result = client.infer("scores", [client.tensor("x", "FP32", SCORES)], priority=1, parameters=parameters)
    assert np.array_equal(result.as_numpy("y"), SCORES)


def test_what_is_not_supported_is_refused_by_name(client):
    shared = client.module.InferInput("x", [2, 3], "FP32")
    shared.set_shared_memory("region", 24)
    assert not client.get_system_shared_memory_status()
    for name, call in [
        ("system_shared_memory", lambda: client.register_system_shared_memory("region", "/key", 24)),
        ("cuda_shared_memory", client.unregister_cuda_shared_memory),
        ("logging", client.get_log_settings),
        ("shared_memory_region", lambda: client.infer("scores", [shared])),
    ]:
        with pytest.raises(InferenceServerException, match=name) as raised:
            call()
        assert raised.value.status() in ("501", "StatusCode.UNIMPLEMENTED")


def assert_stream_carried_on(replies):
    (_, error), *answers = replies
    assert "Request for unknown model: 'nope'" in str(error)
    for (result, _), (model, datatypes) in zip(answers, DATATYPES.items(), strict=True):
        assert result.get_response().id == model
        for datatype in datatypes:
            assert_same(result, datatype)


@pytest.mark.parametrize("client", ["grpc"], indirect=True)
def test_a_callback_stream_outlives_an_unknown_model(client):
    replies = queue.SimpleQueue()
    client.start_stream(lambda result, error: replies.put((result, error)))
    for model in ("nope", *DATATYPES):
        client.async_stream_infer(model, client.tensors(model), request_id=model, enable_empty_final_response=True)
    assert_stream_carried_on([replies.get(timeout=60) for _ in range(3)])
    client.stop_stream()


@pytest.mark.parametrize("client", ["grpc.aio"], indirect=True)
def test_an_asyncio_stream_outlives_an_unknown_model(client, runner):
    async def requests():
        for model in ("nope", *DATATYPES):
            yield {"model_name": model, "inputs": client.tensors(model), "request_id": model}

    async def replies():
        return [reply async for reply in client.inner.stream_infer(requests())]

    assert_stream_carried_on(runner.run(replies()))
