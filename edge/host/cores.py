"""How many cores, and how much memory, this process may really use."""

import os
from collections.abc import Iterator
from pathlib import Path

from edge.host.proc import machine_memory

_HELD_MEMORY = ("anon", "total_rss", "total_shmem", "shmem")


def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask, cut down to the tightest CPU quota of this process's cgroups and their parents."""
    return min([len(os.sched_getaffinity(0)), *filter(None, map(_quota, _cgroup_folders(root, "cpu")))])


def usable_memory(root: Path = Path("/")) -> tuple[int, int] | None:
    """The bytes that are left under the tightest limit, the machine's or a cgroup's, and that limit.

    Cached files count as free. None if /proc cannot be read.
    """
    return min(_memory_limits(root), default=None)


def memory_limit(root: Path = Path("/")) -> int:
    """The lowest limit of this process's cgroups and their parents, or else the machine's memory."""
    machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min((limit_bytes for _, limit_bytes in _memory_limits(root)), default=machine_bytes)


def _memory_limits(root: Path) -> list[tuple[int, int]]:
    if (machine := machine_memory(root)) is None:
        return []
    limits = [machine]
    for folder in _cgroup_folders(root, "memory"):
        if (limit := (_read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")).strip()).isdigit():
            counts = map(str.split, _read(folder / "memory.stat").splitlines())
            held = sum(int(words[1]) for words in counts if words[1:] and words[0] in _HELD_MEMORY)
            limits.append((max(0, int(limit) - held), int(limit)))
    return limits


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Those of this process's cgroups and their parents that may hold this controller's files."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        # Version 1 may list its controllers in another order than the folder's name does, but links each name to it.
        for mount in (controllers, controller) if controllers else ("",):
            yield from (root / "sys/fs/cgroup" / mount / folder for folder in (group, *group.parents))


def _quota(folder: Path) -> int | None:
    words = _read(folder / "cpu.max").split() or [
        _read(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    if len(words) != 2 or not all(word.isdigit() for word in words):
        return None
    return max(1, int(words[0]) // int(words[1]))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
