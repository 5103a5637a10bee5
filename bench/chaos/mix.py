"""The abuses of the memory run, sized for its cap: the models that they need, and the answers that each may get."""

import random
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import Struct

from bench.chaos import abuses, calls, models
from bench.chaos.calls import Answer, Call
from bench.memory_cap import GIB, MIB
from bench.servers.base import Ports

LIMIT_BYTES = GIB
DESCRIPTORS = 1024
#: Short timeouts let many stalls run their course. The last flag keeps endless kills from reading as a crash loop.
FLAGS = (
    "--http-read-timeout-secs=3", "--http-idle-timeout-secs=5", "--max-loaded-models=1", "--recovery-stable-secs=0.2",
)  # fmt: skip
#: The models whose workers may be killed too: their runs are short, so none is blamed for three kills.
KILLABLE = ("fill", "streamed", "scratch", "largest")
LEFT_OUT = "a read-only or full capture folder, an archive on a full disk, and kill -9 while state is saved"
_AT_ONCE = 4
_CROWD_STAYS_S = 1.5


class Abuse(Struct, frozen=True):
    name: str
    run: Callable[[Ports], list[Answer]]
    #: The statuses that are right. "memory" stands for any refusal that names a limit on memory.
    allowed: tuple[str, ...]
    #: The one of them, if any, without which the abuse never got as far as it was meant to.
    proof: str = ""


def add_models(repository: Path) -> None:
    graphs = {"fill": models.FILL, "streamed": models.FILL, "scratch": models.SCRATCH, "largest": models.LARGEST}
    for name, graph in (graphs | {"strings": models.STRINGS, "many": models.many_tensors()}).items():
        models.add_model(repository, name, graph)
    handler = models.HANDLER
    models.add_model(repository, "hang", models.ANY_ROWS, handler=handler, responseTimeout=2, maxBatchDelay=200)
    models.add_model(repository, "files", models.ONE_ROW, handler=handler, responseTimeout=2)
    for name in "ab":
        models.add_model(repository, name, models.ANY_ROWS, handler=handler, minWorkers=0)


def _refused_then_served(ports: Ports) -> list[Answer]:
    first = calls.ask_fill(ports.http, "fill", 650 * MIB, is_binary=True)
    return [first, calls.ask_scratch(ports.http, "scratch", 200 * MIB)]


def _hang(ports: Ports) -> list[Answer]:
    answers = abuses.hang_among_six(ports.http, "hang")
    is_blame_right = [each.status == "504" for each in answers] == [number == 2 for number in range(6)]
    return answers if is_blame_right else [Answer("wrong", f"not one 504, for the third: {answers}")]


def _crowd(ports: Ports) -> list[Answer]:
    """Liveness is asked on new connections."""
    answers = []
    with abuses.idle_connections(ports.http):
        for _ in range(10):
            answers.append(Call(ports.http, "/v2/health/live").answer())
            time.sleep(_CROWD_STAYS_S / 10)
    # The next abuses need the room back.
    deadline = time.monotonic() + calls.TIMEOUT_S
    while Call(ports.http, "/v2").answer().status == "503" and time.monotonic() < deadline:
        time.sleep(0.05)
    return answers


_SERVED_OR_REFUSED = ("200", "memory")
_STREAM_ENDED = ("DEADLINE_EXCEEDED", "memory")
MIXED = (
    Abuse("250 MiB as JSON", lambda at: [calls.ask_fill(at.http, "fill", 250 * MIB)], _SERVED_OR_REFUSED),
    Abuse("40 MiB as JSON", lambda at: [calls.ask_fill(at.http, "fill", 40 * MIB)], _SERVED_OR_REFUSED, "200"),
    Abuse(
        "a stream that reads none of 300 replies of 16 MiB",
        lambda at: abuses.stall_streams(at.grpc, "streamed", 1, 16 * MIB),
        _STREAM_ENDED,
    ),
    Abuse(
        "53 stalled streams, with replies of 64 KiB",
        lambda at: abuses.stall_streams(at.grpc, "streamed", 53, 64 * 1024),
        _STREAM_ENDED,
    ),
    Abuse("200 gzip calls of 60 MiB", lambda at: abuses.send_gzip_calls(at.grpc, "largest"), ("OK", "memory"), "OK"),
    Abuse("650 MiB of one model, then 200 of another", _refused_then_served, ("400", *_SERVED_OR_REFUSED), "200"),
    Abuse("a run of 3,000 MiB", lambda at: [calls.ask_scratch(at.http, "scratch", 3000 * MIB)], ("memory",), "memory"),
    Abuse("a body of 48 MiB", lambda at: [calls.ask_largest(at.http, "largest", 48 * MIB)], _SERVED_OR_REFUSED, "200"),
    Abuse(
        "eight uploads of 32 MiB that trickle",
        lambda at: abuses.trickle_uploads(at.http, "largest", 32 * MIB),
        ("408", "memory"),
        "408",
    ),
    Abuse(
        "three million empty strings",
        lambda at: [calls.ask_empty_strings(at.http, "strings", 3_000_000)],
        _SERVED_OR_REFUSED,
    ),
    Abuse("3,000 named outputs", lambda at: [abuses.name_every_output(at.http, "many")], _SERVED_OR_REFUSED, "200"),
    Abuse("a hang among six", _hang, ("200", "504"), "504"),
    Abuse("room for one model, which is busy", lambda at: abuses.ask_beside_busy(at.http, "a", "b"), ("200",), "200"),
    Abuse("eight slow files that cannot batch", lambda at: abuses.send_slow_files(at.http, "files"), ("200",), "200"),
)
#: It runs between rounds of the others, whose new connections it would rightly have refused.
CROWD = Abuse("1,100 idle connections", _crowd, ("200",), "200")


class Tally:
    """How one abuse has been answered."""

    def __init__(self, abuse: Abuse) -> None:
        self.abuse = abuse
        self.runs = 0
        self.statuses: Counter[str] = Counter()
        self._kinds: set[str] = set()
        self._faults: list[Answer] = []

    def run(self, ports: Ports) -> None:
        try:
            answers = self.abuse.run(ports)
        except OSError as error:
            answers = [Answer("broken", repr(error))]
        self.runs += 1
        for answer in answers:
            kind = "memory" if answer.is_memory_refusal else answer.status
            self.statuses[answer.status] += 1
            self._kinds.add(kind)
            if kind not in self.abuse.allowed:
                self._faults.append(answer)

    def problems(self, *, needs_proof: bool) -> list[str]:
        """In a short run, an abuse may be refused every time for what the others hold."""
        problems = [f"{each.status} {each.message[:300]}" for each in dict.fromkeys(self._faults)][:3]
        if not self.statuses:
            problems.append("it never ran")
        elif needs_proof and self.abuse.proof and self.abuse.proof not in self._kinds:
            problems.append(f"no answer was {self.abuse.proof}")
        return [f"{self.abuse.name}: {problem}" for problem in problems]


class Mix:
    """Runs every abuse once a round, a few at a time, in an order that changes."""

    def __init__(self, ports: Ports, seed: int) -> None:
        self.tallies = [Tally(abuse) for abuse in (*MIXED, CROWD)]
        self._ports = ports
        self._random = random.Random(seed)

    def run_round(self, is_cancelled: Callable[[], bool]) -> None:
        def run(tally: Tally) -> None:
            if not is_cancelled():
                tally.run(self._ports)

        *mixed, crowd = self.tallies
        self._random.shuffle(mixed)
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            list(threads.map(run, mixed))
        run(crowd)
