"""Both ends of a channel, and the front's link against a worker that the test plays."""

import asyncio
import mmap
import os
import random
import select
import socket
import subprocess
import sys

import pytest

from edge._native.account import Account
from edge._native.batcher import Batcher, Budget, Job
from edge._native.channel import CHANNEL_BYTES, Channel, create_bell
from edge.core.inference import InferRequest
from edge.core.tensors import Tensor, TensorSpec
from edge.ipc.messages import Done, Failed, decode_run, encode
from edge.ipc.slot import create_memory
from edge.serving.link import Link

ANSWER = Done([("y", (1,), 0, 1)], 0.0)
ECHO = """
import sys
from edge._native.channel import Channel
socket_fd, *fds = map(int, sys.argv[1:])
channel = Channel(*fds, is_front=False)
while channel.wait(socket_fd) and (message := channel.take()):
    channel.post(message)
"""


@pytest.fixture
def fds():
    fds = create_memory("channel", CHANNEL_BYTES), create_bell(), create_bell()
    yield fds
    for fd in fds:
        os.close(fd)


@pytest.fixture
def ends(fds):
    return Channel(*fds, is_front=True), Channel(*fds, is_front=False)


def is_rung(channel):
    return bool(select.select([channel.bell], [], [], 0)[0])


def test_two_messages_wait_each_way_and_keep_their_order(ends):
    for turn in range(5):
        messages = [b"a" * (1 + turn), b"b" * 8000]
        for writer, reader in (ends, ends[::-1]):
            assert all(map(writer.post, messages))
            assert writer.take() is None
            assert [reader.take() for _ in range(3)] == [*messages, None]


def test_a_message_that_does_not_fit_keeps_its_turn_until_it_is_skipped(ends):
    front, worker = ends
    assert (front.post(bytes(8001)), front.post(b"next")) == (False, True)
    assert worker.take() == worker.take() == b""
    worker.skip()
    assert worker.take() == b"next"


def test_the_bell_is_rung_only_for_a_side_that_may_be_asleep(ends):
    front, worker = ends
    assert not worker.poll(0, False)
    front.post(b"polled")
    assert (is_rung(worker), worker.poll(60, True), worker.take()) == (False, True, b"polled")
    worker.arm()
    front.post(b"rung")
    assert is_rung(worker)
    worker.clear_bell()
    assert not is_rung(worker)


def test_no_wake_up_is_lost_between_processes_and_a_closed_socket_ends_the_wait(fds):
    front, (ours, theirs) = Channel(*fds, is_front=True), socket.socketpair()
    inherited = [theirs.fileno(), *fds]
    with theirs, subprocess.Popen([sys.executable, "-c", ECHO, *map(str, inherited)], pass_fds=inherited) as echo, ours:
        assert not front.wait(ours.fileno(), 0.00005)
        for number in range(3000):
            front.post(message := b"%d" % number)
            # So that the answer comes at every moment of going to sleep.
            front.poll(number % 30 * 1e-6, False)
            assert front.wait(ours.fileno(), 60)
            assert front.take() == message
    assert echo.returncode == 0


def test_whatever_the_other_side_writes_nothing_is_read_outside_a_box(fds):
    chance, sizes = random.Random(0), set()
    words = [word.to_bytes(4, sys.byteorder) for word in (0, 1, 1, 1, 8000, 8001, 2**31, 2**32 - 1)]
    os.write(fds[2], (2**64 - 2).to_bytes(8, sys.byteorder))
    with mmap.mmap(fds[0], 0) as memory:
        for _ in range(200):
            memory[:] = b"".join(chance.choices(words, k=16)) * (CHANNEL_BYTES // 64)
            front = Channel(*fds, is_front=True)
            assert front.post(b"its bell is full")
            try:
                sizes.add(len(front.take() or b""))
            except ValueError:
                sizes.add("refused")
    assert sizes == {0, 1, 8000, "refused"}


class Linked:
    """A link, the worker's end of its channel, and what the link has reported."""

    def __init__(self):
        self.reports = asyncio.Queue()
        self.link = Link(self._on_answer, self._on_error, Account(1 << 30), lambda _: True)
        self.link.outputs = (TensorSpec("y", "UINT8", (-1,)),)
        self.worker = Channel(*self.link.fds[:3], is_front=False)

    def send(self, is_lone=False):
        batcher = Batcher(Budget(8, 64), Budget(8, 64), 0, ())
        tensors = [Tensor("x", "UINT8", (1,), b"\1")]
        batcher.add(Job(InferRequest("model", "", tensors), None, 0), tensors, False)
        self.link.send(batcher.take(0), float("inf"), is_lone)
        return decode_run(self.worker.take())

    def _on_answer(self, held, report, received):
        self.link.held.remove(held)
        self.reports.put_nowait((held.number, report))

    def _on_error(self, error):
        self.link.close()
        self.reports.put_nowait(error)


def on_a_link(scenario):
    async def play():
        linked = Linked()
        try:
            await asyncio.wait_for(scenario(linked), 60)
        finally:
            linked.link.close()

    asyncio.run(play())


@pytest.mark.parametrize("long_one", [0, 1])
def test_an_answer_on_the_socket_is_taken_in_its_turn(long_one):
    async def scenario(linked):
        answers = [ANSWER, ANSWER]
        answers[long_one] = Failed("rejected", "long" * 3000)
        assert [linked.send().lane, linked.send().lane] == [0, 1]
        assert [linked.worker.post(encode(answer)) for answer in answers].index(False) == long_one
        linked.link.receive(encode(answers[long_one]))
        assert [linked.reports.get_nowait() for _ in answers] == list(enumerate(answers, 1))

    on_a_link(scenario)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (0, encode(ANSWER)),
        (1, b"\xc1"),
        (1, encode(ANSWER)[:-3]),
        (1, encode(Done([], 0.0))),
        (1, encode(Done([("y", (1,), 1 << 40, 1)], 0.0))),
        (1, encode(Done([("y", (-1, -1), 0, 1)], 0.0))),
    ],
)
def test_a_worker_that_writes_nonsense_is_reported_and_its_batch_is_still_held(batches, message):
    async def scenario(linked):
        for _ in range(batches):
            linked.send()
        linked.worker.post(message)
        assert isinstance(await linked.reports.get(), ValueError)
        assert len(linked.link.held) == batches

    on_a_link(scenario)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="polling needs two cores")
def test_the_front_polls_between_turns_of_the_loop_and_is_rung_again_afterwards():
    async def scenario(linked):
        front = Channel(*linked.link.fds[:3], is_front=True)
        os.sched_setaffinity(0, [min(cores)])
        linked.worker.poll(0, False)
        os.sched_setaffinity(0, [max(cores)])
        for is_lone in (True, False):
            linked.send(is_lone)
            for _ in range(3):
                await asyncio.sleep(0)
            linked.worker.post(encode(ANSWER))
            assert is_rung(front) != is_lone
            assert (await linked.reports.get())[1] == ANSWER

    cores = os.sched_getaffinity(0)
    try:
        on_a_link(scenario)
    finally:
        os.sched_setaffinity(0, cores)
