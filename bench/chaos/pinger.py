"""Asks for `/ping` at a fixed rate until its input ends, and prints what it saw: `python -m bench.chaos.pinger PORT`.

It is a process of its own so that no other caller's work is counted as the server's.
"""

import http.client
import itertools
import select
import sys
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import msgspec

from bench.process import HOST

RATE_PER_S = 50
#: They take turns, so that one slow answer does not make the next ping late.
_CONNECTIONS = 16
_TIMEOUT_S = 10


class Pings(msgspec.Struct, frozen=True):
    #: From when each was due, so that a stall counts against every ping that it held up.
    latencies_s: list[float]
    failures: list[str]

    def percentile_ms(self, percent: int) -> float:
        ordered = sorted(self.latencies_s)
        return 1000 * ordered[min(len(ordered) * percent // 100, len(ordered) - 1)]


def main(port: int) -> None:
    def ask_in_turn(first: int) -> None:
        connection = http.client.HTTPConnection(HOST, port, timeout=_TIMEOUT_S)
        for count in itertools.count(first, _CONNECTIONS):
            due = began + count / RATE_PER_S
            if select.select([sys.stdin], [], [], max(0, due - perf_counter()))[0] and count:
                return
            try:
                connection.request("GET", "/ping")
                reply = connection.getresponse()
                content = reply.read()
                if reply.status != 200:
                    pings.failures.append(f"{reply.status} {content[:300]!r}")
            except (OSError, http.client.HTTPException) as error:
                pings.failures.append(repr(error))
                connection.close()
            pings.latencies_s.append(perf_counter() - due)

    pings, began = Pings([], []), perf_counter()
    with ThreadPoolExecutor(_CONNECTIONS) as threads:
        list(threads.map(ask_in_turn, range(_CONNECTIONS)))
    sys.stdout.buffer.write(msgspec.json.encode(pings))


if __name__ == "__main__":
    main(int(sys.argv[1]))
