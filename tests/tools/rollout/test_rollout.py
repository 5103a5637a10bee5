"""`edge rollout` against a real server, under callers who check every answer."""

import signal
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from edge.cli.rollout import command
from edge.tools.client import NoAnswer
from edge.tools.rollout.server import ServedModel
from tests.support import graphs
from tests.support.server import EDGE, Server

KEY = "the-admin-key-of-this-test"
HANDLER = """
import os, time
import numpy as np
from edge.handler import Handler

class Trial(Handler):
    def preprocess(self, data):
        {}
        return {{"x": np.full((1, 4), float(data), np.float32)}}

    def postprocess(self, outputs):
        return [float(outputs["y"].ravel()[0])]
"""
#: The scale of each version's answers, and what its handler does first.
VERSIONS = {
    "1": (2, "pass"),
    "3": (3, "pass"),
    "4": (2, "time.sleep(0.5)"),
    "5": (2, "os._exit(9)"),
    "6": (2, "self.calls = getattr(self, 'calls', 0) + 1; data = data if self.calls % 3 else 'nan'"),
}


def write_version(store, version, scale, statement):
    path = graphs.save(graphs.affine(scale, 0), store / "net" / version / "model.onnx")
    (path.parent / "handler.py").write_text(HANDLER.format(statement))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    for version, behaviour in VERSIONS.items():
        write_version(store, version, *behaviour)
    (store / "net" / "model-config.yaml").write_text("handler: handler.py\ndefaultVersion: 1")
    with Server(store, "--enable-model-api", "--load-model", "*", "--admin-key", KEY, "--no-allow-grpc") as server:
        server.store, server.client.headers["authorization"] = store, f"Bearer {KEY}"
        yield server


@pytest.fixture
def answered_by(server):
    """Counts answers by version while the test runs. Every one must be right."""
    seen, stop = Counter(), threading.Event()

    def call():
        while not stop.wait(0.01):
            reply = server.client.post("/predictions/net", content="21")
            assert (reply.status_code, reply.json()) == (200, [42])
            seen[reply.headers["edge-model-version"]] += 1

    with ThreadPoolExecutor(1) as threads:
        calls = threads.submit(call)
        yield seen
        stop.set()
        calls.result()


def arguments(server, version, *more):
    quick = ("--step-secs", "0", "--min-calls", "4", "--steps", "50,100", "--latency-slack-ms", "60000")
    return ["net", version, "--url", server.url, "--admin-key", KEY, "--step-timeout-secs", "30", *quick, *more]


def roll_out(server, version, *more):
    """In this process, which spares each case the start of a program."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    result = CliRunner().invoke(command, arguments(server, version, *more), standalone_mode=False)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    error = result.exception
    return (error.exit_code, error.message) if error else (result.return_value, result.output)


def traffic(server):
    form = server.client.get("/models/net/traffic").json()
    return form["defaultVersion"], form["weights"], form["shadow"]


def test_a_slow_version_is_caught_on_its_share(server, answered_by):
    code, output = roll_out(server, "4", "--no-shadow", "--latency-slack-ms", "50", "--max-slowdown", "1")
    assert code == 1 and "50%: failed" in output and traffic(server) == ("1", {}, None), output


@pytest.mark.parametrize(
    ("version", "more", "fragment"),
    [
        ("3", (), "answers differ"),
        ("4", ("--latency-slack-ms", "50"), "it is slow"),
        ("5", (), "its worker"),
        ("6", ("--tolerance", "1e9", "--max-differing", "60"), "not finite"),
    ],
    ids=["wrong", "slow", "crashing", "nan"],
)
def test_a_bad_version_is_rolled_back_before_any_caller_meets_it(server, answered_by, version, more, fragment):
    code, output = roll_out(server, version, "--max-errors", "100", "--max-slowdown", "1", *more)
    assert code == 1 and fragment in output and "shadow: failed" in output, output
    assert traffic(server) == ("1", {}, None) and set(answered_by) == {"1"}


@pytest.mark.parametrize(
    ("version", "more", "fragment"),
    [
        ("3", ("--step-timeout-secs", "0"), "too few to judge"),
        ("9", (), "Model not found"),
        ("3", ("--admin-key", "not-the-key-of-this-test"), "give --admin-key"),
        ("3", ("--steps", "50,10"), "expected rising percentages"),
    ],
)
def test_what_cannot_be_judged_changes_nothing(server, version, more, fragment):
    server.client.put("/models/net/traffic", json={"shadow": "3"})
    code, output = roll_out(server, version, *more)
    assert code == 2 and fragment in output and traffic(server) == ("1", {}, "3"), output
    server.client.delete("/models/net/traffic")


def test_an_interrupted_rollout_goes_back_and_a_second_one_is_refused(server):
    with subprocess.Popen([*EDGE, "rollout", *arguments(server, "3", "--no-shadow")], stdout=subprocess.PIPE) as first:
        server.wait_until(lambda: traffic(server)[1] or first.poll() is not None, "the first step")
        code, output = roll_out(server, "4")
        first.terminate()
        assert b"default version of net is 1" in first.stdout.read()
    assert (first.returncode, code, traffic(server)) == (130, 2, ("1", {}, None)) and "under way" in output


def test_a_renewal_does_not_undo_an_operators_change(server, answered_by, monkeypatch):
    read = ServedModel.read

    def read_and_be_overruled(model):
        reading = read(model)
        if reading.traffic and reading.traffic.shadow:
            server.client.put("/models/net/traffic", json={})
        return reading

    monkeypatch.setattr(ServedModel, "read", read_and_be_overruled)
    code, output = roll_out(server, "4")
    assert code == 2 and "the lease has ended" in output and traffic(server) == ("1", {}, None), output


def test_a_version_that_is_mended_after_a_rollback_is_loaded_and_promoted(server, answered_by):
    write_version(server.store, "2", 7, "pass")
    assert roll_out(server, "2")[0] == 1 and server.client.get("/models/net/2").status_code == 404
    write_version(server.store, "2", 2, "pass")
    code, output = roll_out(server, "2")
    assert code == 0 and [line.split(";")[0] for line in output.splitlines() if "passed" in line] == [
        "shadow: passed", "50%: passed", "100%: passed",
    ]  # fmt: skip
    assert traffic(server) == ("2", {}, None) and set(answered_by) == {"1", "2"}


def test_a_promotion_is_reported_though_it_is_interrupted_and_its_reply_is_lost(server, answered_by, monkeypatch):
    put, (old, _, _) = ServedModel.put, traffic(server)
    new = "1" if old == "2" else "4"

    def put_and_lose_the_reply(model, traffic, **fields):
        default = put(model, traffic, **fields)
        if "defaultVersion" in fields:
            signal.raise_signal(signal.SIGINT)
            raise NoAnswer("the server", "the connection was reset")
        return default

    monkeypatch.setattr(ServedModel, "put", put_and_lose_the_reply)
    code, output = roll_out(server, new, "--no-shadow", "--steps", "100", "--min-calls", "1")
    assert code == 0 and "is promoted" in output and traffic(server) == (new, {}, None), output
