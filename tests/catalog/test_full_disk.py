"""Archives that the state folder's disk has no room to unpack."""

import re
import zipfile

import pytest

from edge.catalog.records import ModelRecord, VersionRecord
from edge.catalog.watcher import after_unreadable
from edge.repository.sources.layout import ModelSource
from tests.support.capped import CappedServer
from tests.support.control import EXPLICIT, ask, index, put_archive, scale_of
from tests.support.disks import small_disk

MIB = 1 << 20
MODES = {
    "none": ["--no-allow-grpc"],
    "poll": ["--no-allow-grpc", "--model-control-mode", "poll", "--repository-poll-secs", "3600"],
    "explicit": [*EXPLICIT, "--load-model", "net"],
    "registered": EXPLICIT,
}


@pytest.fixture
def disk(tmp_path):
    with zipfile.ZipFile(put_archive(tmp_path / "store/net.mar", 2), "a") as archive:
        archive.writestr("large", bytes(MIB))
    with small_disk(tmp_path / "disk", 4 * MIB) as disk:
        yield disk


@pytest.mark.parametrize("mode", MODES)
def test_an_archive_is_served_once_there_is_room_and_its_failure_is_logged_once(tmp_path, disk, mode):
    flags, archives = [tmp_path / "store", "--state-dir", disk.path, *MODES[mode]], disk.seen / "archives"
    if mode == "registered":
        with CappedServer(1 << 30, *flags, prelude=disk.prelude) as server:
            assert server.client.post("/models?url=net.mar").is_success
        (unpacked,) = archives.iterdir()
        unpacked.rename(disk.seen / "lost")
    disk.leave_free(0)
    with CappedServer(1 << 30, *flags, prelude=disk.prelude, wait="loaded") as server:
        assert ask(server, "net").status_code == 503
        assert "no room" in index(server, "net")[0]["reason"]

        # The next try fails at another file, and so with another text.
        disk.leave_free(MIB // 2)
        changed_ns = archives.stat().st_mtime_ns
        server.wait_until(lambda: archives.stat().st_mtime_ns != changed_ns and not any(archives.iterdir()), "a try")
        disk.leave_free(2 * MIB)
        server.wait_until(server.is_ready)
        assert scale_of(server, "net") == 2
        assert len(re.findall("ERROR .*cannot load", server.log)) == 1


def test_the_wait_doubles_up_to_a_minute_and_starts_again_for_new_files():
    def record(stamp, lacks_room):
        version = VersionRecord(ModelSource("net", "/net.mar", "net.mar"), None, "a problem", lacks_room)
        return ModelRecord(name="net", versions={"": version}, stamp=stamp)

    failure, waits = None, []
    for _ in range(8):
        failure = after_unreadable(record("old", True), failure, 100)
        waits.append(failure.retry_at - 100)
    assert waits == [1, 2, 4, 8, 16, 32, 60, 60]
    assert after_unreadable(record("new", True), failure, 100).retry_at == 101
    assert after_unreadable(record("old", False), None, 100).retry_at == 160
