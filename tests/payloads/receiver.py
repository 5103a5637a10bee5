"""A real receiver of ModelMesh's JSON on a loopback port, which can be taken down and brought back."""

import base64
import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tritonclient.grpc import service_pb2


class Receiver:
    def __init__(self, tls=None):
        #: The payloads that were answered with 200, and every (path, headers) that came.
        self.accepted, self.posts = [], []
        #: From a payload to a status.
        self.answer = lambda payload: 200
        self._tls, self._server, self._connections = tls, None, []
        # Bound but never listening: it keeps the port ours during an outage.
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._holder.bind(("127.0.0.1", 0))
        self.port = self._holder.getsockname()[1]
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.port}/consumer/kserve/v2"

    def __enter__(self):
        self.up()
        return self

    def __exit__(self, *_):
        self.down()
        self._holder.close()

    def up(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self):
                payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                receiver.posts.append((self.path, self.headers))
                if (status := receiver.answer(payload)) == 200:
                    receiver.accepted.append(payload)
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def setup(self):
                receiver._connections.append(self.request)
                super().setup()

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            allow_reuse_port = True

            def handle_error(self, *_):
                pass

        self._server = Server(("127.0.0.1", self.port), Handler)
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def down(self):
        if server := self._server:
            self._server = None
            server.shutdown()
            server.socket.close()
        while self._connections:
            with contextlib.suppress(OSError):
                self._connections.pop().shutdown(socket.SHUT_RDWR)

    def caller_ids(self, kind="response"):
        return [message_of(payload).id for payload in list(self.accepted) if payload["kind"] == kind]


def message_of(payload):
    message = service_pb2.ModelInferRequest if payload["kind"] == "request" else service_pb2.ModelInferResponse
    return message.FromString(base64.b64decode(payload["data"], validate=True))
