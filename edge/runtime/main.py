"""The life of a model worker: load, report, run batches, exit."""

import gc
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from msgspec.structs import replace

from edge.core.errors import LoadError
from edge.host.proc import private_bytes
from edge.ipc.messages import Loaded, LoadFailed, Start, decode_start, encode
from edge.ipc.parent import Parent
from edge.ipc.slot import Slot

if TYPE_CHECKING:
    from edge.runtime.lanes import Lane
    from edge.runtime.load.loading import Ready

#: What follows a load: measuring it for the report, and then serving, which says whether it ended cleanly.
_Steps = tuple[Callable[[], Loaded], Callable[[], bool]]


def preload() -> None:
    """Does, in the fork server, the imports that all workers share."""
    from edge.runtime import preloading

    preloading.preload()


def run(parent: Parent) -> NoReturn:
    # Both are read when their library is imported. numpy's thread pool would cost start-up time and do no work.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        clean = _work(parent)
    except ConnectionError:
        clean = True
    sys.stdout.flush()
    sys.stderr.flush()
    # Tearing down a session takes time, and hangs on a broken device or a handler's threads.
    os._exit(0 if clean else 1)


def _work(parent: Parent) -> bool:
    gc.disable()
    message = parent.receive()
    if message is None:
        return True
    try:
        from edge.runtime.allowance import go_first_when_memory_ends, trim_heap
        from edge.runtime.preloading import reseed

        go_first_when_memory_ends()
        reseed()
        start = decode_start(message)
        report, serve = (_load_python if start.spec.backend == "python" else _load_graph)(parent, start)
    except Exception as error:
        parent.send(encode(LoadFailed(_explain(error))))
        return False
    # Gives back what loading used, and spares later collections from walking what stays.
    gc.collect(0)
    gc.freeze()
    gc.enable()
    trim_heap()
    parent.send(encode(report()))
    return serve()


def _load_graph(parent: Parent, start: Start) -> _Steps:
    from edge.runtime.batches import serve
    from edge.runtime.lanes import Lane
    from edge.runtime.load.loading import load

    slots = list(map(Slot, parent.fds[3:]))
    lanes = [Lane(*pair, start.max_output_bytes) for pair in zip(slots[::2], slots[1::2], strict=True)]
    ready = load(start, lanes)
    return partial(_measured, ready, lanes), partial(serve, parent, ready, lanes, start.cores)


def _load_python(parent: Parent, start: Start) -> _Steps:
    from edge.runtime.python.batches import PythonWorker

    worker = PythonWorker(parent, start)
    return lambda: replace(worker.report, private_bytes=private_bytes()), worker.serve


def _explain(error: Exception) -> str:
    if isinstance(error, LoadError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{os.path.basename(error.filename)} cannot be read: {error.strerror}"
    traceback.print_exc()
    return f"loading failed with {type(error).__name__}; see the server's log"


def _measured(ready: "Ready", lanes: list["Lane"]) -> Loaded:
    locked = [len(memory) for lane in lanes for memory in lane.locked or ()]
    own_bytes = private_bytes()
    # Weights that are not in its own memory are mapped from a file, or are on the device.
    mapped_bytes = 0 if ready.session.on_gpu else max(0, ready.size_bytes - own_bytes)
    own_bytes += sum(locked)
    return replace(
        ready.report, private_bytes=own_bytes, mapped_bytes=mapped_bytes, locked_bytes=max(locked, default=0)
    )
