"""An ensemble and its members are loaded, reloaded and unloaded together. Each member scales x, so answers tell."""

import shutil

import pytest
import tritonclient.grpc as grpcclient

from tests.support.control import Traffic, ask, control, index, put_model, scale_of
from tests.support.ensembles import add_ensemble, chain
from tests.support.server import Server


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("members")
    for name, scale in (("two", 2), ("three", 3), ("five", 5)):
        put_model(root / name, scale)
    put_model(root / "spoilt", 1).write_bytes(b"no model")
    add_ensemble(root, "six", chain("two", "three"))
    add_ensemble(root, "thirty", chain("six", "five"))
    add_ensemble(root, "ten", chain("two", "five"))
    add_ensemble(root, "bad", chain("two", "spoilt"))
    add_ensemble(root, "hen", chain("two", "egg"))
    add_ensemble(root, "egg", chain("hen"))
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server(root, "--model-control-mode", "explicit", "--load-model", "six") as server:
        assert ready(server) == {"six", "two", "three"}
        yield server


def ready(server):
    return {entry["name"] for entry in index(server, ready=True)}


@pytest.fixture
def empty(server):
    for name in ready(server):
        control(server, "unload", name)
    return server


def test_unload_dependents_takes_only_what_nothing_else_wants(empty):
    server = empty
    for name in ("thirty", "ten", "three"):
        assert control(server, "load", name).status_code == 200
    assert (scale_of(server, "thirty"), scale_of(server, "ten")) == (30, 10)
    assert control(server, "unload", "thirty", unload_dependents=True).status_code == 200
    assert ready(server) == {"ten", "two", "five", "three"}
    with grpcclient.InferenceServerClient(server.grpc_address) as client:
        client.unload_model("ten", unload_dependents=True)
    assert ready(server) == {"three"}


def test_without_a_member_it_is_not_ready_until_that_is_back(empty):
    server = empty
    control(server, "load", "six")
    control(server, "unload", "two")
    response = ask(server, "six")
    assert (response.status_code, ready(server)) == (503, {"three"})
    assert "depends on 'two' which has no loaded version" in response.text
    control(server, "load", "two")
    assert scale_of(server, "six") == 6


@pytest.mark.parametrize(("name", "fragment"), [("bad", "not available"), ("hen", "circular dependency between")])
def test_a_load_that_fails_leaves_no_member_behind(empty, name, fragment):
    response = control(empty, "load", name)
    assert (response.status_code, ready(empty)) == (400, set())
    assert fragment in response.text


def test_members_reload_under_load(empty, root):
    server = empty
    control(server, "load", "thirty")
    with Traffic(server, "thirty", {30, 70, 42}) as traffic:
        traffic.wait_for(30)
        # Through its own load call, and through the ensemble's.
        put_model(root / "three", 7)
        assert control(server, "load", "three").status_code == 200
        traffic.wait_for(70)
        put_model(root / "five", 3)
        assert control(server, "load", "thirty").status_code == 200
        traffic.wait_for(42)
    put_model(root / "three", 3)
    put_model(root / "five", 5)


def test_polling_takes_an_ensemble_that_comes_with_its_members_or_before_them(tmp_path):
    root, staged = tmp_path / "models", tmp_path / "staged"
    put_model(root / "two", 2)
    put_model(staged / "three", 3)
    add_ensemble(staged, "inner", chain("two", "three"))
    add_ensemble(staged, "a_outer", chain("inner", "two"))
    add_ensemble(staged, "early", chain("late"))
    with Server(root, "--model-control-mode", "poll", "--repository-poll-secs", "0.1") as server:
        for name in ("three", "inner", "a_outer", "early"):
            shutil.move(staged / name, root / name)
        server.wait_until(lambda: server.is_ready("a_outer"))
        assert scale_of(server, "a_outer") == 12
        server.wait_for_log("early cannot load: .* depends on 'late'")
        assert "a_outer cannot load" not in server.log
        put_model(root / "late", 5)
        server.wait_until(lambda: server.is_ready("early"))
