"""Decoupled models on gRPC streams."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import grpc_calls
from tests.support import python_models as models
from tests.support.python_models import infer, message

MODELS = ("count", "count_pairs", "ping")
EMPTY_FINAL = {"triton_enable_empty_final_response": True}


def brief(reply):
    """Its id, its first value or its error, and whether it says that it is final."""
    response = reply.infer_response
    value = int(np.frombuffer(response.raw_output_contents[0], np.int32)[0]) if response.outputs else None
    return response.id, reply.error_message or value, response.parameters["triton_final_response"].bool_param


def streamed(server, *requests):
    with grpc_calls.connect(server) as stub:
        return [brief(reply)[1:] for reply in stub.ModelStreamInfer(iter(requests), timeout=60)]


@pytest.mark.parametrize(
    ("count", "ending", "parameters", "expected"),
    [
        (2, models.FLAG_ALONE, {}, [(0, False), (1, False)]),
        (2, models.FLAG_ALONE, EMPTY_FINAL, [(0, False), (1, False), (None, True)]),
        (2, models.FLAG_ON_LAST, EMPTY_FINAL, [(0, False), (1, True)]),
        (0, models.FLAG_ALONE, {}, []),
        (0, models.FLAG_ALONE, EMPTY_FINAL, [(None, True)]),
        (1, models.ERROR_THEN_FLAG, EMPTY_FINAL, [(0, False), ("midway", False), (None, True)]),
    ],
)
def test_responses_and_their_final_flags(server, count, ending, parameters, expected):
    assert streamed(server, message("count", [count, 1, ending], **parameters)) == expected


def test_only_a_stream_may_ask(server):
    assert server.client.get("/v2/models/count/config").json()["model_transaction_policy"] == {"decoupled": True}
    response = infer(server, "count", [1, 1, 0])
    assert response.status_code == 501
    assert "HTTP end point doesn't support models with decoupled transaction policy" in response.text
    with grpc_calls.connect(server) as stub:
        code, text = grpc_calls.failure(stub.ModelInfer, message("count", [1, 1, 0]))
    assert code == "UNIMPLEMENTED"
    assert "ModelInfer RPC doesn't support models with decoupled transaction policy" in text


def test_an_open_request_holds_up_no_other_and_learns_of_its_cancellation(server):
    with grpc_calls.connect(server) as stub, grpc_calls.open_stream(stub) as (send, replies):
        send(message("count", [1, 1, models.UNTIL_CANCELLED], "open"))
        assert brief(next(replies)) == ("open", 0, False)
        send(message("ping", [4], "plain"))
        assert brief(next(replies)) == ("plain", 5, True)
        send(message("count", [1, 1, models.FLAG_ON_LAST], "short"))
        assert brief(next(replies)) == ("short", 0, True)
        assert "ended 1 by 4." not in server.log
    server.wait_for_log("ended 1 by 4.")


def test_a_reader_that_is_behind_holds_its_model_back_and_loses_nothing(server):
    def sent():
        return len(re.findall(r"sent \d+ of 150\.", server.log))

    options = ("grpc.http2.bdp_probe", 0)
    with grpc_calls.connect(server, options) as stub, grpc_calls.open_stream(stub) as (send, replies):
        send(message("count", [150, 1 << 16, models.FLAG_ON_LAST]))
        server.wait_until(lambda: sent() >= 16)
        # In the time that this takes, an unhindered sender would have finished.
        assert len(streamed(server, message("count", [150, 1 << 16, models.FLAG_ALONE]))) == 150
        assert sent() < 150 + 50
        assert [brief(next(replies))[1] for _ in range(150)] == list(range(150))


def test_a_sender_that_is_dropped_ends_its_request(server):
    first, (error, is_final) = streamed(server, message("count", [1, 1, models.NO_FLAG]))
    assert first == (0, False)
    assert "without sending the final flag" in error
    assert is_final


def test_a_request_that_has_had_a_response_is_not_run_again_after_a_crash(server):
    first, (error, is_final) = streamed(server, message("count", [1, 1, models.CRASH]))
    assert (first, error, is_final) == ((0, False), "the model's worker was killed by SIGABRT", True)
    assert streamed(server, message("count", [1, 1, models.FLAG_ON_LAST])) == [(0, True)]


def test_an_exception_after_one_requests_response_does_not_fail_its_batch_mate(server):
    pair = [message("count_pairs", [[1, 1, ending]], str(ending)) for ending in (models.RAISE, models.FLAG_ON_LAST)]
    first, (error, _), last = streamed(server, *pair)
    assert (first, last) == ((0, False), (0, True))
    assert "ValueError: after a response" in error


def test_a_reload_waits_for_the_open_requests_of_the_old_model(server, repository):
    (old,) = server.worker_pids("count")
    with (
        ThreadPoolExecutor(1) as pool,
        grpc_calls.connect(server) as stub,
        grpc_calls.open_stream(stub) as (send, replies),
    ):
        send(message("count", [2, 1, models.UNTIL_CANCELLED]))
        assert [brief(next(replies))[1] for _ in range(2)] == [0, 1]
        (repository / "count/1/note.txt").write_text("changed")
        load = pool.submit(server.client.post, "/v2/repository/models/count/load")
        server.wait_until(lambda: len(server.worker_pids("count")) == 2)
        assert streamed(server, message("count", [1, 1, models.FLAG_ON_LAST])) == [(0, True)]
        assert old in server.worker_pids("count")
    assert load.result().status_code == 200
    assert "ended 2 by 4." in server.log
    server.wait_until(lambda: old not in server.worker_pids("count"))
