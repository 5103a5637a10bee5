"""The batcher against a reference model on a fake clock, and gather and scatter against numpy."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge._native.batcher import BACKGROUND_LEVEL, Batcher, Budget, Job
from edge._native.rows import complete, gather, scatter
from edge.core.errors import Cancelled
from edge.core.inference import InferRequest
from edge.core.tensors import Tensor, TensorSpec, from_array, to_array
from edge.ipc.slot import Slot

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
ROOMY = (10**6, 10**12)


def job_at(arrived=0.0, deadline=math.inf, level=0):
    job = Job(InferRequest("m", "", []), None, arrived)
    job.deadline, job.level = deadline, level
    return job


def zeros(rows, width=1):
    return [Tensor("x", "UINT8", (rows, width), bytes(rows * width))]


def batcher_of(size, delay_s=0, splits=False, max_elements=0, preferred=(), own=ROOMY, shared=None, has_levels=False):
    batcher = Batcher(Budget(*own), shared or Budget(*ROOMY), delay_s, preferred, has_levels)
    batcher.configure(size, splits, max_elements)
    return batcher


def add_all(batcher, shapes):
    jobs = [job_at(index) for index in range(len(shapes))]
    assert all(batcher.add(job, zeros(*shape)) for job, shape in zip(jobs, shapes, strict=True))
    return jobs


@pytest.fixture(scope="module")
def slot():
    slot = Slot()
    yield slot
    slot.close()


class Reference:
    """The rules over one plain list. `level_size` is 0 for a model with no levels."""

    def __init__(self, size, delay_s, own, shared, preferred, level_size):
        self.size, self.delay_s, self.own, self.shared, self.level_size = size, delay_s, own, shared, level_size
        self.preferred, self.shapes, self.queue, self.retries = preferred, {}, [], []
        self.deadlines, self.delayed = {}, set()

    def waiting(self, background=None):
        jobs = [job for batch in self.retries for job in batch] + self.queue
        return [job for job in jobs if background in (None, job.level == BACKGROUND_LEVEL)]

    def size_bytes(self, jobs):
        return sum(math.prod(self.shapes[job]) for job in jobs)

    def rank(self, job):
        return max(job.level, 1), job in self.delayed

    def has_room(self, job):
        after = [*self.waiting(job.level == BACKGROUND_LEVEL), job]
        at_level = [each for each in after if each.level == job.level]
        if len(after) == 1 or (job.level == 1 and len(at_level) == 1):
            return True
        limits = [*self.own, *self.shared]
        used = [len(after), self.size_bytes(after)] * 2
        if job.level == BACKGROUND_LEVEL:
            limits[1::2] = [limit // 4 for limit in limits[1::2]]
        elif self.level_size:
            limits = [limit - limit // 2 + limit // 2 // job.level for limit in limits]
            used[0], limits[0] = len(at_level), self.level_size
        return all(each <= limit for each, limit in zip(used, limits, strict=True))

    def add(self, job, shape):
        self.shapes[job], self.deadlines[job] = shape, job.deadline
        if not self.has_room(job):
            return False
        self.queue = sorted([*self.queue, job], key=self.rank)
        return True

    def remove(self, jobs):
        self.queue = [job for job in self.queue if job not in jobs]
        self.retries = [kept for batch in self.retries if (kept := [job for job in batch if job not in jobs])]
        return jobs

    def retry(self, batches):
        for batch in reversed(batches):
            behind = [self.rank(other[0]) >= self.rank(batch[0]) for other in self.retries]
            self.retries.insert([*behind, True].index(True), batch)

    def expire(self, now):
        late = [job for job in self.waiting() if self.deadlines[job] <= now]
        self.deadlines |= {job: math.inf for job in late if job.delays}
        moved = [job for job in late if job.delays and job in self.queue]
        self.delayed.update(moved)
        self.queue = sorted([job for job in self.queue if job not in moved] + moved, key=self.rank)
        return self.remove([job for job in late if not job.delays])

    def lane(self, job):
        rows, width = self.shapes[job]
        return job.level == BACKGROUND_LEVEL, width if 0 < rows <= self.size else None

    def due_batch(self, mates, now):
        if self.lane(mates[0])[1] is None:
            return mates[:1]
        totals = np.cumsum([self.shapes[job][0] for job in mates])
        largest = max(self.preferred, default=math.inf)
        overshot = totals[-1] > largest and largest not in totals
        if totals[-1] >= self.size or now >= min(job.arrived for job in mates) + self.delay_s or overshot:
            limit = self.size
        else:
            limit = max(self.preferred.intersection(totals), default=0)
        return [job for job, total in zip(mates, totals, strict=True) if total <= limit]

    def take(self, now, is_early):
        lanes = [[job for job in self.queue if self.lane(job) == lane] for lane in set(map(self.lane, self.queue))]
        due = sorted(filter(None, (self.due_batch(mates, now) for mates in lanes)), key=lambda batch: batch[0].arrived)
        batch = min(self.retries[:1] + due, key=lambda batch: self.rank(batch[0]), default=None)
        if batch is None or (is_early and any(self.rank(job) != (1, False) for job in batch)):
            return None
        return self.remove(batch)


levels = st.sampled_from([1, 2, 2, 3, BACKGROUND_LEVEL])
steps = st.one_of(
    st.tuples(
        st.just("add"), st.integers(0, 6), st.integers(1, 3), st.sampled_from([3, 10, math.inf]), levels, st.booleans()
    ),
    st.tuples(st.just("add"), st.just(1), st.integers(1, 2), st.sampled_from([2, math.inf]), levels, st.just(True)),
    st.tuples(st.sampled_from(["take", "take early", "retry"])),
    st.tuples(st.sampled_from(["cancel", "wait"]), st.integers(0, 9)),
)


@seeded
@given(
    st.integers(0, 8),
    st.sampled_from([0, 4, 20]),
    st.tuples(st.integers(1, 12), st.integers(5, 60)),
    st.sampled_from([ROOMY, (8, 50)]),
    st.sets(st.integers(1, 6), max_size=2),
    st.sampled_from([0, 2, 9]),
    st.lists(steps, min_size=20),
)
def test_every_sequence_of_events_matches_the_reference(size, delay_s, own, limits, preferred, level_size, script):
    shared = Budget(*limits)
    real = batcher_of(size, delay_s, preferred=preferred, own=own, shared=shared, has_levels=level_size > 0)
    model, running = Reference(size, delay_s, own, limits, preferred, level_size), []
    now = 0
    for action, *arguments in script:
        now += 1
        if action == "add":
            rows, width, timeout_s, level, delays = arguments
            job = job_at(now, now + timeout_s, level if level_size or level == BACKGROUND_LEVEL else 0)
            job.delays = delays and 0 < job.level < BACKGROUND_LEVEL
            # Splitting, which a lower level always gets, has tests of its own.
            shape = (min(rows, size or rows) if job.level > 1 else rows, width)
            assert real.add(job, zeros(*shape), False, level_size) == model.add(job, shape)
        elif action == "wait":
            now += arguments[0]
        elif action == "cancel" and (jobs := model.waiting()):
            (job,) = model.remove([jobs[arguments[0] % len(jobs)]])
            assert real.fail(job, Cancelled()) is job
            assert real.fail(job, Cancelled()) is None
        elif action == "retry" and running:
            batch = running.pop()
            halves = [half for half in (batch[:1], batch[1:]) if half]
            real.retry(halves)
            model.retry(halves)
        elif action.startswith("take"):
            assert set(real.expire(now)) == set(model.expire(now))
            batch = real.take(now, False, action == "take early")
            assert batch == model.take(now, action == "take early")
            if batch:
                running.append(batch)
            elif action == "take":
                assert real.next_due == min((job.arrived + delay_s for job in model.queue), default=math.inf)
        ordinary, background = model.waiting(False), model.waiting(True)
        assert real.waiting == len(model.waiting())
        assert (shared.requests, shared.size_bytes) == (len(ordinary), model.size_bytes(ordinary))
        assert (shared.background_requests, shared.background_bytes) == (len(background), model.size_bytes(background))
        assert all(real.next_deadline <= job.deadline == model.deadlines[job] for job in model.waiting())


@seeded
@given(
    st.sampled_from(["FP32", "INT64", "BYTES"]),
    st.lists(st.tuples(st.integers(0, 11), st.integers(0, 2)), min_size=1, max_size=8),
    st.integers(0, 5),
    st.booleans(),
    st.randoms(use_true_random=False),
)
def test_each_request_gets_its_own_rows_back_in_any_order_of_completion(slot, datatype, shapes, size, splits, random):
    batcher, sent = batcher_of(size, splits=splits), {}
    for index, shape in enumerate(shapes):
        values = np.arange(math.prod(shape)).reshape(shape) + 100 * index
        if datatype == "BYTES":
            values = np.array([b"\0" * (n % 3) + b"%d" % n for n in values.flat], object).reshape(shape)
        else:
            values = values.astype(datatype.lower().replace("fp", "float"))
        tensors = [from_array("a", datatype, values), from_array("b", "INT8", np.full(shape[:1], index, np.int8))]
        sent[job := job_at(index)] = tensors
        batcher.add(job, tensors)
    specs = (TensorSpec("a", datatype, None), TensorSpec("b", "INT8", None))
    batches, finished = list(iter(lambda: batcher.take(100), None)), []
    random.shuffle(batches)
    for batch in batches:
        placements, rows = gather(batch, slot)
        assert rows <= size or (len(batch) == 1 and not (splits and size))
        assert all(offset % 64 == 0 for _, _, offset, _ in placements)
        assert scatter(batch, slot, placements, specs)
        finished += complete(batch, 0.0)
    assert len(finished) == len(sent)
    assert {job: job.outputs for job in finished} == sent


def test_interleaved_lengths_make_two_batches():
    batcher = batcher_of(32)
    jobs = add_all(batcher, [(1, 3), (1, 5), (1, 3), (1, 5)])
    assert [batcher.take(9), batcher.take(9), batcher.take(9)] == [jobs[::2], jobs[1::2], None]


def test_a_partial_batch_waits_from_its_oldest_request_to_the_microsecond():
    batcher = batcher_of(4, delay_s=5)
    jobs = add_all(batcher, [(1,), (1,)])
    assert batcher.take(5 - 1e-6) is None
    assert batcher.take(5) == jobs


def test_only_a_full_batch_is_given_early_and_its_wait_in_the_worker_is_queue_time():
    batcher = batcher_of(2)
    first, second, _ = add_all(batcher, [(1,)] * 3)
    assert [batcher.take(5, only_if_full=True), batcher.take(5, only_if_full=True)] == [[first, second], None]
    batcher.retry([[second]])
    assert batcher.take(9) == [second]
    assert [job.queue_s for job in complete([first, second], 1.0, held_s=0.5)] == [5.5, 8.5]


def test_a_preferred_size_does_not_wait():
    batcher = batcher_of(8, delay_s=99, preferred=(2, 4))
    jobs = add_all(batcher, [(1,)] * 5)
    assert [batcher.take(5), batcher.take(5)] == [jobs[:4], None]


@pytest.mark.parametrize(("rows", "is_due"), [([7], True), ([3, 4], True), ([2, 5], True), ([5], False)])
def test_rows_past_the_largest_preferred_size_do_not_wait(rows, is_due):
    batcher = batcher_of(8, delay_s=99, preferred=(2, 6))
    jobs = add_all(batcher, [(count,) for count in rows])
    assert batcher.take(5) == (jobs if is_due else None)


def test_the_element_budget_makes_batches_of_long_rows_smaller():
    batcher = batcher_of(32, max_elements=20)
    add_all(batcher, [(1, 8)] * 3 + [(1, 2)] * 3 + [(1, 99)] * 2)
    assert [len(batch) for batch in iter(lambda: batcher.take(9), None)] == [2, 1, 3, 1, 1]


def test_a_split_request_lets_later_ones_in_between_its_parts():
    batcher = batcher_of(2, splits=True)
    large, small = add_all(batcher, [(6,), (1,)])
    assert [batch[0].whole or batch[0] for batch in iter(lambda: batcher.take(9), None)] == [large, small, large, large]


def test_a_large_background_request_is_split_where_another_would_run_whole():
    batcher, background = batcher_of(2), job_at(0, level=BACKGROUND_LEVEL)
    batcher.add(background, zeros(4))
    (part,) = batcher.take(1)
    (ordinary,) = add_all(batcher, [(4,)])
    batcher.retry([[part]])
    assert [batcher.take(2), batcher.take(2)] == [[ordinary], [part]]
    assert [(job.whole, job.rows) for job in (part, *batcher.take(2))] == [(background, 2)] * 2


def test_one_models_flood_at_a_low_level_leaves_room_for_anothers_higher_ones():
    shared = Budget(12, 10**6)
    flooded, other = (batcher_of(4, shared=shared, has_levels=True) for _ in range(2))
    admitted = [
        sum(batcher.add(job_at(level=level), zeros(1), False, 99) for _ in range(20))
        for batcher, level in ((flooded, BACKGROUND_LEVEL), (flooded, 3), (other, 2), (other, 1))
    ]
    assert admitted == [12, 8, 1, 3]


def test_failing_one_part_ends_the_whole_request():
    batcher = batcher_of(2, splits=True)
    (whole,) = add_all(batcher, [(8,)])
    (first,), (second,) = batcher.take(9), batcher.take(9)
    assert batcher.fail(first, Cancelled()) is whole
    assert (batcher.take(9), batcher.waiting, complete([second], 0.0)) == (None, 0, [])


@pytest.mark.parametrize("parts_taken", [1, 2])
def test_a_split_request_runs_whole_once_batching_is_off(parts_taken):
    batcher = batcher_of(2, splits=True)
    (whole,) = add_all(batcher, [(4,)])
    parts = [batcher.take(9)[0] for _ in range(parts_taken)]
    batcher.configure(0)
    for part in parts:
        batcher.unsplit(part)
    assert [batcher.take(9), batcher.take(9)] == [[whole], None]


def test_empty_tensors_cannot_claim_endless_parts():
    batcher = batcher_of(2, splits=True)
    jobs = add_all(batcher, [(2**40, 0)])
    assert [batcher.take(9), batcher.take(9)] == [jobs, None]


def test_a_full_server_still_admits_one_request_for_each_model():
    shared = Budget(2, 10**6)
    busy, quiet = batcher_of(4, shared=shared), batcher_of(4, shared=shared)
    assert [each.add(job_at(), zeros(1)) for each in (busy, busy, busy, quiet, quiet)] == [
        True,
        True,
        False,
        True,
        False,
    ]


def test_outputs_without_a_row_for_each_input_row_are_not_shared_out(slot):
    batcher = batcher_of(4)
    jobs = add_all(batcher, [(1,), (2,)])
    for shape in ((2, 3), (), (6,)):
        assert not scatter(jobs, slot, [("y", shape, 0, math.prod(shape))], (TensorSpec("y", "UINT8", None),))
    assert [job.outputs for job in jobs] == [[], []]


def test_outputs_are_copies_that_outlive_the_slot(slot):
    (job,) = add_all(batcher_of(4), [(1,)])
    slot.writable(2)[:2] = b"\1\2"
    scatter([job], slot, [("y", (2,), 0, 2)], (TensorSpec("y", "UINT8", None),))
    slot.writable(2)[:2] = b"\0\0"
    assert to_array(job.outputs[0]).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("datatype", "placements"),
    [
        ("FP32", []),
        ("FP32", [("other", (2,), 0, 8)]),
        ("FP32", [("y", (2,), -8, 8)]),
        ("FP32", [("y", (2,), 2**40, 8)]),
        ("FP32", [("y", (2,), 2**63, 8)]),
        ("FP32", [("y", (2,), 8, -8)]),
        ("FP32", [("y", (2,), 0, 4)]),
        ("FP32", [("y", (2,), 0, 12)]),
        ("FP32", [("y", (2, -1), 0, 8)]),
        ("FP32", [("y", (2, 2**62, 4), 0, 8)]),
        ("BYTES", [("y", (2,), 0, 8)]),
    ],
)
def test_a_worker_that_misreports_its_outputs_is_not_believed(slot, datatype, placements):
    jobs = add_all(batcher_of(4), [(1,), (1,)])
    slot.writable(16)[:16] = b"\xff" * 16
    with pytest.raises(ValueError):
        scatter(jobs, slot, placements, (TensorSpec("y", datatype, None),))


def test_jobs_share_a_batch_only_within_their_group():
    batcher = Batcher(Budget(10, 100), Budget(10, 100))
    batcher.configure(8)
    jobs = [Job(None, None, number) for number in range(4)]
    for number, job in enumerate(jobs):
        job.group = number % 2
        batcher.add(job, [Tensor("x", "UINT8", (1,), b"\0")])
    assert [batcher.take(9), batcher.take(9)] == [jobs[::2], jobs[1::2]]
