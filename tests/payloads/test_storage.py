"""Capture files and the spool, as stored data."""

import contextlib
import json
import os
import resource
import shutil
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.core.tensors import ITEM_BYTES, Tensor, pack_strings, to_array
from edge.payloads.messages import Call, Tally
from edge.payloads.records import NewerFormat, from_line, to_line
from edge.payloads.segments import FolderInUse, Segments
from edge.payloads.sinks import FileSink
from edge.payloads.spool import Spool, is_left_unsent
from edge.payloads.uri import read_uris
from tests.payloads.watching import FIXTURES, captured


def call_with(*inputs, pair_id="a-1"):
    return Call(pair_id, "model", "1", "hash", "infer", "OK", "", 1.5, 2.5, {}, "", "", [], list(inputs), [])


@st.composite
def tensors(draw):
    datatype = draw(st.sampled_from(sorted(ITEM_BYTES)))
    shape = draw(st.sampled_from([(), (0,), (1,), (2, 3), (3, 0)]))
    count = int(np.prod(shape))
    if datatype == "BYTES":
        strings = st.binary(max_size=8) | st.text(max_size=8).map(str.encode)
        data = pack_strings(draw(st.lists(strings, min_size=count, max_size=count)))
    else:
        data = draw(st.binary(min_size=count * ITEM_BYTES[datatype], max_size=count * ITEM_BYTES[datatype]))
    return Tensor("x", datatype, shape, bytes(byte & 1 for byte in data) if datatype == "BOOL" else data)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(tensors())
def test_a_line_is_standard_json_and_keeps_every_bit(tensor):
    line = to_line(call_with(tensor))
    json.loads(line, parse_constant=pytest.fail)
    assert line.count(b"\n") == 1
    assert from_line(line) == call_with(tensor)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -0.0, 1e-45])
def test_odd_floats_keep_every_bit(value):
    call = call_with(Tensor("x", "FP32", (1,), np.float32(value).tobytes()))
    json.loads(to_line(call), parse_constant=pytest.fail)
    assert from_line(to_line(call)) == call


@pytest.mark.parametrize(
    "change",
    [(b"[2]", b"[99999999999]"), (b"[2]", b"[-2]"), (b'"data"', b'"other"'), (b"[7,8]", b"[7,800]"), (b"}\n", b"")],
)
def test_a_damaged_line_is_refused(change):
    with pytest.raises(ValueError):
        from_line(to_line(call_with(Tensor("x", "UINT8", (2,), b"\7\10"))).replace(*change))


def test_a_capture_of_format_1_opens():
    (path,) = (FIXTURES / "capture-1").iterdir()
    *lines, torn = path.read_bytes().split(b"\n")
    plain, with_nan, classified, malformed = map(from_line, lines)
    assert torn
    assert (plain.model, plain.version, plain.method, plain.status) == ("half_plus_two", "1", "infer", "OK")
    assert (plain.request_id, plain.requested_version, plain.headers) == ("first", "1", {"x-site": "dock"})
    assert (to_array(plain.inputs[0]).tolist(), to_array(plain.outputs[0]).tolist()) == ([1, 2], [2.5, 3])
    np.testing.assert_equal(to_array(with_nan.inputs[0]), [np.nan, 4])
    assert classified.requested_outputs[0].classification == 1
    assert (malformed.status, malformed.inputs) == ("INVALID_ARGUMENT", [])
    assert "malformed JSON" in malformed.error


class Reports(list):
    tell = warn = list.append


def store(sink, numbers, at_once=1):
    """Returns how many were taken together with others."""
    calls, together = [call_with(pair_id=str(number)) for number in numbers], 0
    for start in range(0, len(calls), at_once):
        delivery = calls[start : start + at_once]
        if sink.take_together(delivery):
            together += len(delivery)
        else:
            for call in delivery:
                sink.take(call)
    sink.flush()
    return together


@pytest.mark.parametrize("at_once", [1, 2, 100])
def test_a_capture_keeps_the_newest_calls_under_its_cap_across_restarts(tmp_path, at_once):
    (tmp_path / "mine.jsonl").write_bytes(bytes(50_000))
    (spec,) = read_uris([f"file://{tmp_path}?max_bytes=8000"], "")
    for start in (0, 100):
        sink = FileSink(spec, reports := Reports())
        assert bool(store(sink, range(start, start + 100), at_once)) == (at_once < 100)
        sink.take(call_with(Tensor("x", "UINT8", (9000,), bytes(9000))))
        sink.close()
        assert reports == [Tally(dropped=1)]
        sizes = [path.stat().st_size for path in tmp_path.glob("payloads-*")]
        assert 6500 < sum(sizes) <= 8000
        assert max(sizes) < 1000 + len(to_line(call_with(pair_id="100")))
    kept = [int(call["id"]) for call in captured(tmp_path)]
    assert kept == list(range(200 - len(kept), 200))
    assert (tmp_path / "mine.jsonl").stat().st_size == 50_000


def test_a_capture_waits_for_the_disk_at_a_sync_and_not_at_a_flush(tmp_path, monkeypatch):
    synced, sink = [], FileSink(read_uris([f"file://{tmp_path}"], "")[0], Reports())
    monkeypatch.setattr(os, "fdatasync", lambda fd: synced.append(os.fstat(fd).st_size))
    store(sink, [100])
    assert not synced
    sink.sync()
    assert synced == [len(to_line(call_with()))]
    sink.close()


def test_a_capture_goes_on_after_its_folder_is_taken_away(tmp_path):
    sink = FileSink(read_uris([f"file://{tmp_path}/in"], "")[0], Reports())
    store(sink, [1])
    shutil.rmtree(tmp_path / "in")
    store(sink, [2])
    assert [call["id"] for call in captured(tmp_path / "in")] == ["2"]
    with pytest.raises(FolderInUse):
        Segments(str(tmp_path / "in"), 8000)
    sink.close()


@contextlib.contextmanager
def files_limited_to(size_bytes):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_calls_that_do_not_all_fit_the_disk_are_stored_once_as_far_as_they_do(tmp_path):
    sink = FileSink(read_uris([f"file://{tmp_path}"], "")[0], Reports())
    with files_limited_to(len(to_line(call_with())) * 5 // 2), pytest.raises(OSError, match="too large"):
        store(sink, range(4), at_once=4)
    sink.close()
    assert [call["id"] for call in captured(tmp_path)] == ["0", "1"]


def test_a_write_that_fails_halfway_leaves_no_torn_line(tmp_path):
    segments = Segments(str(tmp_path), 80_000)
    segments.append(b'"one"\n')
    with files_limited_to(10), pytest.raises(OSError, match="too large"):
        segments.append(b'"a longer line"\n')
    segments.append(b'"two"\n')
    segments.close()
    assert captured(tmp_path) == ["one", "two"]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from(["take", "take", "reopen", 10, 300, 4000]), max_size=30))
def test_a_spool_is_a_bounded_queue(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("spool")
    spool, waiting = Spool(str(folder), 4096), []
    for number, step in enumerate(steps):
        if step == "reopen":
            spool.close()
            spool = Spool(str(folder), 4096)
        elif step == "take":
            if found := spool.oldest():
                assert [found[0], *spool.after(found[1])] == waiting
                spool.mark_done(found[1])
            assert bool(found) == bool(waiting and waiting.pop(0))
        elif spool.add(line := b"%*d\n" % (step, number)):
            waiting.append(line)
        else:
            assert waiting
        assert spool.waiting_bytes == sum(map(len, waiting))
        assert sum(path.stat().st_size for path in folder.glob("*.jsonl")) <= 4096
    spool.close()


def test_a_spool_is_left_unsent_only_with_calls_to_send_and_nobody_to_send_them(tmp_path):
    spool = Spool(str(tmp_path / "live"), 4096)
    spool.add(b"1\n")
    assert not is_left_unsent(tmp_path / "live")
    assert is_left_unsent(shutil.copytree(tmp_path / "live", tmp_path / "killed before sending"))
    spool.mark_done(spool.oldest()[1])
    assert not is_left_unsent(shutil.copytree(tmp_path / "live", tmp_path / "killed after sending"))
    assert not is_left_unsent(tmp_path / "live" / "cursor.json")
    spool.close()


def test_a_damaged_cursor_repeats_calls_and_a_newer_spool_is_left_alone(tmp_path):
    folder = shutil.copytree(FIXTURES / "spool-1", tmp_path / "spool")
    (folder / "cursor.json").write_bytes(b"\xff" * 300)
    spool = Spool(str(folder), 80_000)
    assert from_line(spool.oldest()[0]).request_id == "first"
    spool.close()
    (folder / "cursor.json").write_text('{"format": 2}')
    with pytest.raises(NewerFormat):
        Spool(str(folder), 80_000)
    assert (folder / "cursor.json").read_text() == '{"format": 2}'
