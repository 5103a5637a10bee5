"""`edge doctor`: says what on this machine would keep Edge from serving well, and how to fix it."""

import contextlib
import errno
import os
import subprocess
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import rich_click as click

from edge.cli.flags import FlagsCommand, options
from edge.core.settings import MIB, Settings
from edge.host.cores import usable_cores
from edge.host.logs import printable
from edge.host.program import CHILD_ARGUMENT, PROGRAM
from edge.processes.policy import describe_exit
from edge.runtime.diagnosis import Finding
from edge.server.ports import wanted_ports

_PORT_FIELDS = ("host", "allow_grpc", "allow_metrics", "torchserve")
_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}
_DIAGNOSIS_TIMEOUT_S = 120
# The front and a few small workers.
_LOW_MEMORY_BYTES = 512 * MIB


def _port_options() -> list[click.Parameter]:
    return [each for each in options() if each.name in _PORT_FIELDS or str(each.name).endswith(("_port", "_address"))]


@click.command(cls=FlagsCommand, params=_port_options())
def command(**given: Any) -> int:
    """Check that this machine can serve.

    It looks at ONNX Runtime, the NVIDIA driver and libraries, cores, memory and the ports that `edge serve` would open
    with the same flags. The exit status is 1 if there is a fault.
    """
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    has_fault = False
    for finding in chain(_runtime(), [cores(), memory()], _ports(settings)):
        level = click.style(finding.level.ljust(8), fg=_COLOURS[finding.level], bold=True)
        click.echo(f"{level} {finding.subject:<13} {printable(finding.text)}")
        if finding.fix:
            click.echo(f"{'':<22} fix: {finding.fix}")
        has_fault |= finding.level == "fault"
    return int(has_fault)


def _runtime() -> Iterator[Finding]:
    try:
        child = subprocess.run(
            [*PROGRAM, CHILD_ARGUMENT, "diagnosis"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_DIAGNOSIS_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", f"hung for {_DIAGNOSIS_TIMEOUT_S} s"
    else:
        last_words = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
        output = child.stdout
        ending = ": ".join([describe_exit(child.returncode), *last_words]) if child.returncode else ""
    runtime_works = False
    for line in output.splitlines():
        # Libraries print here too.
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            finding = msgspec.json.decode(line, type=Finding)
            runtime_works |= finding.subject == "ONNX Runtime"
            yield finding
    if ending and runtime_works:
        fix = "run nvidia-smi, and reinstall the driver or the CUDA libraries; `deviceType: cpu` avoids them"
        yield Finding("fault", "GPU", f"the process that tried it {ending}", fix)
    elif ending:
        fix = "reinstall ONNX Runtime and numpy, in builds that suit this processor"
        yield Finding("fault", "ONNX Runtime", f"the process that tried it {ending}", fix)


def cores(root: Path = Path("/")) -> Finding:
    usable, present = usable_cores(root), os.cpu_count() or 1
    text = f"{usable} usable of {present}"
    if usable > 1:
        return Finding("ok", "Cores", text)
    fix = "give Edge two or more: see its CPU affinity, and its container's or unit's CPU limit"
    return Finding("warning", "Cores", f"{text}, which the front and the workers must share", fix)


def memory(root: Path = Path("/")) -> Finding:
    machine = _numbers(root / "proc/meminfo")
    if "MemAvailable:" not in machine:
        return Finding("warning", "Memory", "/proc/meminfo cannot be read", "mount /proc")
    available, total = min([(machine["MemAvailable:"] * 1024, machine["MemTotal:"] * 1024), *_memory_limits(root)])
    text = f"{available // MIB} MiB available of {total // MIB} MiB"
    if available >= _LOW_MEMORY_BYTES:
        return Finding("ok", "Memory", text)
    fix = "free some, raise the container's or unit's limit, or load models on demand (`minWorkers: 0`)"
    return Finding("warning", "Memory", f"{text}, so workers may be killed for lack of it", fix)


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """What is left of each limit on this process's cgroup and its parents, and the limit. Cached files are free."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group = Path(name.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents)):
                limit = _read(folder / ("memory.limit_in_bytes" if controllers else "memory.max")).strip()
                used = _numbers(folder / "memory.stat")
                if limit.isdigit():
                    held = sum(used.get(key, 0) for key in ("anon", "total_rss", "total_shmem", "shmem"))
                    yield max(0, int(limit) - held), int(limit)


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(path).splitlines()) if words[1:]}


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _ports(settings: Settings) -> Iterator[Finding]:
    # All are held to the end, so that two flags with one port are found out too.
    with contextlib.ExitStack() as held:
        for port in wanted_ports(settings):
            try:
                held.enter_context(port.listen())
            except OSError as error:
                yield Finding("fault", "Port", *_port_problem(port.label, port.number, error))
            else:
                yield Finding("ok", "Port", f"{port.label} is free")


def _port_problem(label: str, port: int, error: OSError) -> tuple[str, str]:
    match error.errno:
        case errno.EADDRINUSE:
            return f"{label} is taken", f"choose another, or stop what `ss -ltnp 'sport = :{port}'` shows"
        case errno.EACCES:
            return f"{label} needs privileges", "choose a port from 1024 up, or grant CAP_NET_BIND_SERVICE"
    return f"{label} is not an address of this machine", "give --host one that `ip address` shows, or 0.0.0.0"
