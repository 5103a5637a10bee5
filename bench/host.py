"""What the benchmarks need from the machine: folders, tools, the peers' environments, and its description."""

import os
import platform
import resource
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "bench"

DEBIAN_PACKAGES = {"wrk": "wrk", "h2load": "nghttp2-client", "java": "default-jre-headless"}


class BenchError(Exception):
    """A figure could not be taken, or would not be valid."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def require_tool(name: str) -> None:
    if not shutil.which(name):
        raise BenchError(f"{name} is not on PATH. On Debian or Ubuntu: sudo apt-get install {DEBIAN_PACKAGES[name]}")


def allow_many_sockets() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))


def child_environment() -> dict[str, str]:
    """The caller's variables without those that would configure Edge, with telemetry off and numpy on one thread."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("EDGE_", "OTEL_", "MM_PAYLOAD_"))}
    return kept | {
        "ORT_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT),
    }


def run_python(*arguments: str) -> str:
    """Runs this interpreter to its end and returns what it printed."""
    done = subprocess.run([sys.executable, *arguments], env=child_environment(), capture_output=True, text=True)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise BenchError(f"python {' '.join(arguments[:2])} failed: {last_line}\n{done.stderr[-2000:]}")
    return done.stdout


def onnxruntime_requirement() -> str:
    """The very build of ONNX Runtime that Edge uses, so that every server runs the same kernels."""
    for name in ("onnxruntime-gpu", "onnxruntime"):
        try:
            return f"{name}=={metadata.version(name)}"
        except metadata.PackageNotFoundError:
            continue
    raise BenchError("ONNX Runtime is not installed. Run `make bench`, which installs it.")


def environment_folder(peer: str) -> Path:
    return BUILD / "venvs" / peer


def install_environment(peer: str, requirements: list[str]) -> None:
    """Gives a peer a virtual environment of its own, unless it has one with these requirements."""
    folder = environment_folder(peer)
    requirements = [*requirements, onnxruntime_requirement()]
    stamp, wanted = folder / "installed.txt", "\n".join([sys.version, *requirements])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    say(f"Installing {' '.join(requirements)} into {folder}")
    run_python("-m", "venv", "--clear", str(folder))
    pip = [str(folder / "bin" / "python"), "-m", "pip", "install", *requirements]
    done = subprocess.run(pip, capture_output=True, text=True)
    if done.returncode:
        raise BenchError(f"Cannot install {peer}; leave it out with --servers. pip said:\n{done.stderr[-2000:]}")
    stamp.write_text(wanted)


def describe_machine() -> dict[str, str]:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return {
        "processor": names[0].partition(":")[2].strip() if names else platform.machine(),
        "cores": f"{len(os.sched_getaffinity(0))}, shared by the server and the load generator",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": f"{platform.freedesktop_os_release()['PRETTY_NAME']}, Linux {platform.release()}",
        "python": platform.python_version(),
        "onnxruntime": onnxruntime_requirement(),
    }


def describe_run(module: str) -> dict[str, str]:
    """Everything that a reader needs to repeat a run or to doubt it. Call it before any load is sent."""
    commit = _first_line("git", "-C", str(ROOT), "describe", "--always", "--dirty")
    return {
        "command": " ".join(["python -m", module, *sys.argv[1:]]),
        "date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        **describe_machine(),
        "busy before the run": f"{psutil.cpu_percent(0.5):.0f}% of all cores",
        "edge": f"{metadata.version('edge-infer')} ({commit})",
        **{name: metadata.version(name) for name in ("litestar", "uvicorn")},
        "wrk": _first_line("wrk", "--version").partition(" [")[0],
        "h2load": _first_line("h2load", "--version"),
    }


def _first_line(*command: str) -> str:
    if not shutil.which(command[0]):
        return "unknown"
    return subprocess.run(command, capture_output=True, text=True).stdout.partition("\n")[0] or "unknown"
