"""A real cap on one server's memory: a cgroup of its own where one can be made, and otherwise a watchdog."""

import os
import subprocess
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from bench.host import BenchError

MIB = 1 << 20
GIB = 1 << 30
_SAMPLE_EVERY_S = 0.05
_REMOVAL_TIMEOUT_S = 30


def find_parent_group(root: Path = Path("/")) -> Path | None:
    """The cgroup under which a new one gets a memory limit, with no change to any that exists."""
    entries = [line.split(":", 2)[1:] for line in _read(root / "proc/self/cgroup").splitlines()]
    groups = {controller: name.lstrip("/") for controllers, name in entries for controller in controllers.split(",")}
    mount = root / "sys/fs/cgroup"
    if "memory" in groups:
        return mount / "memory" / groups["memory"]
    if "" not in groups:
        return None
    own = mount / groups[""]
    # In version 2 only the root has both processes and limited children, so elsewhere the new group goes beside ours.
    # That must not be a way out of a limit of ours.
    candidates = [own, own.parent] if _read(own / "memory.max").strip() == "max" else [own]
    return next((each for each in candidates if "memory" in _read(each / "cgroup.subtree_control").split()), None)


class Cgroup:
    """A new memory cgroup with no swap, of either version. Making one raises OSError where that is not allowed."""

    def __init__(self, parent: Path, limit_bytes: int) -> None:
        self.folder = parent / f"edge-cap-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        #: Put before a command, this runs it in the group, under the same process id.
        self.launcher = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(self.folder / "cgroup.procs")]
        self.folder.mkdir()
        try:
            self._set_limit(limit_bytes)
            if subprocess.run([*self.launcher, "true"], capture_output=True).returncode:
                raise PermissionError(f"no process can join {self.folder}")
        except OSError:
            self.folder.rmdir()
            raise

    def count_kills(self) -> int:
        """Of processes that the kernel has killed for want of memory."""
        events = _read(self.folder / "memory.events") or _read(self.folder / "memory.oom_control")
        return int(dict(map(str.split, events.splitlines()))["oom_kill"])

    def remove(self) -> None:
        """Kills whatever is still in it."""
        deadline = time.monotonic() + _REMOVAL_TIMEOUT_S
        while True:
            for pid in _read(self.folder / "cgroup.procs").split():
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(int(pid)).kill()
            try:
                self.folder.rmdir()
                return
            except OSError as error:
                if time.monotonic() > deadline:
                    raise BenchError(f"cannot remove the cgroup: {error}") from None
            time.sleep(0.01)

    def _set_limit(self, limit_bytes: int) -> None:
        if (self.folder / "memory.max").exists():
            limit, swap = "memory.max", {"memory.swap.max": 0}
        else:
            limit, swap = "memory.limit_in_bytes", {"memory.memsw.limit_in_bytes": limit_bytes, "memory.swappiness": 0}
        # A kernel that does not account for swap lacks its files.
        present = {name: value for name, value in swap.items() if (self.folder / name).exists()}
        for name, value in ({limit: limit_bytes} | present).items():
            with (self.folder / name).open("r+") as file:
                file.write(str(value))


class MemoryCap:
    """Start the server as `[*launcher, ..., *flags]`, `watch` it, and read `problems` before `close`.

    In a cgroup the server is told nothing and must find the limit itself. Without one it gets `--memory-limit`, and the
    watchdog stands in for the kernel: it kills the server once the PSS of its processes reaches the limit.
    """

    def __init__(self, limit_bytes: int, root: Path = Path("/")) -> None:
        self.limit_bytes = limit_bytes
        self.cgroup: Cgroup | None = None
        if (parent := find_parent_group(root)) is not None:
            with suppress(OSError):
                self.cgroup = Cgroup(parent, limit_bytes)
        self.launcher = self.cgroup.launcher if self.cgroup else []
        self.flags = [] if self.cgroup else ["--memory-limit", str(limit_bytes)]
        #: The greatest sum that the watchdog has seen.
        self.peak_pss_bytes = 0
        self._is_closed = threading.Event()
        self._watchdog: threading.Thread | None = None

    def watch(self, pid: int) -> None:
        """Sums the PSS of this process and its descendants from now on. In a cgroup that is optional."""
        self._watchdog = threading.Thread(target=self._sample, args=(psutil.Process(pid),), daemon=True)
        self._watchdog.start()

    def problems(self) -> list[str]:
        problems = []
        limit = f"the limit of {self.limit_bytes // MIB} MiB"
        if self.cgroup and (kills := self.cgroup.count_kills()):
            problems.append(f"the kernel killed {kills} of the server's processes at {limit}")
        if self.peak_pss_bytes >= self.limit_bytes:
            problems.append(f"the sum of PSS was {self.peak_pss_bytes // MIB} MiB, against {limit}")
        return problems

    def close(self) -> None:
        self._is_closed.set()
        if self._watchdog:
            self._watchdog.join()
        if self.cgroup:
            self.cgroup.remove()

    def _sample(self, front: psutil.Process) -> None:
        while not self._is_closed.wait(_SAMPLE_EVERY_S):
            processes = with_descendants(front)
            self.peak_pss_bytes = max(self.peak_pss_bytes, pss_bytes(processes))
            if self.peak_pss_bytes >= self.limit_bytes and not self.cgroup:
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def with_descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def pss_bytes(processes: list[psutil.Process]) -> int:
    total_bytes = 0
    for process in processes:
        # One that is exiting may refuse to be read.
        with suppress(psutil.Error):
            total_bytes += process.memory_full_info().pss
    return total_bytes


def limit_descriptors(count: int) -> list[str]:
    """Put before a command, this sets its hard limit too, so that it cannot raise it."""
    return ["sh", "-c", 'ulimit -n "$0" && exec "$@"', str(count)]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
