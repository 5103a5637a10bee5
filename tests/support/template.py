"""`template.py FD MODULE...` imports the modules, and forks an `edge` for each order of tests/support/forked.py."""

import fcntl
import gc
import importlib
import json
import os
import socket
import sys
import time

from edge.cli.entry import main


def wait_for_order(orders):
    """Returns only in a new process, with its order and descriptors."""
    while True:
        message, fds, _, _ = socket.recv_fds(orders, 1 << 20, 64)
        if not message:
            os._exit(0)
        if not (between := os.fork()):
            break
        os.waitpid(between, 0)
        for fd in fds:
            os.close(fd)
    # The process between exits, which hands the new one to the test's process.
    between = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == between:
        time.sleep(0.0005)
    os.setsid()
    orders.send(str(os.getpid()).encode())
    return json.loads(message), fds


def renumber(fds, numbers):
    out_of_the_way = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers) + 1) for fd in fds]
    for fd in fds:
        os.close(fd)
    for fd, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)


def become_edge(orders_fd, *modules):
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=int(orders_fd)) as orders:
        order, fds = wait_for_order(orders)
    renumber(fds, order["numbers"])
    os.chdir(order["folder"])
    os.environ.clear()
    os.environ.update(order["environment"])
    sys.argv = ["edge", *order["arguments"]]
    exec(order["prelude"], {})
    main()


if __name__ == "__main__":
    become_edge(*sys.argv[1:])
