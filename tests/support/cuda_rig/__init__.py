"""Fake CUDA libraries, on which ONNX Runtime's real CUDA provider runs with no card.

The rig shows what is called, in which order, on which stream, where nodes are placed and how much memory is taken. It
computes only MatMul (rounding as TF32 or FP16 does), Relu and Cast. It says nothing about speed or about a real card.
"""

import fcntl
import hashlib
import mmap
import os
import re
import subprocess
from pathlib import Path

import onnxruntime
import pytest

HERE = Path(__file__).parent
PROVIDER = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
LIBRARIES = ("libcuda.so.1", "libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcurand.so.10")
CUDNN = "libcudnn.so.9"

needs_rig = pytest.mark.skipif(
    not PROVIDER.exists() or not getattr(onnxruntime, "cuda_version", "").startswith("13."),
    reason="the rig needs the CUDA 13 build of ONNX Runtime",
)


class Rig:
    """One fake card. Start a worker or a server with `env`.

    Settings: `memory_mib`, `gpus` and `capability` describe the card. With `blank`, every answer is zeros. The rest are
    faults: `drop_waits`, `drop_graphs`, `refuse_capture` and `refuse_locking`.
    """

    def __init__(self, folder, *, cudnn=True, **settings):
        built = _build()
        self._trace, self._read_bytes = folder / ".rig-trace", 0
        self._trace.write_bytes(b"")
        #: While this file exists, the card finishes nothing.
        self.hold = folder / ".rig-hold"
        # Preloaded, so that real libraries on the same machine are passed over.
        preloaded = ":".join(str(built / name) for name in (*LIBRARIES, *[CUDNN] * cudnn))
        settings |= {"trace": self._trace, "hold": self.hold}
        self.env = os.environ | {"LD_PRELOAD": preloaded}
        self.env |= {f"RIG_{key.upper()}": str(int(x) if isinstance(x, bool) else x) for key, x in settings.items()}

    def calls(self, *names):
        """Those made since this was last asked, as dicts with their name under `call`. With names, only those."""
        with self._trace.open("rb") as file:
            file.seek(self._read_bytes)
            text = file.read().rpartition(b"\n")[0]
        self._read_bytes += len(text) + bool(text)
        calls = []
        for name, *fields in map(str.split, text.decode().splitlines()):
            if name in names or not names:
                pairs = (field.split("=") for field in fields)
                calls.append({"call": name} | {key: int(x) if x.isdigit() else x for key, x in pairs})
        return calls


def _build():
    """Once for each state of the sources, however many test processes ask."""
    sources = sorted(path for path in HERE.iterdir() if path.is_file())
    key = hashlib.sha256(b"".join([onnxruntime.__version__.encode(), *map(Path.read_bytes, sources)])).hexdigest()[:16]
    folder = HERE.parents[2] / "build" / "cuda-rig" / key
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            _compile(folder, [path for path in sources if path.suffix == ".cpp"])
            (folder / "complete").touch()
    return folder


def _compile(folder, sources):
    def link(name, *arguments):
        subprocess.run(
            ["c++", "-shared", "-fPIC", "-o", name, f"-Wl,-soname,{name}", *arguments], cwd=folder, check=True
        )

    # Whatever else the provider calls, or looks up in cuDNN, does nothing and succeeds.
    imports = subprocess.check_output(["nm", "--dynamic", "--undefined-only", PROVIDER], text=True)
    names = {*re.findall(r" ((?:__)?cu\w+)", imports), "cuStreamDestroy_v2", "cuEventDestroy_v2"}
    with PROVIDER.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        names |= {name.decode() for name in re.findall(rb"(cudnn[A-Z]\w+)\0", content)}
    rest = "".join(f'extern "C" __attribute__((weak)) int {name}() {{ return 0; }}\n' for name in names)
    (folder / "rest.cpp").write_text(rest)
    link("librig.so", "-std=gnu++17", "-O1", *sources, "rest.cpp")
    # Each library is only a name, and a symbol version, that leads to the one above.
    for name in (*LIBRARIES, CUDNN):
        (folder / "version").write_text(f"{name} {{}};")
        link(name, "-Wl,--version-script=version,--no-as-needed,-rpath,$ORIGIN", "librig.so")
