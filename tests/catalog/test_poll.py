import asyncio
import shutil

import pytest
import uvloop

from edge.catalog.reconciler import Reconciler
from edge.catalog.watcher import Watcher
from edge.core.settings import Settings
from edge.server.lifecycle import create_engine
from tests.support.control import Traffic, ask, index, pids, put_archive, put_model, scale_of
from tests.support.model_folders import GRAPH, write
from tests.support.server import Server


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def server(store):
    with Server(store, "--model-control-mode", "poll", "--repository-poll-secs", "0.1", "--no-allow-grpc") as server:
        yield server


def add(server, store, name, scale, **options):
    file = put_model(store / name, scale, **options)
    server.wait_until(lambda: server.is_ready(name))
    return file


def test_models_and_versions_come_and_go_with_their_files(server, store):
    add(server, store, "m", 2, version="1")
    first = pids(server, "m/1")
    with Traffic(server, "m", [2, 3]) as traffic:
        put_model(store / "m", 3, version="2")
        traffic.wait_for(3)
        shutil.rmtree(store / "m/2")
        server.wait_until(lambda: not server.is_ready("m/versions/2"))
        traffic.wait_for(2)
    assert pids(server, "m/1") == first
    shutil.rmtree(store / "m")
    server.wait_until(lambda: not index(server, "m"))
    assert ask(server, "m").status_code == 404


def test_a_lone_file_follows_a_module_folder_beside_it(server, store):
    config = write(store / "2_Dense/config.json", "{}")
    graph = write(store / "lone.onnx", GRAPH)
    server.wait_until(lambda: server.is_ready("lone"))
    first = pids(server, "lone")
    write(config, '{"bias": false}')
    server.wait_until(lambda: pids(server, "lone") - first)
    graph.unlink()
    server.wait_until(lambda: not index(server, "lone"))
    assert not index(server, "2_Dense")


def test_a_copy_that_stalls_leaves_the_old_version_serving_and_says_so(server, store, tmp_path):
    file, new = add(server, store, "copied", 2), put_model(tmp_path, 3).read_bytes()
    with Traffic(server, "copied", [2, 3]) as traffic:
        file.write_bytes(new[:50])
        server.wait_for_log("copied cannot load: .*still served")
        (entry,) = index(server, "copied")
        assert (entry["state"], "failed" in entry["reason"], server.is_ready()) == ("READY", True, True)
        traffic.wait_for(2)
        file.write_bytes(new)
        traffic.wait_for(3)
    server.wait_until(lambda: "reason" not in index(server, "copied")[0])


def test_a_half_copied_archive_is_not_taken_for_a_removed_one(server, store):
    path = put_archive(store / "net-latest.mar", 2)
    server.wait_until(lambda: server.is_ready("net"))
    with Traffic(server, "net", [2, 3]) as traffic:
        path.write_bytes(path.read_bytes()[:100])
        server.wait_for_log("net cannot load: .*half copied.*still served")
        assert index(server, "net-latest") == []
        put_archive(path, 3, version="2.0")
        traffic.wait_for(3)


def test_a_new_model_that_is_bad_does_not_make_the_server_unready(server, store):
    put_model(store / "bad", 1, "minWorkers: lots")
    server.wait_until(lambda: index(server, "bad")[0].get("state") == "UNAVAILABLE")
    assert server.is_ready()
    shutil.rmtree(store / "bad")
    server.wait_until(lambda: not index(server, "bad"))


def test_a_repository_that_goes_missing_unloads_nothing(server, store):
    add(server, store, "steady", 2)
    away = store.rename(store.with_name("away"))
    try:
        server.wait_for_log("steady cannot load: .*still served")
        assert scale_of(server, "steady") == 2
    finally:
        away.rename(store)


def test_files_are_not_read_while_they_keep_changing(tmp_path):
    """The test makes each look itself, so a write comes between any two however slow the machine is."""
    store = tmp_path / "store"
    put_model(store / "growing", 2)
    put_model(store / "still", 3)
    settings = Settings(model_repository=(str(store),), model_control_mode="poll", state_dir=str(tmp_path / "state"))

    async def watch():
        engine = create_engine(settings)
        reconciler = Reconciler(settings, engine, [])
        watcher = Watcher(reconciler, poll_s=1)
        try:
            while "still" not in engine.names():
                with (store / "growing/vocabulary.txt").open("a") as file:
                    file.write("word\n")
                await watcher.look()
                assert "growing" not in {*reconciler.loading, *reconciler.records, *reconciler.failures}
                await asyncio.sleep(0.02)
            while "growing" not in engine.names():
                await watcher.look()
                await asyncio.sleep(0.02)
        finally:
            await engine.close(deadline=0)

    uvloop.run(asyncio.wait_for(watch(), 60))
