"""`edge bench` as a user runs it."""

import json
import os
import signal
import subprocess
from xml.etree import ElementTree

import msgspec
import psutil
import pytest

from edge.core.errors import StartupError
from edge.tools.tune.inputs import accepted, read_inputs
from edge.tools.tune.plot import as_svg
from edge.tools.tune.report import render
from edge.tools.tune.result import Result
from edge.tools.tune.server import Subject, serving
from edge.tools.tune.session import Session
from tests.support import graphs
from tests.support.model_folders import read, write
from tests.support.server import EDGE, run_edge, tensor, wait_until

CONFIG = "# Ours.\nbatchSize: 8\njobQueueSize: 500\n"
ANSWERS_ONCE = """
import numpy as np
from edge.handler import BadInput, Handler

class Once(Handler):
    answered = False

    def preprocess(self, data):
        if self.answered or data != b"raw \\xff":
            raise BadInput("no")
        self.answered = True
        return {"x": np.ones((1, 4), np.float32)}

    def postprocess(self, outputs):
        return "ok"
"""


def bench(*arguments, **env):
    return run_edge("bench", *arguments, env=env)


def files_of(root):
    return {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    for folder, graph in {
        "centred/1": graphs.affine(),
        "centred/2": graphs.centred(),
        "picky": graphs.picky(),
        "once": graphs.affine(),
        "text": graphs.text_encoder(),
    }.items():
        graphs.save(graph, root / folder / "model.onnx")
    write(root / "centred/model-config.yaml", CONFIG)
    write(root / "once/model-config.yaml", "handler: handler.py\nminWorkers: 0\n")
    write(root / "once/handler.py", ANSWERS_ONCE)
    write(root / "broken/model.onnx", "not a model")
    return root


@pytest.fixture(scope="module")
def centred(repository, tmp_path_factory):
    """A run on a model that is configured to batch though it must not, with a target that nothing can meet."""
    place, before = tmp_path_factory.mktemp("run"), files_of(repository)
    flags = ["--model=centred", "--budget-secs=1", "--target-p99-ms=0.001", "--json", f"--svg={place}/plot.svg"]
    env = {"EDGE_API_KEY": "k", "EDGE_PAYLOAD_PROCESSOR": f"file://{place}/payloads"}
    run = bench(repository, *flags, TMPDIR=str(place), XDG_STATE_HOME=str(place), **env)
    assert run.returncode == 0, run.stderr
    return run, place, before


def test_the_json_has_both_curves_under_its_documented_names(centred):
    run, *_ = centred
    result = json.loads(run.stdout)
    assert " ".join(result) == (
        "format model version device cores inputs target_p99_ms budget_s elapsed_s closed_loop fixed_rate trials "
        "recommendation notes"
    )
    assert (result["format"], result["version"], result["inputs"]) == (1, "2", ["made-up: x FP32 [1, 4], as JSON"])
    assert result["closed_loop"][0]["connections"] == 1
    assert result["fixed_rate"][-1]["offered_per_s"] == pytest.approx(
        0.9 * result["trials"][0]["best"]["replies_per_s"], rel=0.01
    )
    for point in result["closed_loop"] + result["fixed_rate"]:
        assert point["replies"] and not point["errors"] and 0 < point["p50_ms"] <= point["p90_ms"] <= point["p99_ms"]
    assert "1 connection: " in run.stderr


def test_batching_is_never_recommended_against_the_probe(centred, repository):
    result = msgspec.json.decode(centred[0].stdout, type=Result)
    assert all(trial.changes["batchSize"] == 0 for trial in result.trials)
    assert result.recommendation.model_config_yaml == "batchSize: 0\njobQueueSize: 500\n"
    assert result.recommendation.path == str(repository / "centred/model-config.yaml")
    assert "the probe speaks against batching" in render(result)
    assert render(result).endswith("model-config.yaml:\nbatchSize: 0")


def test_a_missed_target_is_said(centred):
    result = msgspec.json.decode(centred[0].stdout, type=Result)
    assert not result.recommendation.meets_target and result.recommendation.held_per_s is None
    assert "No setting was found to meet a p99 of 0.001 ms" in render(result)


def test_only_the_plot_is_written_and_it_shows_every_level(centred, repository):
    run, place, before = centred
    assert files_of(repository) == before
    assert os.listdir(place) == ["plot.svg"]
    result = json.loads(run.stdout)
    marks = ElementTree.parse(place / "plot.svg").findall("{*}circle/{*}title")
    assert len(marks) == len(result["closed_loop"] + result["fixed_rate"])


def test_a_handler_gets_raw_files_and_its_errors_are_reported(repository, tmp_path):
    write(tmp_path / "files/one.bin", b"raw \xff")
    run = bench(repository / "once", "--input", tmp_path / "files", "--budget-secs=1")
    assert run.returncode == 0, run.stderr
    assert "Some replies were errors" in run.stdout and " x 400" in run.stdout
    assert "every level had errors" in run.stdout
    assert run.stdout.endswith("the time ran out. For advice, raise --budget-secs.\n")


def test_a_model_that_rejects_made_up_input_needs_a_request_that_it_accepts(repository, tmp_path):
    (spec,) = read(repository / "picky")
    good, bad = (write(tmp_path / f"{x}.json", json.dumps({"inputs": [tensor("x", [x])]})) for x in (5001, 7))
    with serving(Subject(str(repository), spec, (), str(tmp_path)), {}) as running:
        with pytest.raises(StartupError, match=r"accepts no made-up input .*--input"):
            accepted(running, spec, [])
        with pytest.raises(StartupError, match=r"7\.json: the reply was 400"):
            accepted(running, spec, read_inputs(spec, [good, bad]))
        assert [call.body for call in accepted(running, spec, read_inputs(spec, [good]))] == [good.read_bytes()]
        tables = [write(tmp_path / name, text) for name, text in (("a.json", '[{"x": 5001}]'), ("a.csv", "x\n5001"))]
        assert [call.path for call in accepted(running, spec, read_inputs(spec, tables))] == ["/predictions/picky"] * 2


def test_a_trial_really_runs_with_its_settings(repository, tmp_path):
    (spec,) = read(repository / "text")
    with serving(Subject(str(repository), spec, (), str(tmp_path)), {"minWorkers": 2, "batchSize": 5}) as running:
        status = running.status()
        assert (len(status.workers), status.batch_size) == (2, 5)
        assert accepted(running, spec, [])[0].label == "made-up: ids INT64 [1, 16], mask INT64 [1, 16], as JSON"
    assert not any(psutil.pid_exists(worker.pid) for worker in status.workers)


def test_other_settings_are_tried_while_time_allows(repository, tmp_path):
    class TimeForOne(Session):
        def affords(self, trials, for_other_settings):
            return len(self._trials) == 1

    (spec,) = read(repository / "text")
    result = TimeForOne(Subject(str(repository), spec, (), str(tmp_path)), 60_000, 1, print).run([])
    own, other, *_ = result.trials
    assert own.changes == {} and other.changes and other.best.meets(60_000)
    assert result.recommendation.meets_target
    assert "out_of_time" in [note.kind for note in result.notes]
    for trials in (result.trials, [own]):
        text = render(msgspec.structs.replace(result, trials=trials))
        assert text.endswith("For advice, raise --budget-secs.") and "Keep" not in text
    assert "Keep its own settings" in render(msgspec.structs.replace(result, notes=[]))
    assert "&lt;b&gt;" in as_svg(msgspec.structs.replace(result, model="<b>"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_the_server_ends_with_the_command(repository, tmp_path, number):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with subprocess.Popen(
        [*EDGE, "bench", repository / "text"],
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            family = psutil.Process(process.pid).children
            wait_until(lambda: len(family(recursive=True)) >= 2, "a server and its worker")
            started = family(recursive=True)
        finally:
            process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    wait_until(lambda: all(map(is_gone, started)), "the server's end")
    assert number == signal.SIGKILL or (process.returncode, os.listdir(tmp_path)) == (128 + number, [])


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "choose one with --model: broken, centred, once, picky, text"),
        (["--model=other"], "--model other: there is no such model"),
        (["--model=broken"], "edge: broken: "),
        (["--model=text", "--input=missing.json"], "--input missing.json: No such file"),
        (["--model=text", "--svg=missing/plot.svg"], "--svg missing/plot.svg: expected a file"),
        (["--model=text", "--target-p99-ms=nan"], "--target-p99-ms"),
    ],
)
def test_a_mistake_is_one_line(repository, flags, said):
    run = bench(repository, *flags)
    (line,) = [line for line in run.stderr.splitlines() if not line.startswith("[")]
    assert run.returncode and said in line and not run.stdout
