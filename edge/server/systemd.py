"""Tells systemd how the server is doing, when it runs under `Type=notify`."""

import asyncio
import contextlib
import os
import socket

# While models load, systemd is asked for this much more time, well before the last grant runs out.
_EXTENSION_S, _EXTEND_EVERY_S = 60, 10


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(message.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)


async def keep_informed(started: "asyncio.Task[None]") -> None:
    """Ready once every model has loaded or failed. The watchdog shows only that the event loop turns."""
    await asyncio.gather(_extend_start(started), _feed_watchdog())


async def _extend_start(started: "asyncio.Task[None]") -> None:
    """Each load has a `startupTimeout` of its own, and a TensorRT build's is longer than any sensible unit's."""
    while not started.done():
        notify(f"EXTEND_TIMEOUT_USEC={_EXTENSION_S * 1_000_000}")
        await asyncio.wait([started], timeout=_EXTEND_EVERY_S)
    if not started.cancelled():
        notify("READY=1")


async def _feed_watchdog() -> None:
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    while microseconds.isdigit() and int(microseconds):
        notify("WATCHDOG=1")
        await asyncio.sleep(int(microseconds) / 1e6 / 3)
