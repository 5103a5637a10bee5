import gzip
import io
import re
import tarfile
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from edge.core.errors import BadRequest, Forbidden, NotFound, TooLarge
from edge.repository.sources.fetch import locate
from tests.support.model_folders import GRAPH, lay_out


def tar_gz():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("model.onnx"))
    return packed.getvalue()


TAR_GZ = tar_gz()
#: By file name: the Content-Encoding and the body.
ENCODED = {
    "gzip.onnx": ("gzip", gzip.compress(GRAPH)),
    "members.onnx": ("X-Gzip", gzip.compress(GRAPH[:50]) + gzip.compress(GRAPH[50:])),
    "deflate.onnx": ("deflate", zlib.compress(GRAPH)),
    "chunked.onnx": ("aws-chunked", GRAPH),
    "labelled.tar.gz": ("gzip", TAR_GZ),
    "twice.tar.gz": ("gzip", gzip.compress(TAR_GZ)),
    "short.onnx": ("gzip", gzip.compress(GRAPH)[:-1]),
    "flipped.onnx": ("gzip", gzip.compress(GRAPH)[:-8] + bytes(8)),
    "swelling.onnx": ("gzip", gzip.compress(bytes(5000))),
    "brotli.onnx": ("br", GRAPH),
}


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        name = self.path.rpartition("/")[2]
        if name == "silent.onnx":
            self.rfile.read(1)
            return
        moved = {"moved.onnx": "/open/net.onnx", "away.onnx": "/private/net.onnx"}.get(name)
        self.send_response(302 if moved else 404 if name.startswith("gone") else 200)
        if moved:
            self.send_header("Location", moved)
        if length := {"cut.onnx": 900, "huge.onnx": 10**12}.get(name):
            self.send_header("Content-Length", str(length))
        coding, body = ENCODED.get(name, ("", bytes(5000) if name == "unsized.onnx" else GRAPH))
        if coding:
            self.send_header("Content-Encoding", coding)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def find(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    lay_out(tmp_path, "store/a.onnx", "store/b/1/model.onnx", "outside/c.onnx")
    (tmp_path / "store/link.onnx").symlink_to(tmp_path / "outside/c.onnx")
    (tmp_path / "store/linked").symlink_to(tmp_path / "outside")

    def find(url, *allowed, **options):
        stores, downloads = [str(tmp_path / "store")], str(tmp_path / "downloads")
        return locate(url, stores=stores, allowed_urls=allowed, download_dir=downloads, limit_bytes=1000, **options)

    return find


@pytest.mark.parametrize(("name", "model"), [("a.onnx", "a"), ("b", "b")])
def test_a_name_is_found_in_the_store(find, tmp_path, name, model):
    source = find(name)
    assert (source.name, source.path, source.origin) == (model, str(tmp_path / "store" / name), name)


@pytest.mark.parametrize(
    "name",
    ["", ".", "gone.mar", "../outside/c.onnx", "link.onnx", "linked/c.onnx", "{}/outside/c.onnx", "\0", "a" * 999],
)
def test_a_name_cannot_leave_the_store(find, tmp_path, name):
    with pytest.raises(NotFound):
        find(name.format(tmp_path))


def test_a_file_url_must_match_where_it_really_leads(find, tmp_path):
    store = (tmp_path / "store").as_uri()
    allowed = re.escape(store) + "/.*"
    assert find(f"{store}/a.onnx", allowed).name == "a"
    for name in ("link.onnx", "../outside/c.onnx", "%2e%2e/outside/c.onnx"):
        with pytest.raises(Forbidden):
            find(f"{store}/{name}", allowed)


@pytest.mark.parametrize("name", ["net", "moved", "gzip", "members", "deflate", "chunked"])
def test_an_allowed_url_is_downloaded(find, server, name):
    source = find(f"{server.url}/open/{name}.onnx", f"{server.url}/open/.*")
    assert (source.name, Path(source.path).read_bytes()) == (name, GRAPH)


@pytest.mark.parametrize("name", ["labelled", "twice"])
def test_a_tar_archive_sent_as_gzip_arrives_as_the_archive(find, server, name):
    assert Path(find(f"{server.url}/open/{name}.tar.gz", f"{server.url}/open/.*").path).read_bytes() == TAR_GZ


def test_what_is_not_allowed_is_never_asked_for(find, server):
    for path, allowed in [
        ("/private/net.onnx", ()),
        ("/private/net.onnx", (server.url,)),
        ("/open/../private/net.onnx", (f"{server.url}/open/.*",)),
        ("/private/net.onnx#/open/", (f"{server.url}.*/open/",)),
        ("/open/away.onnx", (f"{server.url}/open/.*",)),
    ]:
        with pytest.raises(Forbidden):
            find(server.url + path, *allowed)
    with pytest.raises(Forbidden, match="user name"):
        find(server.url.replace("//", "//trusted@") + "/private/net.onnx", "http://trusted.*")
    assert not [path for path in server.asked if "private" in path]


@pytest.mark.parametrize(
    ("name", "options", "error", "cause"),
    [
        ("gone.onnx?signature=secret", {}, BadRequest, "gone.onnx': the server answered 404"),
        ("cut.onnx", {}, BadRequest, "of 900 bytes"),
        ("page.html", {}, BadRequest, "no model archive"),
        ("silent.onnx", {"silence_timeout_s": 0.1}, BadRequest, "timed out"),
        ("net.onnx", {"total_timeout_s": 0}, BadRequest, "not finished"),
        ("short.onnx", {}, BadRequest, "gzip data is cut short"),
        ("flipped.onnx", {}, BadRequest, "gzip data is damaged"),
        ("brotli.onnx", {}, BadRequest, "Content-Encoding is br"),
        ("swelling.onnx", {}, TooLarge, "limit of 1000 bytes"),
        ("huge.onnx", {}, TooLarge, "limit of 1000 bytes"),
        ("unsized.onnx", {}, TooLarge, "limit of 1000 bytes"),
    ],
)
def test_a_failed_download_says_why_and_leaves_nothing(find, server, tmp_path, name, options, error, cause):
    with pytest.raises(error, match=cause):
        find(f"{server.url}/open/{name}", f"{server.url}/open/.*", **options)
    assert list((tmp_path / "downloads").iterdir()) == []
