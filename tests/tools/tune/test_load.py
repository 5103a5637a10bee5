"""The load generator, against servers that stall, refuse and hang up."""

import contextlib
import itertools
import socketserver
import threading
import time

from edge.tools.tune import load
from edge.tools.tune.load import NO_REPLY, Target, Timings, closed_loop, fixed_rate

REQUEST = b"GET / HTTP/1.1\r\n\r\n"


@contextlib.contextmanager
def mock(answer, requests=(REQUEST,), patience_s=60):
    """`answer(number, request line)` gives a status, or None to hang up."""
    numbers = itertools.count()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                while (line := self.rfile.readline()) and self.rfile.readline():
                    if (status := answer(next(numbers), line)) is None:
                        return
                    self.wfile.write(b"HTTP/1.1 %d X\r\nContent-Length: 2\r\n\r\nok" % status)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield Target(server.server_address[1], requests, patience_s)
        finally:
            server.shutdown()


def test_requests_held_up_by_a_stall_are_timed_from_when_they_were_due():
    with mock(lambda number, _: time.sleep(0.5 * (number == 0)) or 200) as target:
        timings = fixed_rate(target, rate=100, seconds=0.2, most_connections=1)
    # All twenty were due within 0.2 s, and none could be answered before 0.5 s.
    assert len(timings.latencies_s) == 20
    assert min(timings.latencies_s) >= 0.3


def test_a_fixed_rate_goes_on_sending_while_nothing_is_answered():
    everyone = threading.Barrier(30, timeout=60)
    with mock(lambda *_: 200 + 0 * everyone.wait()) as target:
        timings = fixed_rate(target, rate=300, seconds=0.1, most_connections=30)
    assert (len(timings.latencies_s), timings.errors) == (30, {})


def test_no_request_is_sent_before_it_is_due():
    arrivals = []
    with mock(lambda *_: arrivals.append(time.monotonic()) or 200) as target:
        began = time.monotonic()
        fixed_rate(target, rate=50, seconds=0.2, most_connections=4)
    assert [arrived >= began + index / 50 for index, arrived in enumerate(sorted(arrivals))] == [True] * 10


def test_a_closed_loop_keeps_its_connections_busy_and_counts_every_reply():
    everyone, lines = threading.Barrier(3, timeout=60), []

    def answer(number, line):
        lines.append(line)
        if number < 3:
            everyone.wait()
        return 200

    with mock(answer, [b"GET /a HTTP/1.1\r\n\r\n", b"GET /b HTTP/1.1\r\n\r\n"]) as target:
        timings = closed_loop(target, 3, 0.1)
    assert (len(timings.latencies_s), timings.errors) == (len(lines), {})
    assert sum(b"/a" in line for line in lines) == (len(lines) + 1) // 2


def test_refusals_and_hang_ups_are_errors_and_no_part_of_the_latencies():
    with mock(lambda number, _: (200, 503, None)[number % 3]) as target:
        point = fixed_rate(target, rate=300, seconds=0.1, most_connections=1).point()
    assert (point.replies, point.errors) == (10, {"503": 10, NO_REPLY: 10})
    assert not point.meets(1e9)


def test_a_server_that_never_answers_is_given_up_on():
    over = threading.Event()
    with mock(lambda *_: over.wait(60) and None, patience_s=0.1) as target:
        point = closed_loop(target, 2, 0.05).point()
        over.set()
    assert (point.replies, point.p99_ms, point.errors) == (0, None, {NO_REPLY: 2})


def test_a_generator_that_sends_late_says_so(monkeypatch):
    set_alarm = load.Alarm.set
    monkeypatch.setattr(load.Alarm, "set", lambda alarm, when: set_alarm(alarm, when and when + 1.5))
    with mock(lambda *_: 200) as target:
        assert fixed_rate(target, rate=100, seconds=0.02, most_connections=2).generator_limited


def test_a_generator_is_the_limit_when_it_is_never_idle_and_not_when_it_waits(monkeypatch):
    with mock(lambda *_: 200) as target:
        for clock, limited in ((lambda: 2 * time.monotonic(), True), (lambda: time.monotonic() / 4, False)):
            monkeypatch.setattr(load, "_busy_s", clock)
            assert closed_loop(target, 1, 0.05).generator_limited is limited


def test_percentiles_are_nearest_ranks():
    point = Timings([number / 1e3 for number in range(1, 201)], {}, 4, False).point()
    assert (point.p50_ms, point.p90_ms, point.p99_ms, point.replies_per_s) == (100, 180, 198, 50)
