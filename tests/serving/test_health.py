import os
import signal

import pytest

from tests.support import graphs
from tests.support.puppets import Puppet, add_model, worker_of
from tests.support.server import Server, wait_until

HEALTHY = {"status": "Healthy", "message": "healthy"}


def status(server, path):
    return server.client.get(path).status_code


def unhealthy(server):
    """The message of `/ping`, unless it says 200."""
    reply = server.client.get("/ping")
    if reply.status_code == 200:
        assert reply.json() == HEALTHY
        return ""
    assert (reply.status_code, reply.json()["status"]) == (500, "Unhealthy")
    assert reply.json()["message"].startswith("unhealthy: ")
    return reply.json()["message"]


def kill_and_hold(puppet):
    """Leaves the model with a replacement that starts until "hold-load" is cleared."""
    worker = worker_of(puppet.server, puppet.name)
    puppet.set("hold-load")
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: "(starting)" in puppet.server.client.get(f"/v2/models/{puppet.name}/ready").text)


def test_health_through_a_first_load_a_long_run_and_a_recovery(tmp_path):
    add_model(tmp_path, "quick")
    puppet = Puppet(tmp_path, "slow")
    puppet.set("hold-load")
    with Server(tmp_path, wait="listening") as server:
        puppet.server = server
        worker_of(server, "quick")
        ready = server.client.get("/v2/health/ready")
        assert (ready.status_code, ready.json()["error"], ready.headers["retry-after"]) == (503, "slow/1: loading", "1")
        assert status(server, "/v2/health/live") == status(server, "/v2/models/quick/versions/1/ready") == 200
        assert status(server, "/v2/models/slow/ready") == status(server, "/v2/models/quick/versions/2/ready") == 503
        assert "unknown model" in server.client.get("/v2/models/absent/ready").json()["error"]
        assert not unhealthy(server), "a first start counts"

        puppet.clear("hold-load")
        running = puppet.occupy()
        assert server.is_ready() and not unhealthy(server), "a busy worker counts"
        puppet.release(running)

        kill_and_hold(puppet)
        assert "slow/1: no worker can infer" in server.client.get("/v2/health/ready").json()["error"]
        assert server.is_ready("quick") and status(server, "/v2/health/live") == 200
        assert not unhealthy(server), "a recovering worker counts"
        puppet.clear("hold-load")
        server.wait_until(server.is_ready)


def test_without_strict_readiness_the_server_is_ready_while_any_model_is(tmp_path):
    add_model(tmp_path, "broken").write_bytes(b"no model")
    puppet = Puppet(tmp_path)
    with Server(tmp_path, "--strict-readiness=false") as server:
        puppet.server = server
        assert not server.is_ready("broken")
        kill_and_hold(puppet)
        reason = server.client.get("/v2/health/ready").json()["error"]
        assert "broken/1" in reason and "puppet/1" in reason


def test_models_that_never_loaded_get_no_grace_and_are_each_named(tmp_path):
    add_model(tmp_path, "fine")
    corrupt = add_model(tmp_path, "corrupt", minWorkers=2)
    corrupt.write_bytes(b"no model")
    puppet = Puppet(tmp_path, "crashing")
    puppet.set("crash-load")
    with Server(tmp_path, wait="loaded") as server:
        puppet.server = server
        assert unhealthy(server) == "unhealthy: corrupt/1: 0 of 2 workers are active; " + (
            "crashing/1: 0 of 1 workers are active"
        )
        assert "cannot load: its worker was killed by SIGSEGV" in puppet.ask("hello").content
        assert server.is_ready("fine") and status(server, "/v2/health/live") == 200
        graphs.save(graphs.affine(), corrupt)
        puppet.clear("crash-load")
        server.wait_until(lambda: server.is_ready() and not unhealthy(server), "it to heal alone")


def test_a_model_whose_settings_cannot_be_read_counts_against_health(tmp_path):
    add_model(tmp_path, "fine")
    add_model(tmp_path, "misspelt", minWorkers="many")
    with Server(tmp_path, wait="loaded") as server:
        assert "misspelt: cannot load" in unhealthy(server)
        assert not server.is_ready() and server.is_ready("fine")


def test_a_model_that_is_one_worker_short_is_ready_but_not_healthy(tmp_path):
    puppet = Puppet(tmp_path, minWorkers=2, maxRetryTimeoutInSec=0)
    with Server(tmp_path, wait="loaded") as server:
        puppet.server = server
        puppet.set("hold-load")
        os.kill(worker_of(server, "puppet"), signal.SIGKILL)
        assert wait_until(lambda: unhealthy(server)) == "unhealthy: puppet/1: 1 of 2 workers are active"
        assert server.is_ready() and puppet.ask("hello").status == 200
        puppet.clear("hold-load")
        wait_until(lambda: not unhealthy(server))


@pytest.mark.parametrize(("stable_secs", "is_renewed"), [(600, False), (0, True)], ids=["crash loop", "stayed up"])
def test_the_time_to_recover_is_renewed_only_by_a_replacement_that_stays_up(tmp_path, stable_secs, is_renewed):
    puppet = Puppet(tmp_path, maxRetryTimeoutInSec=2)
    with Server(tmp_path, "--recovery-stable-secs", stable_secs) as server:
        puppet.server = server
        kill_and_hold(puppet)
        wait_until(lambda: unhealthy(server), "the window to run out")
        puppet.clear("hold-load")
        assert puppet.ask("hello").status == 200 and not unhealthy(server)
        kill_and_hold(puppet)
        assert (not unhealthy(server)) == is_renewed
