"""GPU metrics through the real bindings, over a stand-in for the driver's library."""

import pytest

from edge.repository.sources.layout import examples_path
from tests.support.nvml import build_driver
from tests.support.scrape import metric, samples
from tests.support.server import Server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("driver")


@pytest.fixture(scope="module")
def server(folder):
    with Server(f"{examples_path()}/half_plus_two", "--allow-grpc=false", env=build_driver(folder)) as running:
        yield running


def readings(server, name):
    return {given["gpu_uuid"]: value for given, value in server.wait_until(lambda: samples(server, name))}


def test_each_gpu_shows_the_readings_that_it_has_in_tritons_units(server):
    assert readings(server, "nv_gpu_utilization") == {"GPU-0": 0.25, "GPU-1": 0.5, "GPU-4": 1}
    assert readings(server, "nv_gpu_memory_total_bytes") == {"GPU-0": 8000, "GPU-1": 8000}
    assert readings(server, "nv_gpu_memory_used_bytes") == {"GPU-0": 3000, "GPU-1": 3000}
    assert readings(server, "nv_gpu_power_usage") == {"GPU-0": 70.5, "GPU-3": 70.5}
    assert readings(server, "nv_gpu_power_limit") == {"GPU-0": 250}
    assert readings(server, "nv_energy_consumption") == {"GPU-0": 9}


def test_a_hung_driver_takes_away_only_the_gpu_metrics(server, folder):
    readings(server, "nv_gpu_utilization")
    (folder / "hang").touch()
    server.wait_until(lambda: not samples(server, "nv_gpu_utilization"))
    assert metric(server, "edge_ready") == 1
    (folder / "hang").unlink()
    assert readings(server, "nv_gpu_utilization")
