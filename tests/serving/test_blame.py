import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge._native.batcher import Job
from edge.core.errors import ModelCrashed, RunTimeout
from edge.core.inference import InferRequest, SequenceStep
from edge.core.tensors import Tensor
from edge.ipc.messages import Failed
from edge.processes.policy import Death
from edge.serving.blame import Quarantine, after_death, after_failure

CRASH, HANG, FROZEN = (Death(cause, "ended") for cause in ("crash", "hang", "frozen"))


def request(*contents):
    tensors = [Tensor(f"x{index}", "UINT8", (len(data),), data) for index, data in enumerate(contents)]
    return InferRequest("model", "", tensors)


def job(deadline=float("inf")):
    made = Job(request(b"data"), None, 0)
    made.deadline = deadline
    return made


def play(guilt, judge):
    """Runs one batch to the end. Gives each job's status, and the count of runs that failed."""
    jobs = [job() for _ in guilt]
    guilty = [each for each, is_guilty in zip(jobs, guilt, strict=True) if is_guilty]
    statuses, batches, failed_runs = {}, [jobs], 0
    while batches:
        batch = batches.pop(0)
        if any(each in guilty for each in batch):
            failed_runs += 1
            verdict = judge(batch)
            batches[:0] = verdict.retries
            if verdict.error:
                statuses[batch[0]] = verdict.error.status
        else:
            statuses |= dict.fromkeys(batch, 200)
    return [statuses[each] for each in jobs], failed_runs


guilts = given(st.lists(st.booleans(), min_size=1, max_size=32))
seeded = settings(derandomize=True, deadline=None, max_examples=30, database=None)


@pytest.mark.parametrize(("death", "status", "tries_alone"), [(CRASH, 500, 2), (HANG, 504, 1)])
@seeded
@guilts
def test_deaths_fail_exactly_the_culprits_in_a_bounded_number_of_tries(death, status, tries_alone, guilt):
    statuses, deaths = play(guilt, lambda batch: after_death(batch, True, death, now=1))
    assert statuses == [status if each else 200 for each in guilt]
    assert deaths == any(guilt) + tries_alone * sum(guilt)


@pytest.mark.parametrize(("kind", "status"), [("rejected", 400), ("out_of_memory", 503), ("internal", 500)])
@seeded
@guilts
def test_failed_runs_are_halved_until_exactly_the_culprits_fail(kind, status, guilt):
    statuses, failed_runs = play(guilt, lambda batch: after_failure(batch, Failed(kind, "why")))
    assert statuses == [status if each else 200 for each in guilt]
    assert failed_runs <= 6 * sum(guilt)


@pytest.mark.parametrize(("had_begun", "death"), [(False, CRASH), (False, HANG), (True, None)])
def test_a_batch_that_cannot_have_ended_its_worker_goes_back_whole_and_unmarked(had_begun, death):
    batch = [job(), job()]
    for _ in range(10):
        assert after_death(batch, had_begun, death, now=1).retries == [batch]
    assert not any(each.crashes or each.hangs for each in batch)


def test_a_lone_hang_gets_a_second_try_only_before_its_deadline():
    assert after_death([job(deadline=60)], True, HANG, now=60 - 1e-6).retries
    verdict = after_death([job(deadline=60)], True, HANG, now=60)
    assert isinstance(verdict.error, RunTimeout) and verdict.remember


def test_a_frozen_worker_does_not_make_a_slow_request_of_an_innocent_one():
    survivor = job(deadline=2)
    after_death([survivor, job()], True, HANG, now=1)
    assert after_death([survivor], True, FROZEN, now=3).retries == [[survivor]]


def test_a_culprit_is_known_by_every_byte_whatever_the_order_of_its_inputs():
    quarantine, data = Quarantine(), bytes(10_000)
    quarantine.add(request(data, b"second"), ModelCrashed("it crashes"), now=0)
    reordered = request(memoryview(data), b"second")
    reordered.inputs.reverse()
    assert isinstance(quarantine.find(reordered), ModelCrashed)
    for position in (0, 1, 9_999):
        assert quarantine.find(request(data[:position] + b"\1" + data[position + 1 :], b"second")) is None
    assert quarantine.find(request(b"second", data)) is None


def test_a_culprit_is_forgotten_after_a_minute():
    quarantine = Quarantine()
    quarantine.add(request(b""), RunTimeout("it hangs"), now=100)
    quarantine.forget_until(160 - 1e-6)
    assert isinstance(quarantine.find(request(b"")), RunTimeout)
    quarantine.forget_until(160)
    assert not quarantine.known


def test_only_the_latest_culprits_are_kept():
    quarantine = Quarantine()
    for index in range(100):
        quarantine.add(request(bytes([index])), ModelCrashed("it crashes"), now=index / 10)
    assert [index for index in range(100) if quarantine.find(request(bytes([index])))] == list(range(36, 100))


def test_a_lone_request_that_shared_the_device_is_tried_again_whatever_its_deadline():
    assert isinstance(after_death([job(deadline=0)], True, HANG, 1).error, RunTimeout)
    batch = [job(deadline=0)]
    verdict = after_death(batch, True, HANG, 1, shared=True)
    assert (verdict.error, verdict.retries) == (None, [batch])


def test_one_sequences_crash_condemns_no_identical_step_of_another():
    quarantine, steps = Quarantine(), [request(b"data") for _ in range(3)]
    for step, sequence_id in zip(steps, (1, 1, 2), strict=True):
        step.sequence = SequenceStep(sequence_id)
    quarantine.add(steps[0], ModelCrashed("it crashes"), 0)
    assert [bool(quarantine.find(step)) for step in steps] == [True, True, False]
