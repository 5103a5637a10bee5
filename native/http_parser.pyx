"""A strict parser of HTTP/1.1 requests that does no I/O.

httptools makes two objects and a call for each header, which was a fifth of a small request's cost. Here headers stay
text until one is asked for. A test holds that httptools reads every request that this accepts in the same way.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memchr, memcmp, memcpy, strchr

# Without this, the build would not see that a change to the .pxd outdates this module.
cimport edge._native.http_parser

import edge.core.inference
from edge.core.errors import BadRequest, HeadersTooLarge

cdef bytes MADE_UP_ID = edge.core.inference.MADE_UP_ID


cdef extern from "<ctype.h>":
    int isxdigit(int character)


cdef enum:
    REQUEST_LINE, HEADERS, BODY, CHUNK_SIZE, CHUNK, CHUNK_END, TRAILERS
    MAX_HEAD_BYTES = 64 * 1024

#: By byte: its lower case if it may be in a method or a header's name, and otherwise 0.
cdef char TOKEN[256]
cdef int code
for code in range(1, 256):
    if bytes([code]).isalnum() or strchr("!#$%&'*+-.^_`|~", code):
        TOKEN[code] = ord(chr(code).lower())


@cython.final
@cython.no_gc
@cython.freelist(128)
cdef class HeaderLines:
    """A request's headers, read like a dict with lower-case names. Repeats are joined with commas.

    A `made_up_id` stands in as `x-request-id`.
    """

    def __cinit__(self):
        self.text = b""

    cpdef get(self, bytes name, default=None):
        cdef Py_ssize_t size = len(name)
        if self.made_up_id is not None and 11 <= size <= 12 and (name == b"x-request-id" or name == MADE_UP_ID):
            return b"" if name == MADE_UP_ID else self.made_up_id
        return self.search(name, default) if self.name_lengths >> (size & 63) & 1 else default

    cdef search(self, bytes name, default):
        cdef Py_ssize_t size = len(name)
        cdef const char *line = self.text
        cdef const char *end = line + len(self.text)
        cdef const char *next_line
        found = None
        while line < end:
            next_line = <const char *>memchr(line, c"\n", end - line) + 1
            if size < next_line - line and line[size] == c":" and memcmp(line, <const char *>name, size) == 0:
                value = stripped(line + size + 1, next_line - 2)
                found = value if found is None else found + b", " + value
            line = next_line
        return default if found is None else found

    def items(self):
        values = {}
        for line in self.text.splitlines():
            name, _, value = line.partition(b":")
            values.setdefault(name, []).append(value.strip(b" \t"))
        if self.made_up_id is not None:
            values[b"x-request-id"], values[MADE_UP_ID] = [self.made_up_id], []
        return [(name, b", ".join(each)) for name, each in values.items()]

    def __contains__(self, name):
        return self.get(name) is not None


@cython.final
@cython.no_gc
cdef class Parser:
    """Call `feed`, then `next` until it gives None, after which the data may be overwritten.

    `remaining_bytes` is what is left of a body of known length. Whoever receives that by other means lowers it.
    """

    def __cinit__(self):
        self.is_idle, self.method, self.url = True, b"", b""

    def __dealloc__(self):
        PyMem_Free(self.text)

    cpdef feed(self, bytearray data, Py_ssize_t size_bytes):
        if not 0 <= size_bytes <= len(data):
            raise ValueError("the size is past the end of the data")
        self.data, self.at, self.end = data, 0, size_bytes

    cpdef next(self):
        """HeaderLines for a head, bytes for a piece of its body, and True at its end. Raises EdgeError."""
        cdef HeaderLines headers
        cdef const char *line
        cdef Py_ssize_t size
        while True:
            if self.state == BODY and self.remaining_bytes == 0:
                self.state, self.is_idle = REQUEST_LINE, True
                return True
            if self.at == self.end or self.end > len(self.data):
                return None
            if self.state == BODY or self.state == CHUNK:
                size = min(self.remaining_bytes, self.end - self.at)
                self.at += size
                self.remaining_bytes -= size
                if self.state == CHUNK and self.remaining_bytes == 0:
                    self.state = CHUNK_END
                return PyByteArray_AS_STRING(self.data)[self.at - size:self.at]
            if not self.take_line():
                continue
            line, size = self.text + self.line_start, self.text_size - self.line_start - 2
            self.line_start = self.text_size
            if self.state == REQUEST_LINE:
                self.read_request_line(line, size)
                continue
            if size and (self.state == HEADERS or self.state == TRAILERS):
                self.read_header(line, size)
                continue
            self.text_size = self.line_start = 0
            if self.state == HEADERS:
                if self.has_length and self.is_chunked:
                    raise invalid("it has both Content-Length and Transfer-Encoding")
                headers = HeaderLines.__new__(HeaderLines)
                headers.text, headers.name_lengths = self.text[self.headers_start:line - self.text], self.name_lengths
                self.state = CHUNK_SIZE if self.is_chunked else BODY
                return headers
            if self.state == CHUNK_SIZE:
                self.remaining_bytes = read_chunk_size(line, size)
                self.state = CHUNK if self.remaining_bytes else TRAILERS
            elif size:
                raise invalid("a chunk is longer than its size")
            else:
                self.state = BODY if self.state == TRAILERS else CHUNK_SIZE

    cdef bint take_line(self) except -1:
        """Moves data to `text` up to the end of a line, and returns whether one has ended."""
        cdef const char *start = PyByteArray_AS_STRING(self.data) + self.at
        cdef Py_ssize_t size = self.end - self.at
        cdef const char *end = <const char *>memchr(start, c"\n", size)
        cdef char *grown
        if self.is_idle and not (c"A" <= start[0] <= c"Z" or start[0] == c"\r" or start[0] == c"\n"):
            # Such as a TLS handshake, which need never hold a line's end.
            raise invalid("it does not begin with a method")
        if self.is_idle and start[0] < c"A":
            self.at += 1  # Some clients send an empty line after a body.
            return False
        self.is_idle = False
        size = end + 1 - start if end else size
        if self.text_size + size > MAX_HEAD_BYTES:
            raise HeadersTooLarge(f"the request line and headers are over the limit of {MAX_HEAD_BYTES} bytes")
        if self.text_size + size > self.text_room:
            grown = <char *>PyMem_Realloc(self.text, 2 * (self.text_size + size))
            if not grown:
                raise MemoryError
            self.text, self.text_room = grown, 2 * (self.text_size + size)
        memcpy(self.text + self.text_size, start, size)
        self.text_size += size
        self.at += size
        if end and (self.text_size - self.line_start < 2 or self.text[self.text_size - 2] != c"\r"):
            raise invalid("a line does not end in CRLF")
        return end != NULL

    cdef int read_request_line(self, const char *line, Py_ssize_t size) except -1:
        cdef Py_ssize_t gap = 0, url_end = size - 9
        while c"A" <= line[gap] <= c"Z" or line[gap] == c"-":
            gap += 1
        if url_end <= gap + 1 or line[gap] != c" " or has_below(line + gap + 1, line + url_end, 0x21):
            raise invalid("its first line is not a method, a URL and a version")
        if memcmp(line + url_end, b" HTTP/1.", 8) or line[size - 1] not in b"01":
            raise invalid("its version is not HTTP/1.1 or HTTP/1.0")
        self.method = reused(self.method, line, gap)
        self.url = reused(self.url, line + gap + 1, url_end - gap - 1)
        self.is_http_10, self.has_length, self.is_chunked = line[size - 1] == c"0", False, False
        self.state, self.headers_start, self.name_lengths = HEADERS, self.text_size, 0
        return 0

    cdef int read_header(self, const char *line, Py_ssize_t size) except -1:
        cdef Py_ssize_t colon = 0, index
        while TOKEN[<unsigned char>line[colon]]:
            (<char *>line)[colon] = TOKEN[<unsigned char>line[colon]]
            colon += 1
        if colon == 0 or line[colon] != c":" or has_below(line + colon, line + size, 0x20, True):
            raise invalid("a header has no name, or holds a character that it may not")
        self.name_lengths |= <uint64_t>1 << (colon & 63)
        if colon == 17 and memcmp(line, b"transfer-encoding", 17) == 0:
            self.is_chunked = True
        elif colon == 14 and memcmp(line, b"content-length", 14) == 0:
            while line[size - 1] == c" ":
                size -= 1
            colon += 1
            while colon < size and line[colon] in b" \t":
                colon += 1
            if self.has_length or self.state == TRAILERS or colon == size:
                raise invalid("Content-Length is empty or repeated")
            self.has_length = True
            for index in range(colon, size):
                if not c"0" <= line[index] <= c"9" or self.remaining_bytes >> 59:
                    raise invalid("Content-Length is not a size")
                self.remaining_bytes = 10 * self.remaining_bytes + (line[index] - c"0")
        return 0


cdef int64_t read_chunk_size(const char *line, Py_ssize_t size) except -1:
    cdef int64_t chunk_bytes = 0
    cdef Py_ssize_t at = 0
    while isxdigit(<unsigned char>line[at]) and not chunk_bytes >> 56:
        chunk_bytes = 16 * chunk_bytes + (line[at] - c"0" if line[at] <= c"9" else (line[at] | 0x20) - c"a" + 10)
        at += 1
    if at == 0 or (at < size and line[at] != c";"):
        raise invalid("a chunk's size is too large, or not a hexadecimal number")
    # Extensions are ignored. But with an open quote, another parser could read past the end of the line.
    if at < size and (has_below(line, line + size, 0x20) or line[:size].count(b'"') % 2 or memchr(line, c"\\", size)):
        raise invalid("a chunk's extension is malformed")
    return chunk_bytes


cdef inline bint has_below(const char *at, const char *end, unsigned char least, bint allows_tab=False) noexcept:
    cdef uint64_t word, ones = 0x0101010101010101
    while end - at >= 8:
        memcpy(&word, at, 8)
        # Eight bytes pass at once if all are printable ASCII.
        if ((word - least * ones) | (word + ones) | word) & (0x80 * ones):
            break
        at += 8
    while at < end:
        if at[0] == 0x7F or (<unsigned char>at[0] < least and not (allows_tab and at[0] == c"\t")):
            return True
        at += 1
    return False


cdef inline bytes reused(bytes last, const char *text, Py_ssize_t size):
    """The same object for the same text, so that what was looked up for it need not be again."""
    return last if len(last) == size and memcmp(<const char *>last, text, size) == 0 else text[:size]


cdef inline bytes stripped(const char *start, const char *end):
    while start < end and start[0] in b" \t":
        start += 1
    while start < end and end[-1] in b" \t":
        end -= 1
    return start[:end - start]


cdef object invalid(str reason):
    return BadRequest(f"this is not a valid HTTP/1.1 request: {reason}")
