"""Compares a card with the GPU code that the installed ONNX Runtime holds."""

import mmap
import os
import struct
from pathlib import Path

import onnxruntime

from edge.runtime.cuda.libraries import Gpu

#: How each bundle of GPU code starts: a magic number, its format's version and the size of its header.
_BUNDLE = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_PORTABLE_CODE = 1
#: The oldest card that ONNX Runtime 1.26 runs on. Its x86-64 wheel also holds portable code for the newest.
_OLDEST_FOR_1_26 = 60


def why_unsupported(gpu: Gpu) -> tuple[str, str] | None:
    """The problem and its fix. It reads through a large library, so it is for `edge doctor` and for after a failure."""
    compiled, portable = _architectures(Path(onnxruntime.__file__).parent / "capi/libonnxruntime_providers_cuda.so")
    # Compiled code runs on later cards of its own generation, and portable code on every later card.
    runs = [each <= gpu.capability and (each in portable or each // 10 == gpu.capability // 10) for each in compiled]
    if any(runs) or not runs:
        return None
    listed = ", ".join(str(each / 10) for each in sorted(compiled))
    problem = (
        f"ONNX Runtime {onnxruntime.__version__} has no code for the {gpu}, only for compute capabilities {listed}"
    )
    if os.uname().machine == "x86_64" and gpu.capability >= _OLDEST_FOR_1_26 and not portable:
        return problem, "pip install 'onnxruntime-gpu[cuda,cudnn]<1.27'"
    return problem, "install a build of ONNX Runtime that is made for this card"


def _architectures(library: Path) -> tuple[set[int], set[int]]:
    """All that there is code for, and those whose code is portable (PTX). Both are empty if that cannot be read."""
    compiled: set[int] = set()
    portable: set[int] = set()
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = 0
            while (start := content.find(_BUNDLE, end)) >= 0:
                at = start + 16
                end = at + struct.unpack_from("<Q", content, start + 8)[0]
                while at < end:
                    kind, _, header_bytes, size_bytes, architecture = struct.unpack_from("<HHIQ12xI", content, at)
                    compiled.add(architecture)
                    if kind == _PORTABLE_CODE:
                        portable.add(architecture)
                    at += max(header_bytes + size_bytes, 32)
    except (OSError, ValueError, OverflowError, struct.error):
        return set(), set()
    return compiled, portable
