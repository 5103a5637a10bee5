"""Which calls a processor's buffer keeps, how it numbers them, and its bounds."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge._native.batcher import Job
from edge._native.call_buffer import CallBuffer
from edge.core.errors import Unavailable
from edge.core.inference import InferRequest
from edge.core.tensors import Tensor
from edge.payloads.messages import Call
from edge.payloads.uri import read_uris
from edge.wire.client import encode_request
from edge.wire.oip import decode_request

PLENTY = 2**40


def buffer_for(uri="file:///unused", most_calls=PLENTY, most_bytes=PLENTY, on_half_full=lambda: None):
    return CallBuffer(Call, read_uris([uri], "")[0], most_calls, most_bytes, "p", None, lambda _: False, on_half_full)


def job(model="model", size_bytes=0, request_id="", method="infer", error=None):
    inputs = [Tensor("x", "UINT8", (size_bytes,), bytes(size_bytes))]
    made = Job(InferRequest(model, "", inputs, request_id, method=method), None, time.monotonic())
    made.error = error
    return made


def calls_in(buffer):
    return buffer.oldest(PLENTY, PLENTY)[0]


@pytest.mark.parametrize("rate", [0, 0.01, 0.5, 1])
@pytest.mark.parametrize("batch_size", [1, 32])
def test_each_place_in_a_batch_is_sampled_at_the_rate(rate, batch_size):
    buffer, batch = buffer_for(f"logger://*?sample={rate}"), [job(request_id=str(n)) for n in range(batch_size)]
    # At 0 and 1 the count must be exact, so more calls would not narrow it.
    calls = 320_000 if 0 < rate < 1 else 3200
    batches, picked = calls // batch_size, []
    for _ in range(batches):
        buffer.observe(batch)
        picked += [int(call.request_id) for call in calls_in(buffer)]
        buffer.release(len(buffer))
    for count, tries in ((len(picked), calls), (picked.count(0), batches), (picked.count(batch_size - 1), batches)):
        # Seven standard deviations.
        assert abs(count - rate * tries) <= 7 * (tries * rate * (1 - rate)) ** 0.5


def test_a_call_has_one_id_whatever_each_processor_selects():
    queries = ("", "?sample=0.5", "?b", "?errors_only=1", "#predictions")
    buffers = [buffer_for(f"logger://*{query}") for query in queries]
    methods, errors = ("infer", "predictions", "infer"), (None, None, None, None, Unavailable("no"))
    jobs = [job("ab"[n % 2], 0, str(n), methods[n % 3], errors[n % 5]) for n in range(300)]
    for start in range(0, 300, 7):
        for buffer in buffers:
            buffer.observe(jobs[start : start + 7])
    every, sampled, *filtered = ({int(call.request_id): call.id for call in calls_in(each)} for each in buffers)
    assert len(set(every.values())) == 300
    assert 0 < len(sampled) < 300
    assert [list(ids) for ids in filtered] == [list(range(*steps)) for steps in ((1, 300, 2), (4, 300, 5), (1, 300, 3))]
    assert all(ids.items() <= every.items() for ids in (sampled, *filtered))


def test_a_call_is_timed_from_its_arrival():
    buffer, before = buffer_for(), time.time()
    buffer.observe([Job(InferRequest("model", "", []), None, time.monotonic() - 100)])
    (call,), spent = calls_in(buffer), time.time() - before
    assert call.response_time == pytest.approx(before, abs=spent + 0.001)
    assert call.request_time == pytest.approx(before - 100, abs=spent + 0.001)


def test_a_refused_call_keeps_only_short_and_valid_text():
    buffer = buffer_for()
    buffer.observe([job("\udcff" * 9000, error=Unavailable("\udcff" * 9000))])
    (call,) = calls_in(buffer)
    assert (call.model, call.status, call.error) == ("?" * 256, "UNAVAILABLE", "?" * 4096)


def test_a_view_counts_as_the_whole_body_once_and_the_logger_keeps_none():
    body, length = encode_request([Tensor(name, "UINT8", (8,), bytes(8)) for name in "ab"], binary=True)
    request = decode_request(b" " * 100_000 + body, b"%d" % (100_000 + length), "model", "")
    files, logger = buffer_for(), buffer_for("logger://*")
    for buffer in (files, logger):
        buffer.observe([Job(request, None, 0)])
    assert 100_000 < files.size_bytes < 105_000
    assert (calls_in(logger)[0].inputs, logger.size_bytes) == ([], 1024)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.lists(st.sampled_from([0, 3000, 30_000, 200_000]), max_size=8) | st.integers(0, 5), max_size=20))
def test_it_is_a_bounded_queue_that_counts_what_it_drops(steps):
    alarms = []
    buffer = buffer_for(most_calls=10, most_bytes=100_000, on_half_full=lambda: alarms.append(True))
    shown = released = 0
    for step in steps:
        before = calls_in(buffer)
        alarms.clear()
        if isinstance(step, int):
            calls, size_bytes = buffer.oldest(step, 20_000)
            assert calls == before[: len(calls)]
            assert bool(step and before) <= len(calls) <= step
            assert size_bytes <= 20_000 or len(calls) == 1
            buffer.release(len(calls))
            released += len(calls)
            assert calls_in(buffer) == before[len(calls) :]
        else:
            buffer.observe([job(size_bytes=size_bytes) for size_bytes in step])
            shown += len(step)
            assert calls_in(buffer)[: len(before)] == before
            is_half_full = len(buffer) >= 5 or buffer.size_bytes >= 50_000
            assert (is_half_full and len(buffer) > len(before)) <= len(alarms) <= (is_half_full and len(before) < 10)
        assert shown == released + len(buffer) + buffer.dropped
        assert len(buffer) <= 10
        assert sum(len(call.inputs[0].data) for call in calls_in(buffer)) <= buffer.size_bytes <= 100_000
        assert buffer.size_bytes == buffer.oldest(PLENTY, PLENTY)[1]


def test_a_call_too_large_to_keep_does_not_shut_out_small_ones():
    buffer = buffer_for(most_bytes=100_000)
    buffer.observe([job(size_bytes=200_000), job(request_id="small")])
    assert ([call.request_id for call in calls_in(buffer)], buffer.dropped) == (["small"], 1)
    with pytest.raises(ValueError, match="cannot release 2 of 1"):
        buffer.release(2)
