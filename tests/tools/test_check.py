"""`edge check` on real repositories."""

import json
import re

import numpy as np
import pytest

from edge.repository.sources.layout import examples_path
from tests.support import graphs
from tests.support.ensembles import add_ensemble, chain
from tests.support.model_folders import write
from tests.support.server import run_edge, tensor

CRASHING_HANDLER = "import os\nprint('last words', flush=True)\nos._exit(3)"


def check(*paths, env=None):
    return run_edge("check", *paths, env=env)


def sections(result):
    return {section.partition(":")[0]: section for section in result.stdout.split("\n\n")}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for folder in ("lazy", "lazy_wrong", "misspelt", "crashes", "versions/1"):
        graphs.save(graphs.affine(), root / folder / "model.onnx")
    write(root / "lazy/model-config.yaml", "minWorkers: 0\nmaxBatchDelay: 2.5")
    write(root / "lazy_wrong/model-config.yaml", "minWorkers: 0")
    ones = np.ones((1, 4), np.float32)
    write(root / "lazy_wrong/warmup.json", json.dumps({"inputs": [tensor("x", ones)], "expected": [tensor("y", ones)]}))
    write(root / "misspelt/model-config.yaml", "batchSize: lots")
    write(root / "crashes/model-config.yaml", "handler: handler.py")
    write(root / "crashes/handler.py", CRASHING_HANDLER)
    write(root / "versions/2/model.onnx", "not a graph")
    write(root / "versions/config.pbtxt", "version_policy: { all {} }")
    graphs.save(graphs.centred(), root / "mixes/model.onnx")
    write(root / "mixes/model-config.yaml", "batchSize: 8")
    write(root / "plan/config.pbtxt", 'platform: "tensorrt_plan"')
    write(
        root / "ragged/config.pbtxt", 'batch_output { target_name: "y" } cc_model_filenames { key: "8.0" value: "a" }'
    )
    add_ensemble(root, "joined", chain("lazy", "versions"))
    add_ensemble(root, "blocked", chain("lazy", "plan"))
    return check(root)


def test_good_models_pass_with_all_that_was_found_and_leave_nothing(tmp_path):
    result = check(examples_path(), env={"TMPDIR": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)})
    assert (result.returncode, result.stderr, list(tmp_path.iterdir())) == (0, "", [])
    iris = sections(result)["iris/1"]
    for line in (r"input +X FP32 \[-1, 4\]", r"device +(cpu|cuda)", "batching +up to 32 rows", "known answers +held"):
        assert re.search(line, iris), iris
    assert {"batchSize=32", "maxWorkers=1", "startupTimeout=120"} <= set(iris.split())
    assert re.search("known answers +none", sections(result)["half_plus_two/1"])


def test_any_fault_fails_the_check_and_hides_no_other_model(mixed):
    assert (mixed.returncode, mixed.stderr) == (1, "")
    assert mixed.stdout.endswith("4 passed, 7 failed\n")
    assert "batchSize" in sections(mixed)["misspelt"]
    assert "versions/1: ok" in mixed.stdout and "versions/2: FAILED" in mixed.stdout


def test_a_triton_repository_is_judged_model_by_model(mixed):
    found = sections(mixed)
    assert re.search(r"ok\n(.*\n)* +step +lazy: x -> t1\n +versions: t1 -> y", found["joined/1"])
    assert "'tensorrt_plan' is not supported" in found["plan"]
    assert "batch_output, cc_model_filenames are not supported" in found["ragged"]
    assert re.search("FAILED\n.*depends on 'plan' which has no loaded version: .*tensorrt_plan", found["blocked/1"])


def test_on_demand_models_are_loaded_too(mixed):
    assert {"ok", "minWorkers=0", "maxBatchDelay=2.5"} <= set(sections(mixed)["lazy/1"].split())
    assert re.search(r"FAILED\n +error .*warmup.json", sections(mixed)["lazy_wrong/1"])


def test_a_worker_that_dies_is_reported_with_what_it_printed(mixed):
    assert re.search(r"exited with code 3\n +printed +last words", sections(mixed)["crashes/1"])


def test_a_warning_is_shown_and_is_no_fault(mixed):
    assert re.search(r"(?s)ok\n.* warning .*batch", sections(mixed)["mixes/1"])


def test_paths_with_nothing_to_check_fail_in_one_line(tmp_path):
    for paths, cause in [
        ([tmp_path / "absent"], "no such file"),
        ([tmp_path], "holds no model"),
        ([examples_path()] * 2, "two paths hold"),
    ]:
        result = check(*paths)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1) and cause in result.stderr
