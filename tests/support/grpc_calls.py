"""gRPC calls below the level of tritonclient's client."""

import contextlib
import queue
import socket

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support import http2_frames as h2

SERVICE = "/inference.GRPCInferenceService"
OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]


@contextlib.contextmanager
def connect(server, *options):
    """A stub, with its `channel`."""
    with grpc.insecure_channel(server.grpc_address, [*OPTIONS, *options]) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        stub.channel = channel
        yield stub


def request(model, x, id=""):
    """For a model whose one input is FP32 `x`."""
    x = np.asarray(x, np.float32)
    inputs = [{"name": "x", "datatype": "FP32", "shape": x.shape}]
    return service_pb2.ModelInferRequest(model_name=model, id=id, inputs=inputs, raw_input_contents=[x.tobytes()])


def answer(response):
    return np.frombuffer(response.raw_output_contents[0], np.float32).reshape(response.outputs[0].shape)


def failure(call, *arguments, **options):
    """The name of the status code, and the message."""
    try:
        call(*arguments, **options)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    raise AssertionError("the call succeeded")


@contextlib.contextmanager
def open_stream(stub, **options):
    """A function that sends a request, and the replies."""
    requests = queue.SimpleQueue()
    replies = stub.ModelStreamInfer(iter(requests.get, None), **options)
    try:
        yield requests.put, replies
    finally:
        requests.put(None)
        replies.cancel()


class RawCaller:
    """A connection with many calls. It sends what it is told to at once, and gives back no window by itself."""

    def __init__(self, connected):
        self.socket, self._reader, self._headers, self._id = connected, connected.makefile("rb"), h2.HeaderReader(), -1
        #: By stream: the bytes of its replies, and its status code.
        self.replies, self.codes = {}, {}
        self.socket.sendall(h2.PREFACE + h2.frame(h2.SETTINGS, 0, 0, b"\0\4" + (1 << 30).to_bytes(4)))
        self.ping()
        self.socket.sendall(h2.frame(h2.SETTINGS, h2.ACK, 0))
        self.ping()

    def call(self, method, data, headers=None, ends=True):
        """The frames of a new call."""
        self._id += 2
        head = h2.frame(h2.HEADERS, h2.END_HEADERS, self._id, h2.header_block(f"{SERVICE}/{method}", headers))
        return head + h2.frame(h2.DATA, ends, self._id, data)

    def allow(self, size_bytes):
        self.socket.sendall(h2.frame(h2.WINDOW_UPDATE, 0, 0, size_bytes.to_bytes(4)))

    def ping(self):
        """Reads up to the answer, which shows that the server has parsed all that was sent before."""
        self.socket.sendall(h2.frame(h2.PING, 0, 0, bytes(8)))
        while self._receive_frame() != (h2.PING, h2.ACK):
            pass

    def wait_for_codes(self, count):
        while len(self.codes) < count:
            self._receive_frame()
        return list(self.codes.values())

    def close(self):
        self._reader.close()
        self.socket.close()

    def _receive_frame(self):
        head = self._reader.read(9)
        ((kind, flags, stream, payload),) = h2.split_frames(head + self._reader.read(int.from_bytes(head[:3])))
        if kind == h2.DATA:
            self.replies[stream] += payload
        elif kind == h2.HEADERS:
            self.replies.setdefault(stream, b"")
            if code := self._headers.read(payload).get(b"grpc-status"):
                self.codes[stream] = int(code)
        return kind, flags


def connect_raw(server):
    connected = socket.create_connection(("127.0.0.1", server.ports["grpc"]), timeout=60)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return contextlib.closing(RawCaller(connected))


class Upload:
    """A call on a connection of its own whose message never ends, as from a caller whose link has stalled."""

    def __init__(self, server, method, announced_bytes, headers=None):
        self._socket = socket.create_connection(("127.0.0.1", server.ports["grpc"]), timeout=60)
        self._reader = self._socket.makefile("rb")
        #: What flow control lets us send, on the connection and on the call.
        self._windows = [65535, 65535]
        self._initial_window = 65535
        self._headers = h2.HeaderReader()
        #: The message of the call's status.
        self.ending = None
        #: The kinds of the frames that have come.
        self.kinds = []
        self._socket.sendall(h2.PREFACE)
        self._send_frame(4, 0, 0, b"")
        self._send_frame(1, 4, 1, h2.header_block(f"{SERVICE}/{method}", headers))
        self.send_data(b"\0" + announced_bytes.to_bytes(4))

    def send(self, size_bytes):
        """Stops early if the server ends the call."""
        while size_bytes and self.ending is None:
            if part := max(0, min(size_bytes, 16384, *self._windows)):
                self.send_data(bytes(part))
                size_bytes -= part
            else:
                self._receive_frame()

    def wait_for_end(self):
        while self.ending is None:
            self._receive_frame()
        return self.ending

    def wait_for(self, kind):
        while kind not in self.kinds:
            self._receive_frame()

    def close(self):
        self._reader.close()
        self._socket.close()

    def send_data(self, data):
        self._windows = [window - len(data) for window in self._windows]
        self._send_frame(0, 0, 1, data)

    def _send_frame(self, kind, flags, stream, payload):
        self._socket.sendall(h2.frame(kind, flags, stream, payload))

    def _receive_frame(self):
        head = self._reader.read(9)
        kind, flags, stream = head[3], head[4], int.from_bytes(head[5:])
        payload = self._reader.read(int.from_bytes(head[:3]))
        self.kinds.append(kind)
        if kind == 8:
            self._windows[stream] += int.from_bytes(payload)
        elif kind == 4 and not flags:
            for start in range(0, len(payload), 6):
                if payload[start : start + 2] == b"\0\4":
                    window = int.from_bytes(payload[start + 2 : start + 6])
                    self._windows[1] += window - self._initial_window
                    self._initial_window = window
            self._send_frame(4, 1, 0, b"")
        elif kind == 6 and not flags:
            self._send_frame(6, 1, 0, payload)
        elif kind == 1:
            self.ending = self._headers.read(payload).get(b"grpc-message")
