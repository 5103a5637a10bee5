import os
import signal
import subprocess
import sys
import time

import pytest

from edge._native.state_table import ROW_BYTES, Row
from edge.ipc.slot import create_memory
from tests.support.server import wait_until

PRELUDE = (
    "import sys; from edge._native.state_table import Row; row = Row(int(sys.argv[1]), 1); row.start_heartbeat()\n"
)


@pytest.fixture
def table():
    fd = create_memory("test", 3 * ROW_BYTES)
    yield fd
    os.close(fd)


@pytest.fixture
def start_child(table):
    children = []

    def start(code):
        children.append(subprocess.Popen([sys.executable, "-c", PRELUDE + code, str(table)], pass_fds=[table]))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()


@pytest.mark.parametrize("device", ["", "cpu", "cuda:0", "cuda:7", "tensorrt:300"])
def test_what_is_written_is_seen_through_another_mapping_and_in_no_other_row(table, device):
    writer = Row(table, 1)
    writer.pid, writer.state, writer.device, writer.has_loaded, writer.recovering_since = (
        4_194_304,
        3,
        device,
        True,
        1e8,
    )
    seen = [
        (row.pid, row.state, row.device, row.has_loaded, row.recovering_since)
        for row in (Row(table, index) for index in range(3))
    ]
    blank = (0, 0, "", False, 0)
    assert seen == [blank, (4_194_304, 3, device, True, 1e8), blank]


def test_a_row_outside_the_table_is_an_error_and_the_table_cannot_shrink(table):
    for index in (-1, 3, 2**31 - 1):
        with pytest.raises(IndexError):
            Row(table, index)
    with pytest.raises(OSError, match="Bad file descriptor"):
        Row(-1, 0)
    with pytest.raises(PermissionError):
        os.ftruncate(table, 0)


def test_the_heart_beats_while_the_gil_is_held_and_not_while_the_process_is_stopped(table, start_child):
    row = Row(table, 1)
    child = start_child("import ctypes; row.begin_run(); ctypes.PyDLL(None).sleep(1000)")
    busy_since = wait_until(lambda: row.busy_since)
    wait_until(lambda: row.heartbeat > busy_since + 0.1)
    assert row.heartbeat <= time.monotonic() and row.memory_bytes > 1_000_000
    child.send_signal(signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)
    last = row.heartbeat
    wait_until(lambda: time.monotonic() > last + 0.6)
    assert row.heartbeat == last and not row.has_died


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_kernel_marks_the_row_of_a_child_that_dies(table, start_child, number):
    row = Row(table, 1)
    child = start_child("import os, time; os.system('true'); row.begin_run(); time.sleep(1000)")
    wait_until(lambda: row.memory_bytes and row.runs_begun)
    assert not row.has_died
    child.send_signal(number)
    child.wait()
    assert row.has_died
    row.clear_child()
    assert not row.has_died


def test_reads_stay_whole_while_a_child_writes_and_after_it_is_killed_mid_update(table, start_child):
    row, began = Row(table, 1), time.monotonic()
    row.state = 2
    child = start_child("while True: row.begin_run(); row.end_run()")
    wait_until(lambda: row.runs_begun)
    readings = [(row.runs_begun, row.busy_since) for _ in range(50_000)]
    child.kill()
    child.wait()
    counts, times = zip(*readings, (row.runs_begun, row.busy_since), strict=True)
    assert list(counts) == sorted(counts)
    now = time.monotonic()
    assert all(each == 0 or began <= each <= now for each in times)
    row.clear_child()
    assert (row.heartbeat, row.busy_since, row.runs_begun, row.memory_bytes, row.state) == (0, 0, 0, 0, 2)
