import json
import resource
import signal
import zipfile

import pytest

from tests.support.control import (
    EXPLICIT,
    Traffic,
    ask,
    children,
    control,
    describe,
    index,
    pids,
    put_archive,
    put_model,
    scale_of,
)
from tests.support.server import Server


@pytest.fixture
def start(tmp_path):
    (tmp_path / "store").mkdir()
    flags = [tmp_path / "store", *EXPLICIT, "--state-dir", tmp_path / "state"]
    return lambda *more, **options: Server(*flags, *more, **options)


def succeed(server, *request_lines):
    for line in request_lines:
        reply = server.client.request(*line.split())
        assert reply.is_success, reply.text


def test_changes_under_traffic_outlive_kill_9(start, tmp_path):
    put_archive(tmp_path / "store/one.mar", 1, version="1.0")
    put_archive(tmp_path / "store/two.mar", 2, version="2.0")
    with start() as server:
        succeed(server, "POST /models?url=one.mar")
        with Traffic(server, "net", [1, 2]) as traffic:
            succeed(server, "POST /models?url=two.mar&batch_size=8&max_batch_delay=1&response_timeout=45")
            succeed(server, "PUT /models/net/2.0?min_worker=2&max_worker=3&synchronous=true")
            assert list(traffic.seen) == [1]
            succeed(server, "PUT /models/net/2.0/set-default")
            traffic.wait_for(2)
        server.stop(signal.SIGKILL)
    with start() as server:
        with Traffic(server, "net", [2]) as traffic:
            model = describe(server, "net")
            keys = ("modelVersion", "minWorkers", "maxWorkers", "batchSize", "maxBatchDelay", "responseTimeout")
            assert [model[key] for key in keys] == ["2.0", 2, 3, 8, 1, 45]
            assert scale_of(server, "net/versions/1.0") == 1
            succeed(server, "DELETE /models/net/1.0")
            traffic.wait_for(2)
        succeed(server, "DELETE /models/net")
        assert children(server) == []
    saved = json.loads((tmp_path / "state/state.json").read_text())
    assert saved == {
        "format": 2,
        "registered": [],
        "unregistered": [],
        "defaultVersions": {},
        "overrides": {},
        "traffic": {},
    }


def test_unregistering_outlasts_a_restart_and_unloading_does_not(start, tmp_path):
    for name in ("unloaded", "unregistered"):
        put_model(tmp_path / "store" / name, 2, "minWorkers: 0")
    for version in "12":
        put_model(tmp_path / "store/thinned", 2, "minWorkers: 0", version)
    with start("--load-model", "*") as server:
        succeed(server, "POST /v2/repository/models/unloaded/unload", "DELETE /models/unregistered")
        succeed(server, "DELETE /models/thinned/1")
    with start("--load-model", "*") as server:
        served = [(entry["name"], entry["version"]) for entry in index(server, ready=True)]
        assert served == [("thinned", "2"), ("unloaded", "1")]
        assert control(server, "load", "unregistered").status_code == 200
        assert '"name": "unregistered"' not in (tmp_path / "state/state.json").read_text()


def test_a_missing_archive_fails_only_its_own_model_until_it_is_back(start, tmp_path):
    paths = {name: put_archive(tmp_path / f"store/{name}.mar", 3, name) for name in ("sound", "lost", "dropped")}
    paths["second"] = put_archive(tmp_path / "store/second.mar", 4, "lost", "2.0")
    with start() as server:
        succeed(server, *(f"POST /models?url={name}.mar" for name in paths))
    away = paths["lost"].rename(tmp_path / "away")
    paths["dropped"].unlink()
    with start(wait="loaded") as server:
        assert scale_of(server, "sound") == 3
        # Its other version does not stand in for the default.
        assert ask(server, "lost").status_code == 503
        assert describe(server, "lost")["error"] == "'lost.mar' is missing"
        succeed(server, "DELETE /models/dropped")
        away.rename(paths["lost"])
        server.wait_until(server.is_ready)
        assert (scale_of(server, "lost"), scale_of(server, "lost/versions/2.0")) == (3, 4)


def test_a_change_that_cannot_be_saved_is_not_made(start, tmp_path):
    put_model(tmp_path / "store/m", 1, version="1")
    put_model(tmp_path / "store/m", 2, version="2")
    put_model(tmp_path / "store/new", 3)
    with start("--load-model", "m") as server:
        server.wait_for_log("Edge is serving")
        before = pids(server, "m"), server.client.get("/models").json()
        # A folder in the file's place stops root too.
        (tmp_path / "state/state.json").mkdir()
        changes = ["POST ?url=new", "POST ?url=new&synchronous=false", "PUT /m?min_worker=2", "PUT /m?batch_size=2"]
        for change in (*changes, "PUT /m/1/set-default", "DELETE /m/1"):
            method, path = change.split()
            reply = server.client.request(method, f"/models{path}")
            assert (reply.status_code, reply.json()["message"][:26]) == (500, "the change cannot be saved")
            assert (pids(server, "m"), server.client.get("/models").json()) == before
        assert (scale_of(server, "m"), scale_of(server, "m/versions/1")) == (2, 1)
        server.wait_until(lambda: len(children(server)) == 2)
        (tmp_path / "state/state.json").rmdir()
        succeed(server, "PUT /models/m/1/set-default")


def test_an_archive_that_the_disk_cannot_take_is_not_blamed(start, tmp_path):
    put_archive(tmp_path / "store/net.mar", 2)
    with zipfile.ZipFile(tmp_path / "store/net.mar", "a") as archive:
        archive.writestr("filler", bytes(2**21))
    with start() as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (2**20, 2**20))
        reply = server.client.post("/models?url=net.mar").json()
        assert (reply["code"], reply["message"]) == (500, "'net.mar' cannot be unpacked: File too large")
        assert list(tmp_path.glob("state/archives/*")) == []


def test_a_damaged_file_is_kept_with_the_downloads_that_it_may_name(start, tmp_path):
    download = put_archive(tmp_path / "state/downloads/0123/net.mar", 1)
    (tmp_path / "state/state.json").write_text('{"format": 1, "regis')
    with start() as server:
        server.wait_for_log("is damaged")
        assert control(server, "unload", "anything").status_code == 200
    assert (tmp_path / "state/state.json.damaged-1").read_text() == '{"format": 1, "regis'
    assert download.exists()


def test_an_unregistered_model_stays_away_when_the_file_is_damaged(start, tmp_path):
    put_model(tmp_path / "store/withdrawn", 1, "minWorkers: 0")
    put_archive(tmp_path / "store/net.mar", 2)
    with start("--load-model", "withdrawn") as server:
        succeed(server, "DELETE /models/withdrawn", "POST /models?url=net.mar")
    (tmp_path / "state/state.json").write_bytes(bytes(200))
    with start("--load-model", "withdrawn") as server:
        assert (ask(server, "withdrawn").status_code, scale_of(server, "net")) == (404, 2)
        assert "is damaged" in server.log


def test_one_server_saves_in_a_folder_and_others_may_share_its_archives(start, tmp_path):
    put_archive(tmp_path / "store/net.mar", 2)
    with start() as saving:
        succeed(saving, "POST /models?url=net.mar")
        saved = (tmp_path / "state/state.json").read_text()
        with start(wait=None) as second:
            assert second.process.wait(60) != 0
            assert "another Edge keeps its state" in second.log
        with start("--no-config-snapshots") as forgetful:
            assert forgetful.client.get("/models").json() == {"models": []}
            succeed(forgetful, "POST /models?url=net.mar&model_name=other&initial_workers=0")
            assert (tmp_path / "state/state.json").read_text() == saved
            succeed(saving, "DELETE /models/net")
            assert scale_of(forgetful, "other") == 2
        assert control(saving, "unload", "net").status_code == 200
        assert list(tmp_path.glob("state/archives/*")) == []
