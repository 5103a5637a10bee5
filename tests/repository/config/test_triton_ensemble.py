"""What an ensemble's own files decide, before any member is looked at."""

import pytest

from edge.core.errors import BadRequest, LoadError
from edge.repository.config.settings import with_overrides
from edge.repository.sources.model_reader import read_folder
from tests.support.ensembles import FOUR, add_ensemble, chain, step


def read(tmp_path, steps, *arguments, **options):
    return read_folder("flow", add_ensemble(tmp_path, "flow", steps, *arguments, **options), None)


def test_steps_are_put_in_the_order_of_their_tensors(tmp_path):
    (spec,) = read(tmp_path, [*reversed(chain("a", "b", "c")[1:]), step("a", {"x": "x"}, {"y": "t1"}, version=3)])
    assert [(each.model, each.version) for each in spec.ensemble.steps] == [("a", "3"), ("b", ""), ("c", "")]


@pytest.mark.parametrize(
    ("steps", "options", "fragment"),
    [
        ([], {}, "must specify 'step'"),
        ([step("", {"x": "x"}, {"y": "y"})], {}, "must specify 'model_name' in step 0"),
        ([step("a", {}, {"y": "y"})], {}, "must specify 'input_map'"),
        ([step("a", {"x": "x"}, {})], {}, "must specify 'output_map'"),
        (chain("a"), {"inputs": {"x": FOUR, "spare": FOUR}}, "input 'spare' for ensemble 'flow' is not used"),
        (chain("a"), {"outputs": {"y": FOUR, "z": FOUR}}, "output 'z' for ensemble 'flow' is not used"),
        ([step("a", {"x": "x"}, {"y": "y", "z": "z"})], {}, "'z' is unused in ensemble"),
        ([step("a", {"x": "x", "w": "typo"}, {"y": "y"})], {}, "'typo' is unused in ensemble"),
        (chain("a") + chain("b"), {}, "can appear in an output map only once"),
        ([*chain("a"), step("b", {"x": "y"}, {"y": "x"})], {}, "writes to its input 'x'"),
        ([step("a", {"x": "x", "w": "t"}, {"y": "y"}), step("b", {"x": "y"}, {"y": "t"})], {}, "wait for each other"),
        (chain("a"), {"more": "instance_group { count: 2 }"}, "instance_group should not be specified"),
        (chain("a"), {"more": 'backend: "python"'}, "backend should not be specified"),
    ],
)
def test_a_config_that_cannot_work_fails_with_tritons_words(tmp_path, steps, options, fragment):
    with pytest.raises(LoadError, match=rf"config\.pbtxt: .*{fragment}"):
        read(tmp_path, steps, **options)


def test_settings_of_workers_are_refused_from_a_file_and_from_a_call(tmp_path):
    (spec,) = read(tmp_path, chain("a"))
    with pytest.raises(BadRequest, match="set minWorkers on a member"):
        with_overrides(spec, {"minWorkers": 2})
    (tmp_path / "flow" / "model-config.yaml").write_text("jobQueueSize: 3\nbatchSize: 4\n")
    with pytest.raises(LoadError, match=r"model-config\.yaml: .* set batchSize on a member"):
        read(tmp_path, chain("a"))
