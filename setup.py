"""Builds each Cython module in native/ as edge._native.<name>, and ships the examples and libnghttp2."""

import multiprocessing
import os
import subprocess
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_py import build_py

# Calls into Python go straight to it, and those within a module are not looked up at all.
FLAGS = ["-O2", "-g0", "-fno-plt", "-fvisibility=hidden"]
extensions = [
    Extension(
        f"edge._native.{source.stem}",
        [str(source)],
        language="c++",
        include_dirs=["native"],
        depends=[str(header) for header in Path("native").glob("*.h")],
        extra_compile_args=["-std=c++17", *FLAGS],
        libraries=["dl"],
    )
    for source in sorted(Path("native").glob("*.pyx"))
]
# A Python module with a .pxd beside it is compiled where it stands. The .pxd alone gives its C types.
extensions += [
    Extension(".".join(source.with_suffix("").parts), [str(source)], extra_compile_args=FLAGS)
    for source in sorted(types.with_suffix(".py") for types in Path("edge").rglob("*.pxd"))
    if source.exists()
]
directives = {
    "language_level": 3,
    "auto_pickle": False,
    "autotestdict": False,
    "annotation_typing": False,
    "nonecheck": True,
    "binding": False,
}
# By name, because a user's own models may be in the same folder.
EXAMPLES = ("half_plus_two", "iris", "iris_pipeline", "iris_reader", "running_mean")
examples = [path for name in EXAMPLES for path in Path("models", name).rglob("*.*") if path.suffix != ".pyc"]


class BuildWithExtraFiles(build_py):
    def get_source_files(self):
        return [*super().get_source_files(), *map(str, examples)]

    def run(self):
        super().run()
        for path in examples:
            if path.name != "build.py":
                folder = Path(self.build_lib, "edge", "examples", path.parent.relative_to("models"))
                self.mkpath(str(folder))
                self.copy_file(str(path), str(folder))
        # For machines that lack it. The compiler gives back the bare name if this one does too.
        library = Path(subprocess.check_output(["g++", "-print-file-name=libnghttp2.so.14"], text=True).strip())
        if library.is_absolute() and not self.editable_mode:
            self.copy_file(str(library), str(Path(self.build_lib, "edge", "_native", library.name)))


setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        include_path=["."],
        compiler_directives=directives,
        # A process that is not forked would run this file again.
        nthreads=min(8, len(os.sched_getaffinity(0))) if multiprocessing.get_start_method() == "fork" else 0,
        cache="CYTHON_CACHE_DIR" in os.environ,
    ),
    cmdclass={"build_py": BuildWithExtraFiles},
    options={"build_ext": {"parallel": True}},
)
