"""Fuzzes the HTTP/2 core with frames, and with a handler that does anything that it may at any event."""

import itertools

from harness import fuzz

from edge._native.http2 import Session, load_library
from tests.support import http2_frames as h2

BLOCK = h2.header_block("/a/b")
ACTS = [
    lambda stream: stream.pause(),
    lambda stream: stream.resume(),
    lambda stream: stream.send([b"small", b""]),
    lambda stream: stream.send([bytes(40_000)]),
    lambda stream: stream.send_head(),
    lambda stream: stream.finish(b"0"),
    lambda stream: stream.abort(b"4", b"late"),
    lambda stream: stream.stop_reading(),
]


class Handler:
    """Checks that the messages are those that were sent, and that no event follows the last."""

    def __init__(self, stream, choices, sent):
        self.stream, self.choices, self.sent = stream, choices, sent
        self.at, self.size_bytes, self.is_closed = 0, None, False

    def act(self):
        assert not self.is_closed
        if (choice := next(self.choices) % 32) < len(ACTS):
            ACTS[choice](self.stream)

    def on_prefix(self, size_bytes):
        if self.sent is not None:
            assert size_bytes == int.from_bytes(self.sent[self.at + 1 : self.at + 5])
        self.at += 5 + size_bytes
        self.size_bytes = size_bytes
        self.act()
        return size_bytes < 1000 and next(self.choices) % 2

    def on_partial(self, size_bytes):
        if next(self.choices) == 255:
            self.stream.skip_message()
        self.act()

    def on_message(self, message, flags):
        assert len(message) == self.size_bytes
        assert self.sent is None or message == self.sent[self.at - len(message) : self.at]
        self.act()

    def on_end(self, is_cut_off):
        assert self.sent is None or is_cut_off == (self.at != len(self.sent))
        self.act()

    def on_sent(self):
        self.act()

    def on_close(self):
        self.act()
        self.is_closed = True


def one_input(data):
    """After 8 choices for the handlers come steps: a kind, a length and that many bytes."""
    choices, handlers, sent, stream_id = itertools.cycle(data[:8] or b"\xff"), [], bytearray(), -1
    is_orderly = True

    def on_call(stream):
        stream.handler = Handler(stream, choices, sent if is_orderly else None)
        handlers.append(stream.handler)
        stream.handler.act()

    session = Session(on_call, lambda: None)

    def give(frames):
        session.receive(bytearray(frames), len(frames))

    give(h2.PREFACE + h2.frame(h2.SETTINGS, 0, 0))
    rest, has_ended = data[8:], False
    while len(rest) >= 2:
        kind, payload, rest = rest[0] % 9, rest[2 : 2 + rest[1]], rest[2 + rest[1] :]
        if kind == 0:
            sent, stream_id, has_ended = bytearray(), stream_id + 2, False
            give(h2.frame(h2.HEADERS, h2.END_HEADERS, stream_id, BLOCK))
        elif kind <= 3 and stream_id > 0 and not has_ended:
            sent += (payload := h2.message(payload) if kind == 1 else payload)
            has_ended = kind == 3
            give(h2.frame(h2.DATA, has_ended, stream_id, payload))
        elif kind == 4:
            session.start_turn()
            list(h2.split_frames(b"".join(session.take_output())))
        elif kind == 5 and handlers:
            ACTS[len(payload) % len(ACTS)](handlers[sum(payload) % len(handlers)].stream)
        elif kind >= 6:
            is_orderly = False
            for handler in handlers:
                handler.sent = None
            head = payload[:3].ljust(3)
            give(payload if kind == 6 else h2.frame(head[0] % 10, head[1], head[2] % 8, payload[3:]))
    session.take_output()
    session.close()
    assert all(handler.is_closed for handler in handlers)


if __name__ == "__main__":
    assert load_library(h2.LIBRARY)
    steps = b"\0\0\1\3abc\4\0\2\4\0\0\0\0\2\2\2a\5\1a\3\1b\4\0\7\7\3\0\1\0\0\0\10\4\0"
    fuzz(one_input, [bytes([first, *[31] * 7]) + steps for first in range(9)])
