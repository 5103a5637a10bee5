"""The cap really holds, and the memory run's checks really fail, so that a pass means something."""

import http.client
import io
import json
import signal
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from bench.chaos.calls import SERVED, Answer, is_filled, read_answer
from bench.chaos.memory import judge_pings
from bench.chaos.mix import Abuse, Tally
from bench.chaos.pinger import Pings
from bench.memory_cap import MIB, MemoryCap, find_parent_group, limit_descriptors
from tests.support.model_folders import write
from tests.support.server import wait_until

#: The child holds the memory, as a worker would, and its parent ends as the child did.
HOLD = """
import os, sys
if os.fork():
    os.kill(os.getpid(), os.WTERMSIG(status)) if (status := os.wait()[1]) else sys.exit()
held = b"x" * (int(sys.argv[1]) << 20)
sys.stdin.read()
"""


@pytest.fixture(params=["as the host allows", "with no cgroups"])
def cap(request, tmp_path):
    cap = MemoryCap(64 * MIB, tmp_path) if request.param == "with no cgroups" else MemoryCap(64 * MIB)
    with closing(cap):
        assert cap.flags == ([] if cap.cgroup else ["--memory-limit", str(64 * MIB)])
        yield cap
    assert not (cap.cgroup and cap.cgroup.folder.exists())


def hold(cap, size_mib):
    command = [*cap.launcher, sys.executable, "-c", HOLD, str(size_mib)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    cap.watch(process.pid)
    return process


def test_a_family_of_processes_under_the_limit_is_measured_and_left_alone(cap):
    with hold(cap, 24) as process:
        wait_until(lambda: cap.peak_pss_bytes > 24 * MIB)
    assert (process.returncode, cap.problems()) == (0, [])


def test_one_over_the_limit_is_killed_and_reported(cap):
    with hold(cap, 128) as process:
        assert process.wait(60) == -signal.SIGKILL
    assert ("the kernel killed" if cap.cgroup else "the sum of PSS") in cap.problems()[0]


@pytest.mark.parametrize(
    ("membership", "files", "parent"),
    [
        ("4:memory:/job\n0::/", {}, "memory/job"),
        ("0::/", {"cgroup.subtree_control": "cpu memory"}, ""),
        ("0::/user/shell", {"user/shell/memory.max": "max", "user/cgroup.subtree_control": "memory"}, "user"),
        ("0::/user/shell", {"user/shell/memory.max": "1000000", "user/cgroup.subtree_control": "memory"}, None),
        ("0::/", {"memory.max": "max", "cgroup.subtree_control": ""}, None),
        ("1:cpu:/", {}, None),
    ],
)
def test_a_new_group_changes_no_other_and_leaves_no_limit_behind(tmp_path, membership, files, parent):
    mount = tmp_path / "sys/fs/cgroup"
    write(tmp_path / "proc/self/cgroup", membership)
    for name, content in files.items():
        write(mount / name, content)
    assert find_parent_group(tmp_path) == (None if parent is None else mount / parent)


def test_a_folder_that_is_no_cgroup_is_not_taken_for_a_cap(tmp_path):
    write(tmp_path / "proc/self/cgroup", "4:memory:/")
    (mount := tmp_path / "sys/fs/cgroup/memory").mkdir(parents=True)
    assert MemoryCap(64 * MIB, tmp_path).cgroup is None and not list(mount.iterdir())


def test_the_limit_on_descriptors_is_a_hard_one():
    assert subprocess.check_output([*limit_descriptors(100), "sh", "-c", "ulimit -Hn"]) == b"100\n"


@pytest.mark.parametrize(
    ("data", "status"),
    [
        ([0.12345679] * 5, "200"),
        ([0.12345679] * 4, "wrong"),
        ([0.12345679] * 6, "wrong"),
        ([0.12345679, 0.12345679, 0.12345678, 0.12345679, 0.12345679], "wrong"),
        ([0.5] * 5, "wrong"),
    ],
)
def test_every_element_of_a_json_reply_is_checked(data, status):
    body = json.dumps({"outputs": [{"shape": [5], "data": data}]}, separators=(",", ":")).encode()
    reply = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(b"HTTP/1.1 200 OK\r\n\r\n" + body)))
    reply.begin()
    assert read_answer(lambda: reply, lambda reply: is_filled(reply, 5)).status == status


@pytest.mark.parametrize(
    ("answers", "short", "full"),
    [
        ([SERVED, Answer("503", "no room (--memory-limit)")], 0, 0),
        ([Answer("503", "no room (--memory-limit)")], 0, 1),
        ([SERVED, Answer("503", "the queue is full")], 1, 1),
        ([SERVED, Answer("500", "--memory-limit"), Answer("wrong")], 2, 2),
        ([], 1, 1),
    ],
)
def test_an_abuse_must_run_and_be_answered_as_it_allows(answers, short, full):
    tally = Tally(Abuse("greed", lambda _: answers, ("200", "memory"), "200"))
    tally.run(None)
    assert [len(tally.problems(needs_proof=each)) for each in (False, True)] == [short, full]


def test_a_slow_ping_fails_only_a_timed_run_and_a_failed_one_any():
    slow = Pings([0.001] * 98 + [0.05] * 2, [])
    assert judge_pings(slow, is_timed=True) and not judge_pings(slow, is_timed=False)
    assert not judge_pings(Pings([0.001] * 199 + [1.0], []), is_timed=True)
    assert judge_pings(Pings([0.001], ["500"]), is_timed=False)
