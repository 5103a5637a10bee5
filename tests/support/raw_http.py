"""HTTP by hand, for what a polite client will not send."""

import json


def request(path, body=b"", method="POST", **headers):
    headers = {"host": "localhost", "content_length": len(body)} | headers
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items() if value is not None)
    return f"{method} {path} HTTP/1.1\r\n{lines}\r\n".encode() + body


def read_reply(stream):
    """Status, headers and decoded JSON, from a socket's `makefile("rb")`."""
    status = int(stream.readline().split()[1])
    headers = dict(line.decode().rstrip().split(": ", 1) for line in iter(stream.readline, b"\r\n"))
    body = stream.read(int(headers.get("content-length", 0)))
    return status, headers, json.loads(body) if body else None
