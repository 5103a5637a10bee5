"""What `edge bench` tries, chooses, warns of and writes, given the measurements."""

from collections import Counter

import msgspec
import pytest
from msgspec.structs import replace

from edge.core.spec import ModelSettings, ModelSpec
from edge.repository.sources.layout import discover, read_model
from edge.tools.tune.advice import caveats, destination, recommended_text
from edge.tools.tune.load import Point
from edge.tools.tune.search import Situation, Trial, candidates, search, without_batching
from edge.tools.tune.server import Subject
from tests.support.model_folders import lay_out, read, write

TARGET_MS = 10
CPU = Situation(cores=8, on_gpu=False, room_for_workers=100, batch_size=32)


def point(rate, p99_ms=5, **others):
    return Point(**{"replies": 1000, "replies_per_s": rate, "p50_ms": 1, "p90_ms": 1, "p99_ms": p99_ms} | others)


def tried(situation=CPU, **settings):
    spec = ModelSpec(name="m", version="1", path="", settings=ModelSettings(**settings))
    return candidates(spec, situation, TARGET_MS)


class Scripted:
    def __init__(self, *results, trials=100):
        self.results, self.left, self.asked = list(results), trials, []

    def affords(self, trials, for_other_settings):
        return trials <= self.left

    def trial(self, changes):
        self.left -= 1
        self.asked.append(dict(changes))
        return Trial(dict(changes), self.results.pop(0))


def chosen(own, *results):
    """`results` are of the one candidate, and then of it, the own settings, and it again."""
    return search(Scripted(*results), Trial({}, own), [{"batchSize": 8}], TARGET_MS).changes


def test_a_gain_that_repeats_is_recommended():
    assert chosen(point(100), point(130), point(125), point(105), point(120)) == {"batchSize": 8}


@pytest.mark.parametrize(
    "results",
    [
        [point(109)],
        [point(200), point(105)],
        [point(200), point(200), point(190)],
        [point(200), point(200), point(150), point(160)],
        [point(200, p99_ms=11)],
        [point(200, errors={"503": 1})],
        [None],
    ],
    ids=["noise", "lucky once", "own was unlucky", "lucky twice", "too slow", "errors", "cannot load"],
)
def test_the_own_settings_stay(results):
    assert chosen(point(100), *results) == {}


def test_where_the_own_settings_miss_the_target_only_a_clearly_lower_p99_wins():
    own, near, lower = point(100, 10.2), point(500, 9.9), point(50, 6)
    assert chosen(own, near) == {}
    assert chosen(own, lower, lower, own, lower) == {"batchSize": 8}


def test_gains_add_up_but_one_layout_replaces_another():
    laboratory = Scripted(*map(point, (200, 200, 100, 200, 300, 300, 200, 300, 400, 400, 300, 400)))
    steps = [{"minWorkers": 2}, {"batchSize": 8}, {"intraOpThreads": 1}]
    assert search(laboratory, Trial({}, point(100)), steps, TARGET_MS).changes == {"batchSize": 8, "intraOpThreads": 1}


def test_a_change_within_noise_does_not_ride_on_a_real_gain():
    laboratory = Scripted(*map(point, (500, 500, 100, 500, 600, 510)))
    steps = [{"maxBatchDelay": 0}, {"intraOpThreads": 1}]
    assert search(laboratory, Trial({}, point(100)), steps, TARGET_MS).changes == {"maxBatchDelay": 0}


def test_a_short_budget_is_used_and_a_gain_that_cannot_be_confirmed_is_not_recommended():
    laboratory, steps = (
        Scripted(*map(point, (100, 200, 100)), trials=3),
        [{"batchSize": size} for size in (2, 4, 8, 16)],
    )
    outcome = search(laboratory, Trial({}, point(100)), steps, TARGET_MS)
    assert laboratory.asked == steps[:3]
    assert (outcome.changes, outcome.unconfirmed, outcome.untried) == ({}, [{"batchSize": 4}], 1)


def test_batch_settings_are_tried_only_where_batching_is_on():
    assert {key for each in tried() for key in each} == {"minWorkers", "intraOpThreads", "batchSize", "maxBatchDelay"}
    assert {key for each in tried(replace(CPU, batch_size=0)) for key in each} == {"minWorkers", "intraOpThreads"}


def test_candidates_respect_the_machine_and_the_other_settings():
    assert max(each.get("minWorkers", 1) for each in tried(replace(CPU, room_for_workers=3))) == 2
    assert not any("minWorkers" in each for each in tried(replace(CPU, cores=1)) + tried(min_workers=0))
    assert not any("intraOpThreads" in each for each in tried(replace(CPU, on_gpu=True)))
    assert {"batchSize": 8} not in tried(preferred_batch_sizes=(16,))
    assert {"minWorkers": 4, "maxWorkers": 4} in tried(max_workers=2)


@pytest.mark.parametrize(
    ("closed", "fixed", "repeat_rate", "errors", "kinds"),
    [
        (point(100), point(90), 110, {}, []),
        (point(100, 11), point(90, 12), 100, {}, ["target_missed"]),
        (point(100), point(90, 12), 100, {}, ["target_missed"]),
        (point(100), point(70), 100, {}, ["target_missed"]),
        (point(100), point(90), 100, {"500": 1}, ["errors"]),
        (point(100, generator_limited=True), point(90), 100, {}, ["generator_limited"]),
        (point(100, replies=20), point(90), 100, {}, ["few_replies"]),
        (point(100), point(90), 200, {}, ["unsteady"]),
    ],
)
def test_doubts_are_spoken(closed, fixed, repeat_rate, errors, kinds):
    trials = [Trial({}, closed), Trial({}, point(repeat_rate)), Trial({"batchSize": 8}, point(1000))]
    fixed = replace(fixed, offered_per_s=90)
    assert [note.kind for note in caveats([closed], [fixed], trials, Counter(errors), TARGET_MS)] == kinds


def subject_of(folder, tmp_path):
    (tmp_path / "scratch").mkdir(exist_ok=True)
    return Subject(str(folder), read(folder)[-1], (), str(tmp_path / "scratch"))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "jobQueueSize: 7",
        "batchSize: 4\nhandlerOptions:\n  batchSize: 9\n  code: '010'\n",
        "{batchSize: 4, jobQueueSize: 7}",
        '  "batchSize": 4\n  jobQueueSize: 7\n',
        "batchSize:\n  4\njobQueueSize: 7\n...\n",
    ],
)
def test_the_recommended_file_changes_nothing_else(tmp_path, text):
    folder = lay_out(tmp_path / "m", "model.onnx")
    write(folder / "model-config.yaml", text)
    subject, changes = subject_of(folder, tmp_path), {"batchSize": 8, "maxBatchDelay": 0.0001}
    write(folder / "model-config.yaml", recommended_text(subject, changes))
    assert msgspec.to_builtins(read(folder)[0].settings) == msgspec.to_builtins(subject.spec.settings) | changes


def test_keys_that_need_batching_go_with_it(tmp_path):
    folder = lay_out(tmp_path / "m", "model.onnx")
    write(folder / "model-config.yaml", "# Ours.\nbatchSize: 4  # why\npadBatchTo:\n- 1\n- 4\njobQueueSize: 7\n")
    subject = subject_of(folder, tmp_path)
    assert recommended_text(subject, without_batching(subject.spec)) == "batchSize: 0\njobQueueSize: 7\n"


def test_the_file_belongs_where_it_wins_and_touches_no_other_model(tmp_path):
    folder = lay_out(tmp_path / "m", "2/model.onnx")
    assert destination(subject_of(folder, tmp_path)) == str(folder / "model-config.yaml")
    write(folder / "model-config.yaml", "batchSize: 4")
    own = write(folder / "2" / "model-config.yml", "batchSize: 2")
    assert destination(subject_of(folder, tmp_path)) == str(own)
    repository = lay_out(tmp_path / "repository", "a.onnx", "b.onnx")
    (spec,) = read_model(discover(str(repository))[0], unpack_dir="")
    assert destination(Subject(str(repository), spec, (), str(tmp_path / "scratch"))) is None
