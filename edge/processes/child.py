"""One child process: its messages, its output and its exit, all as events on the loop."""

import asyncio
import contextlib
import errno
import os
import re
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence

from edge.host.program import CHILD_ARGUMENT, PROGRAM
from edge.ipc.parent import FRAME_LENGTH
from edge.processes.fork_server import Ends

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

    It begins as descriptors alone, and can be sent messages or killed at once. Then `execute` or `adopt` gives it a
    process, or `abandon` ends it without one. Use it on the loop's thread: the kernel kills the child when the thread
    that started it ends.
    """

    def __init__(
        self,
        on_pid: Callable[["Child"], None],
        on_message: Callable[[bytes], None],
        on_output: Callable[[str], None],
        on_exit: Callable[["Child", int | OSError], None],
    ) -> None:
        """If it raises OSError, nothing is left behind. `on_exit` gets a return code, or why no process started."""
        #: 0 until it has a process, and again once that is reaped. Meanwhile no other process can have this id.
        self.pid = 0
        self.is_killed = False
        self._loop = asyncio.get_running_loop()
        self._on_pid = on_pid
        self._on_message = on_message
        self._on_output = on_output
        self._on_exit = on_exit
        self._process: subprocess.Popen[bytes] | None = None
        self._received = self._line = b""
        self._unsent = bytearray()
        self._finishing = False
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
            self.ends = Ends(their_socket.fileno(), their_output, *lifeline)
            self._theirs, self._ours = theirs.pop_all(), ours.pop_all()
        self._socket.setblocking(False)
        os.set_blocking(self._output, False)

    def execute(self, role: Sequence[str], arguments: Sequence[int], fds: Sequence[int]) -> None:
        """Runs the program afresh. The role is followed by this process's id, the socket, and `arguments`."""
        inherited = {name: value for name, value in os.environ.items() if name not in _SECRETS}
        try:
            # Its own session keeps Ctrl-C from it, and lets one signal end whatever it has started.
            self._process = subprocess.Popen(
                [*PROGRAM, CHILD_ARGUMENT, *role, *map(str, (os.getpid(), self.ends.socket, *arguments))],
                stdin=subprocess.DEVNULL,
                stdout=self.ends.output,
                stderr=self.ends.output,
                pass_fds=(self.ends.socket, *fds),
                env=_ENVIRONMENT_DEFAULTS | inherited | _ENVIRONMENT,
                start_new_session=True,
            )
        except OSError as error:
            self.abandon(error)
        else:
            self.adopt(self._process.pid)

    def adopt(self, pid: int) -> None:
        """Takes on a child of this process that leads its own session and has been given `ends`."""
        self.pid = pid
        self._theirs.close()
        self.ends.kill_on_close(pid)
        try:
            threading.Thread(target=self._await_exit, name=f"wait-{pid}", daemon=True).start()
        except RuntimeError:
            self._reap()
            self.abandon(OSError(errno.EAGAIN, "no more threads can be started"))
            return
        self._loop.add_reader(self._socket.fileno(), self._read_messages)
        self._loop.add_reader(self._output, self._read_output)
        if self.is_killed:
            self._kill_group()
        else:
            self._on_pid(self)

    def abandon(self, outcome: int | OSError) -> None:
        self._loop.call_soon(self._close, outcome)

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
        self.is_killed = True
        self._kill_group()

    def _kill_group(self) -> None:
        if self.pid:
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
            if not self.is_killed:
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

    def _reap(self) -> int:
        self._kill_group()
        pid, self.pid = self.pid, 0
        return self._process.wait() if self._process else os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _exited(self) -> None:
        return_code = self._reap()
        while self._read_messages():
            pass
        self._read_output()
        self._read_output()  # The end of the pipe, which gives up a last unfinished line.
        self._close(return_code)

    def _close(self, outcome: int | OSError) -> None:
        self._loop.remove_reader(self._output)
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._theirs.close()
        self._ours.close()
        self._on_exit(self, outcome)
