"""The loop of a processor's process, over a real socket and a real row of the state table."""

import os
import queue
import socket
import threading
import time

import pytest

from edge._native.state_table import ROW_BYTES, Row
from edge.ipc.parent import FRAME_LENGTH, Parent
from edge.ipc.slot import create_memory
from edge.payloads import host, messages
from edge.payloads.messages import Call, Delivery
from edge.payloads.sinks import Front, Sink


class Noting(Sink):
    def __init__(self):
        self.steps = queue.Queue()

    def take(self, call):
        self.steps.put(f"take {call.id}")

    def take_together(self, calls):
        return len(calls) > 2

    def flush(self):
        self.steps.put("flush")

    def sync(self):
        self.steps.put("sync")

    def close(self):
        pass

    def next_steps(self, count):
        return [self.steps.get(timeout=30) for _ in range(count)]


@pytest.fixture
def hosted():
    sink, table_fd, (ours, theirs) = Noting(), create_memory("table", ROW_BYTES), socket.socketpair()
    parent, front = Parent(theirs.fileno(), Row(table_fd, 0), ()), Parent(ours.fileno(), Row(table_fd, 0), ())
    thread = threading.Thread(target=host._serve, args=(sink, parent, Front(parent)))
    thread.start()

    def deliver(*deliveries):
        """In one write, so that the loop finds no pause between them."""
        encoded = [messages.encode(Delivery([call(each) for each in ids], flush=True)) for ids in deliveries]
        ours.sendall(b"".join(FRAME_LENGTH.pack(len(each)) + each for each in encoded))
        assert [messages.decode_report(front.receive()) for _ in deliveries] == [messages.Taken()] * len(deliveries)

    yield sink, deliver, parent.row
    ours.close()
    thread.join()
    theirs.close()
    os.close(table_fd)


def call(pair_id):
    return Call(pair_id, "model", "1", "hash", "infer", "OK", "", 1.5, 2.5, {}, "", "", [], [], [])


def test_one_sync_follows_several_flushes_although_nothing_more_comes(hosted, monkeypatch):
    sink, deliver, _ = hosted
    monkeypatch.setattr(host, "monotonic", lambda: 0.0)
    deliver("a", "b")
    assert sink.next_steps(5) == ["take a", "flush", "take b", "flush", "sync"]


def test_the_sync_waits_for_its_time(hosted):
    sink, deliver, _ = hosted
    began = time.monotonic()
    deliver("")
    assert sink.next_steps(2) == ["flush", "sync"]
    assert time.monotonic() - began >= 1


def test_steady_deliveries_do_not_put_off_the_sync(hosted, monkeypatch):
    sink, deliver, _ = hosted
    monkeypatch.setattr(host, "monotonic", lambda: 0.3 * sink.steps.qsize())
    deliver("", "", "", "", "", "", "")
    assert sink.next_steps(7) == ["flush"] * 5 + ["sync", "flush"]


def test_calls_taken_together_are_counted_and_not_taken_again(hosted):
    sink, deliver, row = hosted
    deliver("abc")
    assert (sink.next_steps(1), row.runs_begun) == (["flush"], 4)
