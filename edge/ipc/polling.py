"""When to poll for a message instead of sleeping. Waking a core takes longer than a small model's run.

Polling pays only for a caller that waits for each answer before it asks again, which shows as batches of one request.
Under more load the cores have better uses.
"""

#: How long a worker polls for its next batch, and the front for an answer.
WORKER_POLL_S = 0.0005
FRONT_POLL_S = 0.0002
_RARE_PER_LOST_S = 20
_REST_PER_LOST_S = 100
_MAX_REST_S = 5.0


def worker_polls(cores: int, is_lone: bool, last_gap_s: float, now: float, rests_until: float) -> bool:
    """`last_gap_s` is the time from its previous answer to the batch after that."""
    return cores > 1 and is_lone and last_gap_s < WORKER_POLL_S and now >= rests_until


def rest_after(began: float, ended: float, rests_until: float) -> float:
    """The time until which a worker does without polling, after a poll between these times.

    A poll gives way to other threads, so one that overruns shows that the core was not idle, or that a CPU quota ran
    out. A rare overrun is let pass. After frequent ones, the rest keeps such losses to a hundredth of the time.
    """
    lost_s = ended - began
    if lost_s < 2 * WORKER_POLL_S:
        return rests_until
    is_rare = began - rests_until > _RARE_PER_LOST_S * lost_s
    return ended if is_rare else ended + min(lost_s * _REST_PER_LOST_S, _MAX_REST_S)


def front_polls(is_lone: bool, last_run_s: float, worker_is_awake_elsewhere: bool) -> bool:
    """Only beside a worker that has found an idle core to poll on, and for a run too short to need other threads."""
    return is_lone and worker_is_awake_elsewhere and last_run_s < FRONT_POLL_S / 2
