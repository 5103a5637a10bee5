"""How many cores this process may really use."""

import math
import os
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask, cut down to the tightest CPU quota of this process's cgroups and their parents."""
    cores = len(os.sched_getaffinity(0))
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        # Version 1 may list its controllers in another order than the folder's name does, but links `cpu` to it.
        for mount in (controllers, "cpu") if controllers else ("",):
            for folder in (group, *group.parents):
                cores = min(cores, _quota(root / "sys/fs/cgroup" / mount / folder) or cores)
    return cores


def _quota(folder: Path) -> int | None:
    words = _read(folder / "cpu.max").split() or [
        _read(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    if len(words) != 2 or not all(word.isdigit() for word in words):
        return None
    return max(1, math.floor(int(words[0]) / int(words[1])))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
