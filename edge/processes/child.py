"""One child process: its messages, its output and its exit, all as events on the loop."""

import asyncio
import contextlib
import errno
import fcntl
import os
import re
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence

from edge.host.program import CHILD_ARGUMENT, PROGRAM
from edge.ipc.parent import FRAME_LENGTH

_READ_BYTES = 64 * 1024
_MAX_LINE_BYTES = 4096
#: ONNX Runtime colours its log even in a pipe.
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
# numpy would otherwise start a spinning thread for each core of the host, in each child.
_ENVIRONMENT_DEFAULTS = {"OPENBLAS_NUM_THREADS": "1"}
_SECRETS = ("EDGE_API_KEY", "EDGE_ADMIN_KEY")


class Child:
    """A child process that runs this program in a role. No method waits for the child.

    Make it on the loop's thread: the kernel kills the child when the thread that started it ends. If it raises
    OSError, nothing is left behind.
    """

    def __init__(
        self,
        role: str,
        table_fd: int,
        row_index: int,
        fds: Sequence[int],
        on_message: Callable[[bytes], None],
        on_output: Callable[[str], None],
        on_exit: Callable[["Child", int], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_message: Callable[[bytes], None] | None = on_message
        self._on_output = on_output
        self._on_exit = on_exit
        self._received = self._line = b""
        self._unsent = bytearray()
        self._finishing = False
        self._reaped = threading.Event()
        inherited = {name: value for name, value in os.environ.items() if name not in _SECRETS}
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._socket, their_socket = socket.socketpair()
            ours.enter_context(self._socket)
            theirs.enter_context(their_socket)
            self._output, their_output = os.pipe()
            ours.callback(os.close, self._output)
            theirs.callback(os.close, their_output)
            lifeline = os.pipe()
            for fd in lifeline:
                ours.callback(os.close, fd)
            arguments = (os.getpid(), their_socket.fileno(), table_fd, row_index, *fds)
            # Its own session keeps Ctrl-C from it, and lets one signal end whatever it has started.
            self._process = subprocess.Popen(
                [*PROGRAM, CHILD_ARGUMENT, role, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=their_output,
                stderr=their_output,
                pass_fds=(their_socket.fileno(), table_fd, *fds),
                env=_ENVIRONMENT_DEFAULTS | inherited | _ENVIRONMENT,
                start_new_session=True,
            )
            self.pid = self._process.pid
            ours.callback(self._process.wait)
            ours.callback(self._kill_group)
            _kill_on_close(lifeline, self.pid)
            try:
                threading.Thread(target=self._await_exit, name=f"wait-{self.pid}", daemon=True).start()
            except RuntimeError:
                raise OSError(errno.EAGAIN, "no more threads can be started") from None
            self._held = ours.pop_all()
        self._socket.setblocking(False)
        os.set_blocking(self._output, False)
        self._loop.add_reader(self._socket.fileno(), self._read_messages)
        self._loop.add_reader(self._output, self._read_output)

    @property
    def unsent_bytes(self) -> int:
        return len(self._unsent)

    def send(self, message: bytes) -> None:
        frame = FRAME_LENGTH.pack(len(message)) + message
        if self._unsent:
            self._unsent += frame
        elif (sent := self._write(frame)) < len(frame):
            self._unsent += memoryview(frame)[sent:]
            self._loop.add_writer(self._socket.fileno(), self._flush)

    def finish(self) -> None:
        """Asks it to exit once it has read all that was sent."""
        self._finishing = True
        if not self._unsent:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        """No message is delivered after this. The exit still is."""
        self._on_message = None
        self._kill_group()

    def _kill_group(self) -> None:
        # Until it is reaped, its id cannot belong to another process.
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)  # It is dead, and its exit is on the way.

    def _flush(self) -> None:
        del self._unsent[: self._write(self._unsent)]
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())
            if self._finishing:
                self.finish()

    def _read_messages(self) -> bool:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._loop.remove_reader(self._socket.fileno())
            self._kill_group()
            return False
        data = self._received + data
        while len(data) >= FRAME_LENGTH.size:
            end = FRAME_LENGTH.size + FRAME_LENGTH.unpack_from(data)[0]
            if len(data) < end:
                break
            message, data = data[FRAME_LENGTH.size : end], data[end:]
            if self._on_message:
                self._on_message(message)
        self._received = data
        return True

    def _read_output(self) -> None:
        try:
            data = os.read(self._output, _READ_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(self._output)
        *lines, self._line = (self._line + data).split(b"\n")
        if not data or len(self._line) > _MAX_LINE_BYTES:
            lines.append(self._line)
            self._line = b""
        for line in lines:
            if text := _COLOUR.sub(b"", line[:_MAX_LINE_BYTES]).decode(errors="replace").rstrip():
                self._on_output(text)

    def _await_exit(self) -> None:
        # A blocked thread, because pidfd needs Linux 5.3 and uvloop keeps SIGCHLD to itself.
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._exited)
        if os.getpid() == 1:
            # What the child started is now this process's to reap, and no init will do it.
            self._reaped.wait()
            with contextlib.suppress(ChildProcessError):
                while True:
                    os.waitpid(-self.pid, 0)

    def _exited(self) -> None:
        self._kill_group()
        return_code = self._process.wait()
        self._reaped.set()
        while self._read_messages():
            pass
        self._read_output()
        self._read_output()  # The end of the pipe, which gives up a last unfinished line.
        self._loop.remove_reader(self._output)
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._held.close()
        self._on_exit(self, return_code)


def _kill_on_close(pipe: tuple[int, int], group: int) -> None:
    """Has the kernel kill a process group when this process dies, even by SIGKILL.

    The parent-death signal reaches the child but not what the child has started. Closing one end of a pipe signals
    the owner of the other, and here the signal is SIGKILL. Both ends are armed, since either may close first.
    """
    with contextlib.suppress(OSError):  # A sandbox may lack it.
        for fd in pipe:
            fcntl.fcntl(fd, fcntl.F_SETOWN, -group)
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)
