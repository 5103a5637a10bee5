"""An OTLP/HTTP receiver on loopback, which keeps what it is sent."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Collector(ThreadingHTTPServer):
    """A context manager. While `is_answering` is clear, requests hang."""

    def __init__(self, *, keeps_bodies: bool = True) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.keeps_bodies = keeps_bodies
        #: The headers and the body of each export.
        self.received: list[tuple[dict[str, str], bytes]] = []
        self.is_answering = threading.Event()
        self.is_answering.set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def server_close(self) -> None:
        self.is_answering.set()
        self.shutdown()
        super().server_close()

    def handle_error(self, request: object, client_address: object) -> None:
        """An exporter that has given up is no fault of the receiver's."""


class _Handler(BaseHTTPRequestHandler):
    server: Collector

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        if not self.server.is_answering.is_set():
            self.server.is_answering.wait()
            return
        if self.server.keeps_bodies:
            self.server.received.append((dict(self.headers), body))
        self.send_response(200 if self.path == "/v1/traces" else 404)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, format: str, *arguments: object) -> None:
        pass
