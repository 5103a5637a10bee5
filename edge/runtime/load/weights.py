"""Where a session's weights live on the host: in one file that all workers map, or in private memory."""

import ctypes
import fcntl
import mmap
import os
import shutil
from collections.abc import Callable, Iterable
from ctypes import c_int, c_long, c_size_t, c_void_p
from pathlib import Path

from edge.core.errors import LoadError
from edge.runtime.snapshot import Snapshot

_MREMAP_MAYMOVE_FIXED = 3
_MAP_FAILED = c_void_p(-1).value


def shared_model(snapshot: Snapshot, size_bytes: int, save_optimized: Callable[[Path], object]) -> Path:
    """The path of a form of the model whose weights are used where they lie. Raises OSError or LoadError.

    Kernels rearrange their weights as a session starts, which gives each process a copy. This form holds them
    rearranged already, beside the originals, so it is twice the size. It suits only this CPU and this ONNX Runtime,
    which is safe because a snapshot does not outlive its server. The first worker to ask makes it.
    """
    folder, unfinished = snapshot.folder / "shared", snapshot.folder / "sharing"
    with (snapshot.folder / "sharing.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            try:
                snapshot.check_room(2 * size_bytes)
                unfinished.mkdir(exist_ok=True)
                save_optimized(unfinished / "model.onnx")
                unfinished.rename(folder)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
    return folder / "model.onnx"


def detach(files: Iterable[Path]) -> None:
    """Turns each mapping of these files into private memory with the same address and content, between runs.

    This is for weight files that have no snapshot. ONNX Runtime keeps those mapped, so a copy over one would change a
    running worker's answers, or kill it with SIGBUS. Its option to take them from memory leaves out subgraphs.
    """
    wanted = {os.fsencode(os.path.realpath(file)) for file in files}
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
    libc.mremap.argtypes = [c_void_p, c_size_t, c_size_t, c_int, c_void_p]
    libc.mmap.restype = libc.mremap.restype = c_void_p
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, *_, name = line.split(maxsplit=5)
        if name in wanted:
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            size_bytes = end - start
            access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            copy = _checked(libc.mmap(None, size_bytes, access, kind, -1, 0))
            ctypes.memmove(copy, start, size_bytes)
            _checked(libc.mremap(copy, size_bytes, size_bytes, _MREMAP_MAYMOVE_FIXED, start))


def _checked(address: int) -> int:
    if address == _MAP_FAILED:
        raise LoadError(f"its weights cannot be read into memory: {os.strerror(ctypes.get_errno())}")
    return address
