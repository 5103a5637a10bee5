"""A graph with two heads, and callers who want only the one that accepts their input."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.graphs import two_heads
from tests.support.puppets import add_model
from tests.support.server import Server, outputs_of, tensor


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    # Edge refuses the first one's index itself, and ONNX Runtime the second one's.
    for name in ("x", "positive"):
        add_model(repository, name, two_heads(name), batchSize=3, maxBatchDelay=50)
    with Server(repository, "--no-allow-grpc") as server:
        yield server


def ask(server, model, index, *outputs):
    body = {"inputs": [tensor("x", np.array([index]))], "outputs": [{"name": name} for name in outputs]}
    return server.client.post(f"/v2/models/{model}/infer", json=body)


@pytest.mark.parametrize("model", ["x", "positive"])
def test_only_a_caller_who_wants_the_head_that_refuses_is_refused(server, model):
    cases = [(55, "negated"), (3, "row"), (56, "row"), (57, "negated", "row"), (4, "negated"), (58, "negated")]
    with ThreadPoolExecutor(len(cases)) as threads:
        replies = list(threads.map(lambda case: ask(server, model, *case), cases))
    assert [reply.status_code for reply in replies] == [200, 200, 400, 400, 200, 200]
    answers = [{name: x.tolist() for name, x in outputs_of(replies[index]).items()} for index in (0, 1, 4, 5)]
    assert answers == [{"negated": [-55]}, {"row": [[12, 13, 14, 15]]}, {"negated": [-4]}, {"negated": [-58]}]


def test_a_connection_may_go_back_and_forth_between_the_two(server):
    for index in (1, 2, 3, 4, 55, 56, 57, 58, 5, 6):
        assert outputs_of(ask(server, "positive", index, "negated"))["negated"].tolist() == [-index]
