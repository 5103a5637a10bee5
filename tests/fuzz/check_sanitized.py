"""A pytest plug-in that stops a sanitizer run unless the instrumented modules are in use and do catch a fault."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

READ_PAST_THE_END = """
import ctypes
from edge._native.tensor_json import check_binary
memory = ctypes.create_string_buffer(64)
check_binary((ctypes.c_char * 65).from_address(ctypes.addressof(memory)), "BOOL", 65)
"""


def pytest_sessionstart(session: pytest.Session) -> None:
    root = session.config.rootpath
    names = sorted(source.stem for source in (root / "native").glob("*.pyx"))
    for name in names:
        path = Path(importlib.import_module(f"edge._native.{name}").__file__ or "")
        binary = path.read_bytes()
        if not (path.is_relative_to(root) and b"__asan_report" in binary and b"__ubsan_handle" in binary):
            pytest.exit(f"{path} is not the instrumented build", returncode=1)
    child = subprocess.run([sys.executable, "-c", READ_PAST_THE_END], capture_output=True, text=True)
    if "heap-buffer-overflow" not in child.stderr:
        pytest.exit(f"ASan missed a deliberate overflow:\n{child.stderr}", returncode=1)
    print(f"Under ASan and UBSan: {', '.join(names)}")
