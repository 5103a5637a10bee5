"""The HTTP/2 core, driven with frames and no socket."""

import random
import re
import subprocess
from pathlib import Path

import pytest

from edge._native.http2 import MAX_HEADER_BYTES, MAX_RESETS, MAX_STREAMS, STEPS_PER_TURN, Session, load_library
from tests.support import http2_frames as h2

NATIVE = Path(__file__).parents[2] / "native"
ENHANCE_YOUR_CALM = 11


class Recorder:
    def __init__(self, stream):
        self.stream, self.events, self.partial_bytes = stream, [], 0
        self.sets_aside, self.pauses, self.limit_bytes = True, False, 1 << 30

    def on_prefix(self, size_bytes):
        if size_bytes > self.limit_bytes:
            self.stream.finish(b"8", b"too large")
        return self.sets_aside

    def on_partial(self, size_bytes):
        self.partial_bytes = size_bytes

    def on_message(self, message, flags):
        self.events.append(message)
        if self.pauses:
            self.stream.pause()

    def on_end(self, is_cut_off):
        self.events.append("cut off" if is_cut_off else "end")

    def on_sent(self):
        pass

    def on_close(self):
        self.events.append("close")


class Caller:
    def __init__(self):
        assert load_library(h2.LIBRARY)
        self.calls, self.requests_for_output, self._id, self._headers = [], 0, -1, h2.HeaderReader()
        self.session = Session(self._on_call, self._on_output)
        self.give(h2.PREFACE + h2.frame(h2.SETTINGS, 0, 0))
        self.greeting = self.take()
        self.give(h2.frame(h2.SETTINGS, h2.ACK, 0))

    def give(self, data):
        self.session.start_turn()
        self.session.receive(bytearray(data + b"unused"), len(data))

    def open(self, headers=None):
        self._id += 2
        self.give(h2.frame(h2.HEADERS, h2.END_HEADERS, self._id, h2.header_block("/a/b", headers)))
        return self.calls[-1]

    def send(self, data, flags=0):
        self.give(h2.frame(h2.DATA, flags, self._id, data))

    def take(self):
        frames = h2.split_frames(b"".join(self.session.take_output()))
        return [(kind, self._headers.read(body) if kind == h2.HEADERS else body) for kind, _, _, body in frames]

    def goodbye_code(self):
        (body,) = [body for kind, body in self.take() if kind == h2.GOAWAY]
        assert self.session.is_over
        return int.from_bytes(body[4:8])

    def _on_call(self, stream):
        stream.handler = Recorder(stream)
        self.calls.append(stream.handler)

    def _on_output(self):
        self.requests_for_output += 1


@pytest.fixture
def caller():
    return Caller()


@pytest.mark.skipif(not Path("/usr/include/nghttp2/nghttp2.h").exists(), reason="needs libnghttp2-dev")
def test_the_declarations_are_those_of_the_real_headers(tmp_path):
    own = (NATIVE / "nghttp2_api.h").read_text().partition("#ifndef NGHTTP2_H")[2].partition("#endif")[0]
    numbers, types = re.findall(r"(NGHTTP2_\w+) =", own), []
    for name, body in re.findall(r"(?:struct|union) (\w+) \{(.*?)\}", own):
        numbers += [] if name == "nghttp2_frame" else [f"sizeof({name})"]
        numbers += [f"offsetof({name}, {member})" for member in re.findall(r"(\w+);", body)]
        types += [f"{name}::{member}" for member in re.findall(r"(\w+);", body)]
    assert len(numbers) > 30
    source = """
#include <cstddef>
#include <cstdio>
#include <type_traits>
#include <typeinfo>
#include "nghttp2_api.h"
#ifdef NGHTTP2_H
#define SAME(result, name, ...) static_assert(std::is_same_v<decltype(h2::name), decltype(&nghttp2_##name)>, #name);
H2_FUNCTIONS(SAME)
H2_OPTIONAL_FUNCTIONS(SAME)
#endif
int main() {
"""
    source += "".join(f'printf("{each} %ld\\n", long({each}));\n' for each in numbers)
    source += "".join(f"puts(typeid(decltype({each})).name());\n" for each in types)
    (tmp_path / "check.cpp").write_text(source + "}")

    def run(*flags):
        subprocess.run(["g++", "-std=c++17", f"-I{NATIVE}", *flags, "check.cpp"], cwd=tmp_path, check=True)
        return subprocess.check_output([tmp_path / "a.out"], text=True).splitlines()

    assert run() == run("-include", "nghttp2/nghttp2.h")


@pytest.mark.parametrize("sets_aside", [True, False])
def test_messages_are_whole_however_frames_cut_them(caller, sets_aside):
    rng, call = random.Random(1), caller.open({"x-request-id": "7"})
    call.sets_aside = sets_aside
    messages = [rng.randbytes(rng.choice([0, 1, 5, 300, 70_000])) for _ in range(60)]
    data = b"".join(map(h2.message, messages))
    while data:
        size_bytes = rng.choice([1, 3, 200, 100_000])
        caller.send(data[:size_bytes])
        data = data[size_bytes:]
    caller.send(b"", h2.END_STREAM)
    assert call.events == [*messages, "end"] and bool(call.partial_bytes) != sets_aside
    assert (call.stream.headers[b":path"], call.stream.headers[b"x-request-id"]) == (b"/a/b", b"7")


@pytest.mark.parametrize("size_bytes", [2, 5, 7])
def test_input_that_ends_within_a_message_is_cut_off(caller, size_bytes):
    call = caller.open()
    caller.send(h2.message(b"abc")[:size_bytes], h2.END_STREAM)
    assert call.events == ["cut off"]


def test_the_replies_to_many_calls_are_one_piece_of_output(caller):
    calls = [caller.open() for _ in range(20)]
    before = caller.requests_for_output
    for call in calls:
        call.stream.send([b"a", b"b"])
        call.stream.finish(b"0")
    assert caller.requests_for_output == before + 1
    (piece,) = caller.session.take_output()
    assert [body for kind, _, _, body in h2.split_frames(piece) if kind == h2.DATA] == [h2.message(b"ab")] * 20
    assert all(call.events == ["close"] for call in calls)


def test_a_message_is_refused_from_its_prefix_and_the_caller_is_told_to_stop(caller):
    call = caller.open()
    call.limit_bytes = 10
    caller.send(h2.message(bytes(11)))
    (_, trailers), reset = caller.take()
    assert (trailers[b"grpc-status"], trailers[b"grpc-message"]) == (b"8", b"too large")
    assert reset == (h2.RESET, bytes(4)) and call.events == ["close"]


def test_a_skipped_message_gives_its_start_and_the_next_one_is_read(caller):
    call, data = caller.open(), h2.message(b"abcdef") + h2.message(b"next")
    caller.send(data[:8])
    assert call.stream.skip_message() == b"abc"
    caller.send(data[8:])
    assert call.events == [b"next"]


def test_a_paused_stream_gets_no_message_and_no_window_until_it_resumes(caller):
    call, large = caller.open(), bytes(1_500_000)
    call.pauses = True
    caller.send(h2.message(b"a") + h2.message(large))
    assert call.events == [b"a"] and caller.session.backlog_bytes == len(large) + 5 and caller.take() == []
    call.stream.resume()
    assert [kind for kind, _ in caller.take()] == [h2.WINDOW_UPDATE]
    caller.send(b"", h2.END_STREAM)
    assert call.events == [b"a", large]
    call.stream.resume()
    assert call.events[-1] == "end"


def test_a_backlog_is_read_in_order_one_message_at_a_time(caller):
    call, messages = caller.open(), [b"%05d" % n for n in range(50_000)]
    call.pauses = True
    caller.send(b"".join(map(h2.message, messages)), h2.END_STREAM)
    for left in reversed(range(len(messages))):
        assert caller.session.backlog_bytes == 10 * left
        caller.session.start_turn()
        call.stream.resume()
    assert call.events == [*messages, "end"]


@pytest.mark.parametrize("count", [1, 2, 3, STEPS_PER_TURN - 1, 1000])
def test_a_turn_takes_only_so_many_calls_and_messages_and_later_turns_take_the_rest(caller, count):
    def steps():
        return sum(1 + call.events.count(b"a") for call in caller.calls)

    ids, data = range(1, 2 * (2048 // (count + 1)), 2)[:512], h2.message(b"a") * count
    heads = [h2.frame(h2.HEADERS, h2.END_HEADERS, each, h2.header_block("/a/b")) for each in ids]
    caller.give(
        b"".join(head + h2.frame(h2.DATA, h2.END_STREAM, each, data) for each, head in zip(ids, heads, strict=True))
    )
    turns = 1
    while caller.session.is_turn_spent:
        assert steps() == turns * STEPS_PER_TURN
        caller.session.start_turn()
        turns += 1
    assert turns > 1 and [call.events for call in caller.calls] == [[b"a"] * count + ["end"]] * len(ids)


def test_a_large_reply_is_not_copied_and_waits_for_the_callers_window(caller):
    call, large = caller.open(), random.Random(1).randbytes(3_000_000)
    call.stream.send([large])
    call.stream.finish(b"0")
    pieces = caller.session.take_output()
    assert all(len(piece) < 100 or piece.obj is large for piece in pieces)
    assert call.stream.unsent_bytes == len(large) + 5 - 65535
    for stream in (0, 1):
        caller.give(h2.frame(h2.WINDOW_UPDATE, 0, stream, len(large).to_bytes(4)))
    while not call.events:
        before = caller.requests_for_output
        pieces += caller.session.take_output()
        assert call.events or caller.requests_for_output == before + 1
    frames = h2.split_frames(b"".join(pieces))
    assert b"".join(body for kind, _, _, body in frames if kind == h2.DATA) == h2.message(large)


def test_an_abort_needs_no_window(caller):
    call = caller.open()
    call.stream.send([bytes(100_000)])
    caller.take()
    call.stream.abort(b"4", b"late")
    assert caller.take()[0] == (h2.HEADERS, {b"grpc-status": b"4", b"grpc-message": b"late"})
    assert call.events == ["close"]


def test_a_reset_and_a_lost_connection_each_close_a_call_once(caller):
    first, second = caller.open(), caller.open()
    caller.give(h2.frame(h2.RESET, 0, 1, (8).to_bytes(4)))
    assert (first.events, second.events) == (["close"], [])
    caller.session.close()
    second.stream.send([b"too late"])
    assert first.events == second.events == ["close"] and caller.take() == []


def test_pings_are_answered_and_bytes_that_are_not_http2_end_the_session(caller):
    caller.give(h2.frame(h2.PING, 0, 0, b"12345678"))
    assert caller.take() == [(h2.PING, b"12345678")]
    other = Session(print, lambda: None)
    other.receive(bytearray(b"GET / HTTP/1.1\r\n"), 16)
    assert other.is_over and not other.has_preface


def test_binary_metadata_is_decoded(caller):
    headers = caller.open({"a-bin": "/w", "b-bin": "/w==", "c-bin": "YWJj", "broken-bin": "x"}).stream.headers
    assert list(headers.values())[-4:] == [b"\xff", b"\xff", b"abc", b"x"]


def test_headers_past_the_limit_are_not_kept(caller):
    stream = caller.open({"large": "a" * MAX_HEADER_BYTES}).stream
    assert stream.header_bytes > MAX_HEADER_BYTES and b"large" not in stream.headers
    caller.open({f"name-{n}": "a" * 1000 for n in range(300)})
    assert caller.goodbye_code() == ENHANCE_YOUR_CALM


def test_streams_past_the_limit_are_not_opened(caller):
    for _ in range(MAX_STREAMS + 1):
        caller.open()
    assert len(caller.calls) == MAX_STREAMS and caller.goodbye_code()


def test_too_many_resets_end_the_connection(caller):
    for count in range(MAX_RESETS + 1):
        assert caller.take() == []
        caller.open()
        caller.give(h2.frame(h2.RESET, 0, 2 * count + 1, (8).to_bytes(4)))
    assert caller.goodbye_code() == ENHANCE_YOUR_CALM


def test_a_handlers_exception_reaches_the_owner_and_ends_the_session(caller):
    caller.open().events = None
    with pytest.raises(AttributeError):
        caller.send(h2.message(b"a"))
    assert caller.session.is_over
