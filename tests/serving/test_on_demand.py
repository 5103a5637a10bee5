from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.support.control import EXPLICIT, ask, children, control, index, pids, put_model, scale_of
from tests.support.server import Server

ON_DEMAND = "minWorkers: 0"
NAMES = {f"m{number}": number for number in range(1, 21)}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    for name, scale in NAMES.items():
        put_model(store / name, scale, ON_DEMAND)
    put_model(store / "brief", 2, f"{ON_DEMAND}\nidleTimeout: 0.2")
    put_model(store / "broken", 1, ON_DEMAND).write_bytes(b"not a model")
    return store


@pytest.fixture(scope="module")
def server(store):
    with Server(store, *EXPLICIT, "--load-model", "*", "--max-loaded-models", "4") as server:
        assert children(server) == []
        yield server


def loaded(server):
    return {name for name in NAMES if pids(server, name)}


def use(server, *names):
    for name in names:
        assert scale_of(server, name) == NAMES[name]


def test_a_model_loads_when_asked_unloads_when_idle_and_is_ready_throughout(server):
    for _ in range(2):
        assert server.is_ready("brief")
        assert scale_of(server, "brief") == 2
        (pid,) = server.worker_pids("brief") or [0]
        server.wait_until(lambda pid=pid: pid not in {child.pid for child in children(server)})


def test_twenty_models_are_served_with_room_for_four(server):
    most_processes = 0
    with ThreadPoolExecutor(30) as threads:
        calls = [threads.submit(use, server, name) for name in [*NAMES, *list(NAMES)[::2]]]
        while wait(calls, timeout=0.01).not_done:
            # Listing is not atomic, so only those that outlast it are counted.
            most_processes = max(most_processes, sum(child.is_running() for child in children(server)))
    for call in calls:
        call.result()
    assert most_processes == 4
    assert server.is_ready()


def test_the_least_recently_used_model_makes_room(server):
    use(server, "m1", "m2", "m3", "m4", "m1", "m5")
    assert loaded(server) == {"m1", "m3", "m4", "m5"}


def test_a_failed_load_evicts_once_keeps_the_count_and_heals(server, store):
    use(server, "m1", "m3", "m4", "m5")
    for _ in range(5):
        assert ask(server, "broken").status_code == 503
    assert loaded(server) == {"m3", "m4", "m5"}
    assert index(server, "broken")[0]["state"] == "UNAVAILABLE"
    use(server, "m6")
    assert ask(server, "broken").status_code == 503
    assert loaded(server) == {"m3", "m4", "m5", "m6"}
    put_model(store / "broken", 30)
    assert control(server, "unload", "m6").status_code == 200
    server.wait_until(lambda: server.is_ready("broken"), "a try in the free room")
    assert scale_of(server, "broken") == 30


def test_a_broken_model_stays_not_ready_until_it_has_loaded_and_needs_no_request_to_heal(tmp_path):
    # The idle timeout is shorter than a load, and must not end a try.
    put_model(tmp_path / "net", 1, f"{ON_DEMAND}\nidleTimeout: 0.01").write_bytes(b"not a model")
    with Server(tmp_path, "--no-allow-grpc", "--log-level", "debug") as server:
        assert ask(server, "net").status_code == 503

        def was_tried_again():
            assert not server.is_ready()
            return server.log.count("worker 0 cannot load") >= 2

        server.wait_until(was_tried_again)
        put_model(tmp_path / "net", 7)
        server.wait_until(server.is_ready)
        assert scale_of(server, "net") == 7


def test_a_bad_file_does_not_replace_a_loaded_model(server, store):
    use(server, "m20")
    (store / "m20/model.onnx").write_bytes(b"not a model")
    assert control(server, "load", "m20").status_code == 500
    use(server, "m20")
    put_model(store / "m20", 20)
