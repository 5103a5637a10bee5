"""Builds each Cython module in native/ as edge._native.<name>."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

extensions = [
    Extension(
        f"edge._native.{source.stem}",
        [str(source)],
        language="c++",
        include_dirs=["native"],
        depends=[str(header) for header in Path("native").glob("*.h")],
        extra_compile_args=["-std=c++17", "-O2", "-g0"],
    )
    for source in sorted(Path("native").glob("*.pyx"))
]

setup(ext_modules=cythonize(extensions, build_dir="build/cython", language_level=3))
