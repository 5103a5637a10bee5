"""A stand-in for the Hugging Face hub on loopback."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)(?:/(.+))?)?")


class Hub(ThreadingHTTPServer):
    """A context manager. `environment` points a client at it, with a cache in `home`."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.refs = {}, {}
        #: Gives the status for a file's name, or for None if the request is about no one file.
        self.status_of = lambda file: 200
        #: Called after each file that is sent.
        self.after_file = lambda: None
        self.environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
            "HF_HOME": str(home),
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "*",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def push(self, files, repo="owner/net", ref="main"):
        commit = hashlib.sha1(repr((repo, files)).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[repo, ref] = self.refs[repo, commit] = commit
        return commit

    def share_blobs(self):
        """Lays the cache out as the client does by default for large files, which come by a protocol of their own."""
        from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

        cache = Path(self.environment["HF_HUB_CACHE"])
        for blob in list(cache.glob("models--*/blobs/*")):
            size = blob.stat().st_size
            assert publish_blob_to_shared_store(
                blob_path=str(blob), xet_hash=blob.name, cache_dir=cache, expected_size=size
            )


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = _ROUTE.fullmatch(urlsplit(self.path).path)
        repo, kind, revision, name = (part and unquote(part) for part in route.groups()) if route else [None] * 4
        commit = self.server.refs.get((repo, revision or "main"))
        files = self.server.commits.get(commit, {})
        if kind == "resolve":
            body = files.get(name)
        elif kind == "tree":
            entries = [{"type": "file", "path": file, "size": len(files[file]), "oid": file} for file in files]
            body = json.dumps(entries).encode()
        else:
            body = json.dumps({"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in files]}).encode()
        status = self.server.status_of(name) if commit and body is not None else 404
        body = body if status == 200 else b""
        self.send_response(status)
        if not commit and (repo, "main") in self.server.refs:
            self.send_header("X-Error-Code", "RevisionNotFound")
        self.send_header("X-Repo-Commit", commit or "")
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            if name:
                self.server.after_file()
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
