"""More models than fit, against a server in 448 MiB."""

import re

import numpy as np
import pytest

from bench.chaos import models
from bench.memory_cap import MIB
from tests.support import graphs
from tests.support.capped import CappedServer
from tests.support.control import EXPLICIT, control, index, pids, put_model, scale_of
from tests.support.server import outputs_of

LIMIT_BYTES = 448 * MIB
WEIGHT_BYTES = 48 * MIB
#: Their weights alone are nearly the whole limit.
HEAVY = [f"heavy{number}" for number in range(LIMIT_BYTES // WEIGHT_BYTES)]
LIGHT = [f"light{number}" for number in range(len(HEAVY))]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Two files of a model that looks up a table, by the value that the table is full of."""
    folder, files = tmp_path_factory.mktemp("weights"), {}
    for value in (1, 2):
        table = np.full((WEIGHT_BYTES // 16, 4), value, np.float32)
        lookup, x = graphs.node("Gather", ["table", "x"], ["y"]), graphs.value("x", ["n"], "INT64")
        files[value] = graphs.save(graphs.build([lookup], [x], [graphs.value("y")], table=table), folder / str(value))
    yield files
    for path in files.values():
        path.unlink()


def put_heavy(folder, file, config=""):
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").unlink(missing_ok=True)
    (folder / "model.onnx").hardlink_to(file)
    (folder / "model-config.yaml").write_text(f"deviceType: cpu\n{config}")


def value_of(server, model):
    return outputs_of(server.infer(model, x=[WEIGHT_BYTES // 16 - 1]))["y"][0, 0]


def assert_refused_with_figures(response):
    assert response.status_code != 200
    assert "--memory-limit" in response.text and len(re.findall(r"\d MiB", response.text)) >= 2, response.text


def test_on_demand_models_make_room_by_their_bytes_and_their_last_use(tmp_path, weights):
    for name in HEAVY:
        put_heavy(tmp_path / name, weights[1], "minWorkers: 0")
    for name in LIGHT:
        put_model(tmp_path / name, 3, "minWorkers: 0\ndeviceType: cpu")
    favourite, *others = HEAVY
    with CappedServer(LIMIT_BYTES, tmp_path, *EXPLICIT, "--load-model", "*") as server:
        assert [scale_of(server, name) for name in LIGHT] == [3] * len(LIGHT)
        assert all(pids(server, name) for name in LIGHT)
        assert value_of(server, favourite) == 1
        worker = pids(server, favourite)
        for name in others:
            assert (value_of(server, name), value_of(server, favourite)) == (1, 1)
        loaded = [name for name in [*LIGHT, *others] if pids(server, name)]
        assert 0 < len(loaded) < len(others) and loaded == others[-len(loaded) :]
        assert pids(server, favourite) == worker
        assert value_of(server, others[0]) == 1


def test_a_load_or_a_reload_that_cannot_fit_is_refused_and_the_rest_keep_running(tmp_path, weights):
    for name in HEAVY:
        put_heavy(tmp_path / name, weights[1])
    with CappedServer(LIMIT_BYTES, tmp_path, *EXPLICIT) as server:
        workers = {}
        for name in HEAVY:
            if (response := control(server, "load", name)).status_code != 200:
                break
            workers[name] = pids(server, name)
        assert_refused_with_figures(response)
        assert len(workers) >= 3
        assert control(server, "unload", name).status_code == 200

        # The old worker serves until the new one is ready, so a reload needs as much room as a load.
        reloaded, *others = workers
        put_heavy(tmp_path / reloaded, weights[2])
        assert_refused_with_figures(control(server, "load", reloaded))
        assert {name: pids(server, name) for name in workers} == workers
        assert {value_of(server, name) for name in workers} == {1}

        for name in others:
            assert control(server, "unload", name).status_code == 200
        assert control(server, "load", reloaded).status_code == 200
        assert value_of(server, reloaded) == 2


def test_a_model_whose_small_files_hide_what_it_takes_fails_alone_at_start(tmp_path):
    options = {"ballast_mib": 2 * LIMIT_BYTES // MIB}
    models.add_model(tmp_path, "greedy", models.ANY_ROWS, handler=models.HANDLER, handlerOptions=options)
    put_model(tmp_path / "modest", 3)
    with CappedServer(LIMIT_BYTES, tmp_path, wait="loaded") as server:
        assert_refused_with_figures(server.client.get("/v2/models/greedy/ready"))
        assert index(server, "greedy")[0]["state"] == "UNAVAILABLE"
        assert scale_of(server, "modest") == 3 and not server.lost_workers("modest")
