"""Sample requests, and what Edge's parser and httptools each make of some bytes."""

import httptools

from edge._native.http_parser import HeaderLines, Parser
from edge.core.errors import EdgeError

POST = b"POST /a?b=c HTTP/1.1\r\nHost: box\r\nX-Tag: \t one \r\nContent-Length: 005\r\nx-TAG:two\r\nEmpty:\r\n\r\nhello"
CHUNKED = b'PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;a=""\r\nhe\r\n0A\r\nllo\r\nworld\r\n0\r\nZ:1\r\n\r\n'
GET = b"\r\nGET /v2 HTTP/1.0\r\nConnection: keep-alive\r\n\r\n"


def parse(*pieces):
    """Each whole request as its method, URL, headers and body, and the error that came after them, if any."""
    parser, requests = Parser(), []
    try:
        for piece in pieces:
            parser.feed(bytearray(piece + b"stale\r\n"), len(piece))
            while (event := parser.next()) is not None:
                if isinstance(event, HeaderLines):
                    headers, body = dict(event.items()), b""
                    assert all(event.get(name) == value for name, value in headers.items())
                elif event is True:
                    requests.append((parser.method, parser.url, headers, body))
                else:
                    body += event
    except EdgeError as error:
        return requests, error
    return requests, None


class Reference:
    def __init__(self, data):
        self.requests, self.parser, self.error = [], httptools.HttpRequestParser(self), None
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            self.error = error

    def on_message_begin(self):
        self.url, self.headers, self.body, self.in_head = b"", {}, b"", True

    def on_url(self, url):
        self.url += url

    def on_header(self, name, value):
        if self.in_head:
            name, value = name.lower(), value.strip(b" \t")
            self.headers[name] = self.headers[name] + b", " + value if name in self.headers else value

    def on_headers_complete(self):
        self.in_head = False

    def on_body(self, chunk):
        self.body += chunk

    def on_message_complete(self):
        self.requests.append((self.parser.get_method(), self.url, self.headers, self.body))
