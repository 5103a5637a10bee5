"""`edge`, with a count of the front's interpreted calls that SIGUSR1 writes to the log and starts again."""

import itertools
import json
import os
import signal
import sys
from collections import Counter

COMMAND = [sys.executable, __file__]


def interpreted_calls(server, action):
    """How often each function, as `module.name`, was interpreted while `action` ran. Compiled code makes no frame."""
    for step in (lambda: None, action):
        step()
        number = server.log.count("calls ")
        server.process.send_signal(signal.SIGUSR1)
        line = server.wait_for_log(rf"(?m)^calls {number} (.*)\n")[1]
    return Counter(json.loads(line))


def main():
    from edge.cli.entry import main

    calls, numbers = Counter(), itertools.count()

    def count(frame, event, _):
        if event == "call":
            calls[f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"] += 1

    def report(*_):
        sys.setprofile(None)
        os.write(2, f"calls {next(numbers)} {json.dumps(calls)}\n".encode())
        calls.clear()
        sys.setprofile(count)

    signal.signal(signal.SIGUSR1, report)
    main()


if __name__ == "__main__":
    main()
