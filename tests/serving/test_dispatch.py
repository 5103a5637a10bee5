"""The dispatch policy over a real batcher, with a made-up clock and workers that only hold what they are given."""

import math

import pytest

from edge._native.batcher import BACKGROUND_LEVEL, Batcher, Budget, Job
from edge.core.inference import InferRequest
from edge.core.tensors import Tensor
from edge.serving.dispatch import Dispatcher


class FakeWorker:
    label, retiring = "fake", False

    def __init__(self, on_gpu):
        self.on_gpu, self.held, self.working_since, self.recent_requests = on_gpu, [], 0.0, (0, 0)

    @property
    def holds_two(self):
        return len(self.held) == 2

    @property
    def can_prefetch(self):
        return len(self.held) == 1

    def run(self, batch, now):
        self.held.append(batch)
        self.working_since = self.working_since or now
        self.recent_requests = (len(batch), self.recent_requests[0])

    def recall(self):
        return self.held.pop() if self.holds_two else []


class Model:
    def __init__(self, workers=1, size=2, delay_s=0, on_gpu=False, has_levels=False):
        self.batcher = Batcher(Budget(100, 1 << 30), Budget(100, 1 << 30), delay_s, (), has_levels)
        self.batcher.configure(size)
        self.dispatcher = Dispatcher(self.batcher, 0)
        self.workers = [FakeWorker(on_gpu) for _ in range(workers)]
        for worker in self.workers:
            self.dispatcher.release(worker)

    def send(self, names, now, level=0, data=b"\0"):
        for name in names:
            job = Job(InferRequest("m", "", [], id=name), None, now)
            job.level = level
            assert self.batcher.add(job, [Tensor("x", "UINT8", (1, len(data)), data)], False, 100)
        return self.dispatcher.dispatch(now)

    def answer(self, run_s, now, index=0):
        worker = self.workers[index]
        del worker.held[0]
        worker.working_since = now if worker.held else 0.0
        return self.dispatcher.answered(worker, run_s, now)

    def held(self, index=0):
        return ["".join(job.request.id for job in batch) for batch in self.workers[index].held]


def test_light_load_keeps_to_one_worker_and_sets_no_timer():
    model = Model(workers=2)
    for now, name in enumerate("abc", 1):
        assert model.send(name, now) == math.inf
        assert (model.held(0), model.held(1)) == ([], [name])
        assert model.answer(0.001, now + 0.001, index=1) == math.inf


def test_a_partial_batch_waits_out_its_delay():
    model = Model(delay_s=0.5)
    assert (model.send("a", 1), model.held()) == (1.5, [])
    assert (model.dispatcher.dispatch(1.5), model.held()) == (math.inf, ["a"])


@pytest.mark.parametrize(
    ("queued", "run_s", "held"),
    [("abcdef", 0.019, ["cd", "ef"]), ("abcdef", 0.02, ["cd"]), ("abcde", 0.001, ["cd"])],
    ids=["quick", "slow", "partial"],
)
def test_a_cpu_worker_prefetches_only_a_full_batch_after_a_short_run(queued, run_s, held):
    model = Model()
    model.send(queued, 1)
    assert model.held() == ["ab"]
    model.answer(run_s, 2)
    assert model.held() == held


@pytest.mark.parametrize(("now", "held"), [(2.019, ["cd", "ef"]), (2.021, ["cd"])])
def test_nothing_is_put_behind_a_run_that_is_already_long(now, held):
    model = Model()
    model.send("abcd", 1)
    model.answer(0.001, 2)
    assert not model.dispatcher.has_taker()
    model.send("ef", now)
    assert model.held() == held


@pytest.mark.parametrize(("on_gpu", "run_s", "patience_s"), [(False, 0.01, 0.05), (True, 0.01, 0.05), (True, 1, 3)])
def test_a_prefetched_batch_is_recalled_when_the_run_ahead_drags_on(on_gpu, run_s, patience_s):
    model = Model(on_gpu=on_gpu)
    model.send("abcdef", 1)
    recall_at = model.answer(run_s, 2)
    assert recall_at == 2 + patience_s
    assert (model.dispatcher.recall(model.workers, recall_at - 1e-6), model.held()) == (recall_at, ["cd", "ef"])
    assert (model.dispatcher.recall(model.workers, recall_at), model.held()) == (math.inf, ["cd"])
    model.dispatcher.dispatch(recall_at)
    assert model.batcher.waiting == 2
    model.answer(10, 12)
    assert model.held() == ["ef"]


def test_a_busy_gpu_takes_a_partial_batch_unless_it_is_smaller_than_of_late():
    model = Model(size=8, on_gpu=True)
    model.send("ab", 1)
    model.send("c", 1.001)
    assert model.held() == ["ab"]
    model.send("d", 1.002)
    assert model.held() == ["ab", "cd"]


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(("level", "urgent"), [(2, 1), (BACKGROUND_LEVEL, 0)])
def test_nothing_is_prefetched_that_a_later_request_should_overtake(level, urgent, on_gpu):
    model = Model(on_gpu=on_gpu, has_levels=urgent > 0)
    model.send("abcdefgh", 1, level)
    model.answer(0.001, 2)
    assert model.held() == ["cd"]
    model.send("XY", 2, urgent)
    assert model.held() == ["cd", "XY"]


def test_a_suspect_is_never_prefetched():
    model = Model(size=1)
    model.send("abc", 1)
    model.batcher.all_waiting()[-1].crashes = 1
    model.answer(0.001, 2)
    assert (model.held(), model.batcher.waiting) == (["b"], 1)


def test_a_withdrawn_worker_gets_nothing():
    model = Model()
    model.dispatcher.withdraw(model.workers[0])
    model.send("ab", 1)
    assert (model.held(), model.dispatcher.has_taker()) == ([], False)


def test_a_busy_worker_takes_a_partial_batch_early_only_if_it_is_long_to_copy():
    model, half = Model(size=8), bytes(1 << 19)
    model.send("a", 1, data=half)
    model.send("b", 1, data=half)
    model.answer(0.001, 1.001)
    model.send("c", 1.002, data=half)
    assert (model.held(), model.dispatcher.has_taker()) == (["b"], False)
    model.send("d", 1.002, data=half)
    assert model.held() == ["b", "cd"]
