"""Runs a server on loopback for the length of a `with` block, and reads what its processes use."""

import http.client
import ipaddress
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from bench.host import BenchError, child_environment
from bench.samples import Body, Sample, check_reply, encode_request
from bench.servers.base import Deployment, Ports, Server
from bench.workloads import Workload

HOST = "127.0.0.1"
HEADER_LENGTH = "Inference-Header-Content-Length"
START_TIMEOUT_S = 120


class Running:
    def __init__(self, server: Server, folder: Path, deployments: list[Deployment]) -> None:
        self.server, self.folder, self.ports = server, folder, _free_ports()
        self.ready_s = 0.0
        launch = server.configure(folder, self.ports, deployments)
        self._started = time.perf_counter()
        with (folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                launch.command,
                env=child_environment() | launch.environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_ready(self, deployments: list[Deployment]) -> None:
        """Ready is the first answer of every model, since some health routes say yes before that."""
        self._wait(partial(self.request, self.server.health_path))
        for each in deployments:
            body = encode_request(each.model.samples[0], "binary")
            self._wait(partial(self.request, self.server.infer_path(each.name), body))
        self.ready_s = time.perf_counter() - self._started
        self._require_loopback()

    def request(self, path: str, body: Body | None = None) -> Body:
        headers = {HEADER_LENGTH: str(body.header_bytes)} if body and body.header_bytes else {}
        with closing(http.client.HTTPConnection(HOST, self.ports.http, timeout=START_TIMEOUT_S)) as connection:
            try:
                connection.request("POST" if body else "GET", path, body.content if body else None, headers)
                reply = connection.getresponse()
                content = reply.read()
            except (OSError, http.client.HTTPException) as error:
                raise BenchError(f"{path}: {error!r}") from None
        if reply.status != 200:
            raise BenchError(f"{path} answered {reply.status}: {content[:300]!r}")
        return Body(content, int(reply.getheader(HEADER_LENGTH, "0")))

    def check_answers(self, deployment: Deployment, workload: Workload) -> None:
        """Sends samples as concurrently as the load will, so that batched answers are what is checked."""

        def check(sample: Sample) -> None:
            body = encode_request(sample, workload.encoding)
            check_reply(sample, self.request(self.server.infer_path(deployment.name), body))

        if self.server.runs_model:
            with ThreadPoolExecutor(min(workload.connections, 64)) as pool:
                list(pool.map(check, deployment.model.samples[:64]))

    def cpu_s(self) -> float:
        """Includes children that have ended."""
        return self._total(lambda process: sum(process.cpu_times()[:4]))

    def pss_mb(self, *, with_front: bool = True) -> float:
        def read(process: psutil.Process) -> float:
            return process.memory_full_info().pss if with_front or process.pid != self._process.pid else 0

        return self._total(read) / 1e6

    def rss_mb(self) -> float:
        """Unlike PSS, it does not move when some other process maps the same libraries, so it shows growth."""
        return self._total(lambda process: process.memory_info().rss) / 1e6

    def peak_rss_mb(self) -> float:
        """The sum of each process's high-water mark, which no sampling can miss. Shared pages count twice."""

        def peak_bytes(process: psutil.Process) -> float:
            status = Path(f"/proc/{process.pid}/status").read_text()
            return sum(int(line.split()[1]) * 1024 for line in status.splitlines() if line.startswith("VmHWM"))

        return self._total(peak_bytes) / 1e6

    def settle(self) -> None:
        """Waits, a few seconds at most, for requests that the last load left behind to be done with."""
        for _ in range(30):
            before = self.cpu_s()
            time.sleep(0.1)
            if self.cpu_s() - before < 0.025:
                return

    def stop(self) -> None:
        processes = self._processes()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        deadline = time.monotonic() + self.server.stop_s
        while any(map(_is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.02)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                # multiprocessing's tracker ends after the others, having removed their semaphores from /dev/shm.
                if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()
        self._process.wait()

    def _processes(self) -> list[psutil.Process]:
        try:
            root = psutil.Process(self._process.pid)
            return [root, *root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def _total(self, read: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in self._processes():
            with suppress(psutil.NoSuchProcess, FileNotFoundError):
                total += read(process)
        return total

    def _wait(self, attempt: Callable[[], object]) -> None:
        while True:
            try:
                attempt()
                return
            except (BenchError, OSError) as error:
                if self._process.poll() is not None or time.perf_counter() - self._started > START_TIMEOUT_S:
                    log = (self.folder / "log").read_text(errors="replace")[-3000:]
                    raise BenchError(f"did not become ready ({error})\n{log}") from None
            time.sleep(0.01)

    def _require_loopback(self) -> None:
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                for listener in process.net_connections("tcp"):
                    address = ipaddress.ip_address(listener.laddr.ip.removeprefix("::ffff:"))
                    if listener.status == psutil.CONN_LISTEN and not address.is_loopback:
                        raise BenchError(f"listens on {address}, which is not loopback")


@contextmanager
def serving(server: Server, deployments: list[Deployment]) -> Iterator[Running]:
    # Not under build/: peers put Unix sockets here, whose paths must be short.
    with tempfile.TemporaryDirectory(prefix="edge-bench-") as folder:
        running = Running(server, Path(folder), deployments)
        try:
            running.wait_until_ready(deployments)
            yield running
        finally:
            running.stop()


def raw_request(port: int, path: str, body: Body | None) -> bytes:
    lines = [f"{'POST' if body else 'GET'} {path} HTTP/1.1", f"Host: {HOST}:{port}"]
    if body:
        lines.append(f"Content-Length: {len(body.content)}")
        lines += [f"{HEADER_LENGTH}: {body.header_bytes}"] if body.header_bytes else []
    return "\r\n".join([*lines, "", ""]).encode() + (body.content if body else b"")


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _free_ports() -> Ports:
    with ExitStack() as held:
        http_port, grpc_port, *spare = (
            held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(5)
        )
    return Ports(http_port, grpc_port, tuple(spare))
