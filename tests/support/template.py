"""A process that has done the front's imports, and forks an `edge` for each order of tests/support/forked.py."""

import gc
import importlib
import json
import os
import socket
import sys

from edge.cli.entry import main


def wait_for_order(orders):
    """Returns only in a new process, with its order."""
    while True:
        message, fds, _, _ = socket.recv_fds(orders, 1 << 20, 3)
        if not message:
            os._exit(0)
        # The process between exits, which hands the new one to the test's process.
        if between := os.fork():
            os.waitpid(between, 0)
            orders.send(b"adopted")
            for fd in fds:
                os.close(fd)
        elif os.fork():
            os._exit(0)
        else:
            os.setsid()
            orders.send(str(os.getpid()).encode())
            return json.loads(message), fds


def become_edge():
    gc.disable()
    for name in ("cli.commands", "cli.serve", "server.lifecycle", "server.listeners", "api.grpc.server"):
        importlib.import_module(f"edge.{name}")
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=int(sys.argv[1])) as orders:
        order, fds = wait_for_order(orders)
    for standard, fd in enumerate(fds):
        os.dup2(fd, standard)
        os.close(fd)
    os.chdir(order["folder"])
    os.environ.clear()
    os.environ.update(order["environment"])
    sys.argv = ["edge", *order["arguments"]]
    exec(order["prelude"], {})
    main()


if __name__ == "__main__":
    become_edge()
