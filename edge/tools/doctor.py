"""`edge doctor`: finds what on this machine would keep Edge from serving well, and how to fix it."""

import contextlib
import errno
import os
import subprocess
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import msgspec

from edge.core.errors import StartupError
from edge.core.settings import MIB, Settings
from edge.front.http2.library import load_nghttp2
from edge.host.cores import usable_cores, usable_memory
from edge.host.program import CHILD_ARGUMENT, PROGRAM
from edge.processes.policy import describe_exit
from edge.runtime.diagnosis import Finding
from edge.server.ports import wanted_ports

_DIAGNOSIS_TIMEOUT_S = 120
# The front and a few small workers.
_LOW_MEMORY_BYTES = 512 * MIB


def examine(settings: Settings) -> Iterator[Finding]:
    """The findings, each as soon as it is made. `settings` give the ports."""
    return chain(_runtime(), [cores(), memory()], _ports(settings))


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
    if (found := usable_memory(root)) is None:
        return Finding("warning", "Memory", "/proc/meminfo cannot be read", "mount /proc")
    available, total = found
    text = f"{available // MIB} MiB available of {total // MIB} MiB"
    if available >= _LOW_MEMORY_BYTES:
        return Finding("ok", "Memory", text)
    fix = "free some, raise the container's or unit's limit, or load models on demand (`minWorkers: 0`)"
    return Finding("warning", "Memory", f"{text}, so workers may be killed for lack of it", fix)


def _ports(settings: Settings) -> Iterator[Finding]:
    try:
        if settings.allow_grpc:
            load_nghttp2()
    except StartupError as error:
        yield Finding("fault", "gRPC", *str(error).split("; ", 1))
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
