"""The HTTP client against a real server that misbehaves."""

import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from edge.host.http_client import HttpClient
from tests.support.certificates import make_certificate


class Misbehaving(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.server.seen.append((self.client_address[1], self.headers))
        self.close_connection = self.path in ("/refuses", "/garbles", "/cuts")
        if self.path != "/refuses":
            self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/drops" and len(self.server.seen) == 2:
            self.close_connection = True
            return
        replies = {
            "/refuses": b"HTTP/1.1 413 No\r\nContent-Length: 0\r\n\r\n",
            "/redirects": b"HTTP/1.1 307 There\r\nLocation: /other\r\nSet-Cookie: a=b\r\nContent-Length: 0\r\n\r\n",
            "/garbles": b"hello\r\n",
            "/cuts": b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nok",
            "/rambles": b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n" + bytes(100_000),
        }
        self.wfile.write(replies.get(self.path, b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"))


@pytest.fixture(scope="module", params=["http", "https"])
def listening(request, tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Misbehaving) as server:
        server.handle_error, certificate = lambda *_: None, ""
        if request.param == "https":
            certificate, key = make_certificate(tmp_path_factory.mktemp("tls"))
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server, f"{request.param}://127.0.0.1:{server.server_port}", str(certificate)
        server.shutdown()


@pytest.fixture
def post(listening, monkeypatch, tmp_path):
    """The environment offers a proxy, which is the server itself, and credentials for it."""
    server, origin, certificate = listening
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret")
    for name, value in {"NETRC": str(tmp_path / "netrc"), "http_proxy": origin, "https_proxy": origin}.items():
        monkeypatch.setenv(name, value)
    client = HttpClient(origin, 30, ca_file=certificate)

    def post(path, body=b"x", **options):
        return client.request("POST", path, body, {}, **options)

    post.seen = server.seen = []
    return post


@pytest.mark.parametrize("needs_body", [True, False])
def test_one_connection_is_kept_and_nothing_is_followed_or_picked_up(post, needs_body):
    assert [post(path, needs_body=needs_body).status for path in ("/redirects", "/", "/")] == [307, 200, 200]
    assert len(post.seen) == 3 and len({port for port, _ in post.seen}) == 1
    assert not any(name in headers for _, headers in post.seen for name in ("Authorization", "Cookie"))


def test_a_request_on_a_connection_that_is_dropped_is_sent_again(post):
    assert [post("/drops").body, post("/drops").body, len(post.seen)] == [b"ok", b"ok", 3]


def test_a_refusal_that_comes_before_the_end_of_the_body_is_read(post):
    assert post("/refuses", bytes(32 << 20), needs_body=False).status == 413


def test_an_unwanted_body_may_be_long_or_cut_short(post):
    assert [post(path, needs_body=False).status for path in ("/rambles", "/cuts", "/")] == [200, 200, 200]


@pytest.mark.parametrize("path", ["/garbles", "/cuts"])
def test_a_broken_reply_is_an_os_error(post, path):
    with pytest.raises(OSError, match="not HTTP, or is cut short"):
        post(path)
