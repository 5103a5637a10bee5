"""Runs NVIDIA's perf_analyzer against Edge over HTTP, gRPC and a gRPC stream, and checks its server-side statistics.

`python bench/perf_analyzer.py [FOLDER]` installs the tool in FOLDER the first time. Its wheel needs x86-64 and glibc
2.38; with an older glibc it runs under the loader from conda-forge, which takes `micromamba`.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WHEEL = "perf-analyzer==2.60.0"
MODEL = "iris"
WAYS = {"HTTP": ("http", []), "gRPC": ("grpc", []), "gRPC stream": ("grpc", ["--streaming"])}


def install(folder: Path) -> list[str]:
    """Returns the command that runs it."""
    program = folder / "wheel" / "perf_analyzer" / "bin" / "perf_analyzer"
    if not program.exists():
        if shutil.which("uv"):
            installer = ["uv", "pip", "install", "--python", sys.executable, "--python-platform=x86_64-manylinux_2_38"]
        else:
            installer = [sys.executable, "-m", "pip", "install", "--platform=manylinux_2_38_x86_64"]
        subprocess.run([*installer, "--no-deps", f"--target={folder / 'wheel'}", WHEEL], check=True)
    if tuple(map(int, platform.libc_ver()[1].split("."))) >= (2, 38):
        return [str(program)]
    glibc = folder / "glibc"
    libraries = glibc / "x86_64-conda-linux-gnu" / "sysroot" / "lib64"
    if not libraries.exists():
        packages = ["sysroot_linux-64=2.39", "libstdcxx", "libzlib", "openssl=3"]
        subprocess.run(["micromamba", "create", "-qy", "-p", glibc, "-c", "conda-forge", *packages], check=True)
    return [str(libraries / "ld-linux-x86-64.so.2"), "--library-path", f"{libraries}:{glibc / 'lib'}", str(program)]


def wait_for_addresses(server: subprocess.Popen[bytes], log: Path) -> dict[str, str]:
    deadline = time.monotonic() + 120
    while "Edge is serving" not in (text := log.read_text()):
        if server.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"Edge did not start:\n{text}")
        time.sleep(0.1)
    return dict(re.findall(r"(http|grpc)=(\S+)", text))


def measure(command: list[str], address: str, protocol: str, flags: list[str]) -> str:
    # This checks that the tool works, so any three windows in a row may count as stable.
    flags = [*flags, "--concurrency-range=8", "--measurement-interval=1000", "--stability-percentage=999"]
    result = subprocess.run(
        [*command, "-m", MODEL, "-i", protocol, "-u", address, *flags], capture_output=True, text=True, timeout=120
    )
    counted = re.search(r"Server:\s+Inference count: [1-9]\d*\s+Execution count: [1-9].*queue \d+", result.stdout, re.S)
    if result.returncode or not counted:
        sys.exit(f"perf_analyzer failed, or showed no server-side statistics:\n{result.stdout}{result.stderr}")
    return result.stdout[result.stdout.index("Request concurrency") :]


def main(folder: Path) -> None:
    command = install(folder.resolve())
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        serve = [sys.executable, "-m", "edge", "serve", "--http-port=0", "--grpc-port=0", "--metrics-port=0"]
        with log.open("wb") as output:
            server = subprocess.Popen(
                [*serve, "--host=127.0.0.1", f"--state-dir={scratch}"], stdout=output, stderr=output
            )
        try:
            addresses = wait_for_addresses(server, log)
            for name, (protocol, flags) in WAYS.items():
                print(f"== {name}\n{measure(command, addresses[protocol], protocol, flags)}", flush=True)
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else cache / "edge" / "perf_analyzer")
