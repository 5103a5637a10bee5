"""Cuts a session loose from its external weight files.

ONNX Runtime keeps those mapped, so a copy over one would change a running worker's answers, or kill it with SIGBUS. Its
option to take them from memory leaves out subgraphs, so the mappings themselves are replaced.
"""

import ctypes
import mmap
import os
from collections.abc import Iterable
from ctypes import c_int, c_long, c_size_t, c_void_p
from pathlib import Path

from edge.errors import LoadError

_MREMAP_MAYMOVE_FIXED = 3
_MAP_FAILED = c_void_p(-1).value


def detach(files: Iterable[Path]) -> None:
    """Turns each mapping of these files into private memory with the same address and content, between runs."""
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
