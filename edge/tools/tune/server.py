"""Runs an `edge serve` for one model version under trial settings, for no longer than this process lives."""

import contextlib
import os
import secrets
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from edge._native.state_table import die_with_parent
from edge.catalog.saved_state import SavedState, StateFile, Unregistered
from edge.core.errors import LoadError, StartupError
from edge.core.spec import ModelSettings, ModelSpec
from edge.host.http_client import HttpReply
from edge.host.program import PROGRAM
from edge.telemetry.status import ModelStatus, ServerStatus
from edge.tools.client import Client, NoAnswer
from edge.tools.tune.load import HOST

#: Keys of `model-config.yaml` that differ from the model's own. None stands for a key's default.
Changes = Mapping[str, Any]

_POLL_S = 0.03
_START_TIMEOUT_S = 120
# The variables of a real server would ask for keys, or send made-up traffic to its payload processors.
_WITHHELD = ("EDGE_", "OTEL_", "MM_PAYLOAD_PROCESSORS", "NOTIFY_SOCKET", "WATCHDOG_USEC")


class Subject(Struct, frozen=True):
    #: The PATH that the user gave.
    path: str
    spec: ModelSpec
    other_versions: tuple[str, ...]
    #: A temporary folder: the servers' `--state-dir`.
    scratch: str


class Running(Struct, frozen=True):
    model: str
    port: int
    timeout_s: float

    def call(self, method: str, path: str, body: bytes = b"", headers: Mapping[str, str] = {}) -> HttpReply:
        try:
            return Client(self.timeout_s, url=f"{HOST}:{self.port}").call(method, path, body, headers)
        except NoAnswer as error:
            raise LoadError(f"the server stopped answering: {error.reason}") from None

    def status(self) -> ModelStatus:
        return next(model for model in self.statuses() if model.name == self.model)

    def statuses(self) -> tuple[ModelStatus, ...]:
        return msgspec.json.decode(self.call("GET", "/status").body, type=ServerStatus).models


@contextlib.contextmanager
def serving(subject: Subject, changes: Changes) -> Iterator[Running]:
    """Yields once every worker has loaded. Raises LoadError if the model cannot."""
    spec = subject.spec
    # A model that loads on demand is measured warm.
    workers = 0 if spec.ensemble else max(1, changes.get("minWorkers", spec.settings.min_workers))
    defaults = msgspec.to_builtins(ModelSettings())
    values = {key: defaults[key] if value is None else value for key, value in changes.items()}
    # The settings travel as saved state, so the model's own folder is only read.
    StateFile(subject.scratch).save(
        SavedState(
            unregistered=tuple(Unregistered(spec.name, version) for version in subject.other_versions),
            overrides={spec.name: {spec.version: {**values, "minWorkers": workers}}} if workers else {},
        )
    )
    log_path = Path(subject.scratch, "log")
    process = _start(subject, log_path)
    try:
        port = _await_port(process, log_path)
        running = Running(spec.name, port, spec.settings.response_timeout_s + _START_TIMEOUT_S)
        deadline = time.monotonic() + spec.settings.load_timeout_s * workers + _START_TIMEOUT_S
        while not _has_loaded(running, workers):
            if time.monotonic() > deadline:
                raise LoadError("its workers did not load in time")
            time.sleep(_POLL_S)
        yield running
    finally:
        # An orderly exit waits for the workers, so that the next trial has the memory and the cores.
        process.terminate()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            process.kill()
            process.wait()


def _has_loaded(running: Running, workers: int) -> bool:
    """Whether it has these workers, and no model beside it is still loading. Raises LoadError."""
    if (status := running.status()).state == "failed" or any(worker.state == "failed" for worker in status.workers):
        raise LoadError(status.reason or "one of its workers cannot load")
    loaded = sum(worker.state in ("ready", "busy") for worker in status.workers)
    return loaded >= workers and all(model.state != "loading" for model in running.statuses())


def _start(subject: Subject, log_path: Path) -> "subprocess.Popen[bytes]":
    flags = [
        f"--model-repository={subject.path}",
        "--model-control-mode=explicit",
        # Python code may call any model, from a pipeline too.
        f"--load-model={subject.spec.name if subject.spec.backend == 'onnxruntime' else '*'}",
        f"--state-dir={subject.scratch}",
        f"--host={HOST}",
        "--http-port=0",
        "--no-allow-grpc",
        "--no-allow-metrics",
        "--log-format=json",
        "--exit-timeout-secs=2",
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
    # Explicit mode would otherwise let any local user load code.
    environment["EDGE_ADMIN_KEY"] = secrets.token_hex(16)
    # The single file removes its unpacked folder when a command ends, so the server must not share this one's.
    environment["PYINSTALLER_RESET_ENVIRONMENT"] = "1"
    parent_pid = os.getpid()

    def follow_parent() -> None:
        die_with_parent()
        if os.getppid() != parent_pid:
            os.kill(os.getpid(), signal.SIGKILL)

    with log_path.open("wb") as log:
        # A group of its own keeps Ctrl-C from it.
        return subprocess.Popen(
            [*PROGRAM, "serve", *flags],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            process_group=0,
            preexec_fn=follow_parent,
        )


class _Listening(Struct, frozen=True):
    message: str
    http: str


def _await_port(process: "subprocess.Popen[bytes]", log_path: Path) -> int:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while True:
        ended = process.poll() is not None
        lines = log_path.read_text(errors="replace").splitlines()
        for line in lines:
            with contextlib.suppress(msgspec.DecodeError):
                if (record := msgspec.json.decode(line, type=_Listening)).message == "listening":
                    return int(record.http.rpartition(":")[2])
        if ended or time.monotonic() > deadline:
            raise StartupError(f"the server did not start: {lines[-1].removeprefix('edge: ') if lines else 'no log'}")
        time.sleep(_POLL_S)
