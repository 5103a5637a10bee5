"""PyInstaller's recipe for the single file. It runs in an environment where Edge's wheel is installed."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

# Users' handlers and payload processors get all of the standard library that makes sense in a server.
UNUSED = """_curses _curses_panel _tkinter antigravity curses distutils ensurepip idlelib lib2to3 msilib pydoc_data
readline test this tkinter turtle turtledemo venv""".split()
# Installed with Edge's dependencies, which work without them.
UNUSED += ["faker", "hf_xet", "polyfactory", "setuptools"]
modules = [name for name in sys.stdlib_module_names if name not in UNUSED and find_spec(name)]
# These import by name or from native code, where the analysis cannot follow.
for package in ("edge", "httptools", "rich", "rich_click", "uvloop"):
    modules += collect_submodules(package)
modules += ["onnx.onnx_ml_pb2", "tritonclient.grpc.model_config_pb2", "tritonclient.grpc.service_pb2"]
# The reader of .ort files is loaded by its path.
modules += collect_submodules("flatbuffers")
ort_reader = collect_data_files(
    "onnxruntime", include_py_files=True, includes=["tools/ort_format_model/ort_flatbuffers_py/**/*.py"]
)
# So is an example's Python model.
examples = collect_data_files("edge", include_py_files=True, includes=["examples/**/*.py"])
metadata = copy_metadata("edge-infer") + copy_metadata("onnxruntime")


def without_debug_symbols(name, source, kind):
    """Less to unpack at each start. strip can damage the libraries that numpy and Pillow have patched, so they stay."""
    if kind == "SYMLINK" or name.startswith(("numpy", "pillow", "PIL")):
        return name, source, kind
    stripped = Path(workpath, "stripped", name)
    stripped.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["strip", "--strip-debug", "-o", stripped, source], check=True)
    return name, str(stripped), kind


analysis = Analysis(
    [str(Path(SPECPATH, "launch.py"))],
    hiddenimports=modules,
    excludes=UNUSED,
    datas=collect_data_files("edge") + metadata + ort_reader + examples,
    # Modules are plain files, so an import never goes back to the executable, which an upgrade may have replaced.
    noarchive=True,
)
binaries = [without_debug_symbols(*entry) for entry in analysis.binaries]
options = [("u", None, "OPTION"), ("X utf8", None, "OPTION")]
EXE(PYZ(analysis.pure), analysis.scripts, binaries, analysis.datas, options, name="edge", upx=False)
