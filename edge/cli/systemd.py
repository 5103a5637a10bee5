"""Tells systemd how the server is doing, when it runs under `Type=notify`."""

import asyncio
import contextlib
import os
import socket


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(message.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)


async def keep_informed(started: "asyncio.Task[None]") -> None:
    """Ready once every model has loaded or failed. The watchdog shows only that the event loop turns."""
    started.add_done_callback(lambda task: None if task.cancelled() else notify("READY=1"))
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    while microseconds.isdigit() and int(microseconds):
        notify("WATCHDOG=1")
        await asyncio.sleep(int(microseconds) / 1e6 / 3)
