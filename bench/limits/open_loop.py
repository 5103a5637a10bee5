"""Sends HTTP requests on a fixed schedule however slowly they are answered, which wrk cannot do."""

import msgspec

from bench.host import BenchError
from bench.process import raw_request
from bench.samples import Body
from edge.tools.tune.load import NO_REPLY, Target, fixed_rate

DRAIN_TIMEOUT_S = 30
MOST_CONNECTIONS = 4000


class Outcome(msgspec.Struct, frozen=True):
    status: int
    #: From when the request was due, so a late send counts against the server rather than for it. 0 for an error.
    latency_s: float


def send_at_rate(port: int, path: str, body: Body | None, rate: float, seconds: float) -> list[Outcome]:
    """Opens another connection whenever all are busy. A request that gets no reply makes the run invalid."""
    request = raw_request(port, path, body)
    timings = fixed_rate(Target(port, [request], DRAIN_TIMEOUT_S), rate, seconds, MOST_CONNECTIONS)
    if lost := timings.errors.get(NO_REPLY):
        raise BenchError(f"{lost} requests to {path} got no reply")
    errors = [Outcome(int(status), 0) for status, count in timings.errors.items() for _ in range(count)]
    return [Outcome(200, latency_s) for latency_s in timings.latencies_s] + errors
