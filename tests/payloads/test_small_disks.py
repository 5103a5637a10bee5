"""Captures and spools on a real disk that is read-only, or smaller than their `max_bytes`."""

import os
import re

import numpy as np
import pytest

from edge.payloads.uri import read_uris
from tests.payloads.receiver import Receiver
from tests.payloads.watching import captured, metric, wait_for_metric
from tests.support import graphs
from tests.support.capped import CappedServer
from tests.support.control import EXPLICIT
from tests.support.disks import small_disk
from tests.support.server import tensor

DISK_BYTES = 4 << 20
RESERVE_BYTES = DISK_BYTES // 10
#: A stored call takes 44 KB, so fewer than 100 fit the disk.
LARGE = tensor("x", np.ones((1, 4096), np.float32))


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk", DISK_BYTES) as disk:
        yield disk


@pytest.fixture
def start(tmp_path, disk):
    graphs.save(graphs.identity(), tmp_path / "models/copy/model.onnx")
    flags = [tmp_path / "models", *EXPLICIT, "--load-model", "copy", "--state-dir", disk.path / "state"]

    def start(*uris, **options):
        processors = [f"--payload-processor={uri}" for uri in uris]
        return CappedServer(
            1 << 30, *flags, "--payload-interval-secs", "0.01", *processors, prelude=disk.prelude, **options
        )

    return start


def send(server, numbers):
    for number in numbers:
        assert server.client.post("/v2/models/copy/infer", json={"id": str(number), "inputs": [LARGE]}).is_success


def kept_in(folder):
    return [int(call["request"]["id"]) for call in captured(folder)]


def can_save_state(server):
    return server.client.put("/models/copy/1/set-default").is_success


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize("kind", ["capture", "spool"])
def test_a_read_only_disk_is_named_as_the_cause(start, disk, kind, exists):
    with Receiver() as receiver:
        uri = f"file://{disk.path}/calls" if kind == "capture" else receiver.url
        if exists:
            (spec,) = read_uris([uri], str(disk.path / "state"))
            (disk.seen / os.path.relpath(spec.folder, disk.path)).mkdir(parents=True)
        disk.make_read_only()
        with start(uri, wait=None) as server:
            assert server.process.wait(60) != 0
            assert re.search("cannot write to .*: Read-only file system", server.log)


def test_a_capture_keeps_its_newest_calls_and_leaves_room_to_save_state(start, disk):
    with start(f"file://{disk.path}/calls") as server:
        send(server, range(250))
        wait_for_metric(server, "delivered_calls_total", "file", 250)
        kept = kept_in(disk.seen / "calls")
        assert len(kept) > 60 and kept == list(range(250 - len(kept), 250))
        assert disk.free_bytes > RESERVE_BYTES * 0.8
        assert can_save_state(server)
        assert server.log.count("its disk has room for only") == 1


def test_a_capture_follows_the_room_that_others_leave(start, disk):
    with start(f"file://{disk.path}/calls") as server:
        send(server, range(3))
        wait_for_metric(server, "delivered_calls_total", "file", 3)
        disk.leave_free(0)
        send(server, range(3, 6))
        wait_for_metric(server, "dropped_calls_total", "file", 3)
        assert kept_in(disk.seen / "calls") == [0, 1, 2], "deleting them would not have made room"

        disk.leave_free(DISK_BYTES // 2)
        send(server, range(6, 36))
        wait_for_metric(server, "delivered_calls_total", "file", 33)
        assert len(kept_in(disk.seen / "calls")) == 33

        disk.leave_free(0)
        send(server, range(36, 39))
        wait_for_metric(server, "delivered_calls_total", "file", 36)
        assert kept_in(disk.seen / "calls")[-10:] == list(range(29, 39))
        assert disk.free_bytes > RESERVE_BYTES * 0.8


def test_a_spool_takes_a_captures_room_keeps_what_is_unsent_and_leaves_room_to_save_state(start, disk):
    with Receiver() as receiver, start(receiver.url, f"file://{disk.path}/calls") as server:
        label = receiver.url.removesuffix("/consumer/kserve/v2")

        def send_in_step(numbers):
            """Each is stored or dropped by both before the next, so that neither runs ahead of the other."""
            for number in numbers:
                send(server, [number])
                server.wait_until(lambda: not any(metric(server, "buffered_calls", each) for each in (label, "file")))

        for number in range(100):
            send_in_step([number])
            # Calls that wait in the spool would take the capture's room already.
            server.wait_until(lambda number=number: len(receiver.accepted) == 2 * (number + 1))
        wait_for_metric(server, "delivered_calls_total", label, 100)
        assert 0 < kept_in(disk.seen / "calls")[0] < 50
        receiver.down()
        send_in_step(range(100, 200))
        spooled = 100 - metric(server, "dropped_calls_total", label)
        assert 60 < spooled < 100
        assert disk.free_bytes > RESERVE_BYTES * 0.3
        assert can_save_state(server)

        receiver.up()
        wait_for_metric(server, "delivered_calls_total", label, 100 + spooled)
        send(server, [200])
        wait_for_metric(server, "delivered_calls_total", label, 101 + spooled)
        assert receiver.caller_ids()[:160] == [str(number) for number in range(160)]
