import re
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

from tests.support import graphs
from tests.support.puppets import add_model, worker_of
from tests.support.server import Server, outputs_of

MIB = 1 << 20
WIDTH = MIB // 4
PADDING = {"buckets": [512], "inputs": {"ids": {}, "mask": {}}, "outputs": {"tokens": {}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    expand, size = [make_node("Expand", ["x", "size"], ["y"])], graphs.value("size", [1], "INT64")
    add_model(repository, "fill", graphs.build(expand, [size], [graphs.value("y", ["n"])], x=[0.5]))
    wide = graphs.build(expand, [graphs.value("x", ["n", 1])], [graphs.value("y", ["n", WIDTH])], size=[1, WIDTH])
    add_model(repository, "wide", wide, batchSize=2)
    add_model(repository, "padded", graphs.text_encoder(), padding=PADDING)
    with Server(repository, "--no-allow-grpc") as server:
        yield server


@pytest.fixture(autouse=True)
def front_stays_small(server):
    yield
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 < 300 * MIB


def test_a_small_request_for_a_huge_output_is_refused_and_costs_no_worker(server):
    worker = worker_of(server, "fill")
    response = server.infer("fill", size=np.array([512 * MIB // 4 + 1]))
    assert response.status_code == 400 and "limit of 512 MiB" in response.text
    assert outputs_of(server.infer("fill", size=np.array([2])))["y"].tolist() == [0.5, 0.5]
    assert worker_of(server, "fill") == worker


def test_the_limit_holds_for_a_request_that_is_split(server):
    response = server.infer("wide", x=np.ones((513, 1), np.float32))
    assert response.status_code == 400 and "send fewer rows" in response.text
    assert outputs_of(server.infer("wide", x=np.ones((3, 1), np.float32)))["y"].shape == (3, WIDTH)


def test_many_short_rows_are_not_multiplied_by_padding(server):
    ones = np.ones((50_000, 1), np.int64)
    many = outputs_of(server.infer("padded", ids=ones, mask=ones))
    one = outputs_of(server.infer("padded", ids=ones[:1], mask=ones[:1]))
    assert many["tokens"].shape == (50_000, 1, 4)
    np.testing.assert_allclose(many["pooled"][-1], one["pooled"][0])
