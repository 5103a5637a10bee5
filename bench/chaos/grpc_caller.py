"""A gRPC caller that writes its own frames, so that it can leave replies unread and send what is already compressed."""

import socket
import time
from collections import defaultdict
from collections.abc import Callable
from urllib.parse import unquote

import grpc

from bench.chaos.calls import TIMEOUT_S, Answer
from bench.hpack import HeaderReader
from bench.process import HOST

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_FRAME_BYTES = 16384
_FIRST_WINDOW_BYTES = 65535
_WIDEST_WINDOW_BYTES = 2**31 - 1
_STATUS_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}


class GrpcCaller:
    """One connection. It answers pings, but takes no byte of a call's replies until `allow`.

    A call may send 65,535 bytes, and the connection may take 2 GiB of replies: beyond that it keeps no windows.
    """

    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection((HOST, port), timeout=TIMEOUT_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader, self._headers = self._socket.makefile("rb"), HeaderReader()
        self._last_id, self._send_window_bytes, self._pings = -1, _FIRST_WINDOW_BYTES, 0
        self._unread: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._endings: dict[int, Answer] = {}
        self._socket.sendall(_PREFACE)
        self._send(_SETTINGS, 0, 0, b"\0\4" + bytes(4))
        self._send(_WINDOW_UPDATE, 0, 0, (_WIDEST_WINDOW_BYTES - _FIRST_WINDOW_BYTES).to_bytes(4))

    def call(self, method: str, messages: list[bytes], *, is_gzip: bool = False) -> int:
        """Sends the whole of a call, and returns its id."""
        self._last_id += 2
        headers = {":method": "POST", ":scheme": "http", ":path": f"/inference.GRPCInferenceService/{method}"}
        headers |= {":authority": HOST, "content-type": "application/grpc", "te": "trailers"}
        headers |= {"grpc-encoding": "gzip"} if is_gzip else {}
        block = "".join(f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in headers.items())
        data = b"".join(bytes([is_gzip]) + len(message).to_bytes(4) + message for message in messages)
        self._receive_until(lambda: self._send_window_bytes >= len(data))
        self._send_window_bytes -= len(data)
        self._send(_HEADERS, _END_HEADERS, self._last_id, block.encode())
        for start in range(0, len(data), _FRAME_BYTES):
            end = start + _FRAME_BYTES
            self._send(_DATA, _END_STREAM * (end >= len(data)), self._last_id, data[start:end])
        return self._last_id

    def allow(self, call: int) -> None:
        self._send(_WINDOW_UPDATE, 0, call, _WIDEST_WINDOW_BYTES.to_bytes(4))

    def ping(self) -> None:
        """Returns once the server has parsed all that was sent."""
        self._pings += 1
        self._send(_PING, 0, 0, bytes(8))
        self._receive_until(lambda: not self._pings)

    def next_reply(self, call: int) -> bytes | None:
        """None once the call has ended."""
        unread = self._unread[call]

        def is_whole() -> bool:
            return len(unread) >= 5 + int.from_bytes(unread[1:5])

        self._receive_until(lambda: is_whole() or call in self._endings)
        if not is_whole():
            return None
        end = 5 + int.from_bytes(unread[1:5])
        message = bytes(memoryview(unread)[5:end])
        del unread[:end]
        return message

    def ending(self, call: int) -> Answer:
        """Waits for the call's status."""
        self._receive_until(lambda: call in self._endings)
        return self._endings[call]

    def close(self) -> None:
        self._reader.close()
        self._socket.close()

    def _send(self, kind: int, flags: int, call: int, payload: bytes) -> None:
        self._socket.sendall(len(payload).to_bytes(3) + bytes([kind, flags]) + call.to_bytes(4) + payload)

    def _receive_until(self, condition: Callable[[], bool]) -> None:
        # The server's pings would keep the socket's own timeout from ever passing.
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the gRPC call was neither answered nor ended in {TIMEOUT_S} s")
            if len(head := self._reader.read(9)) < 9:
                raise ConnectionError("the server closed the gRPC connection")
            self._take(head[3], head[4], int.from_bytes(head[5:]), self._reader.read(int.from_bytes(head[:3])))

    def _take(self, kind: int, flags: int, call: int, payload: bytes) -> None:
        if kind == _DATA:
            self._unread[call] += payload
        elif kind == _HEADERS and b"grpc-status" in (headers := self._headers.read(payload)):
            status = _STATUS_NAMES[int(headers[b"grpc-status"])]
            self._endings[call] = Answer(status, unquote(headers.get(b"grpc-message", b"")))
        elif kind == _RESET:
            self._endings.setdefault(call, Answer("reset"))
        elif kind == _WINDOW_UPDATE and not call:
            self._send_window_bytes += int.from_bytes(payload)
        elif kind in (_SETTINGS, _PING) and not flags:
            self._send(kind, _ACK, 0, payload if kind == _PING else b"")
        elif kind == _PING:
            self._pings -= 1
