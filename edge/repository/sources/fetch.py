"""Finds or downloads the model that a register call names, from permitted places only."""

import hashlib
import itertools
import os
import re
import time
import urllib.error
import urllib.request
import zlib
from collections.abc import Iterator, Sequence
from http.client import HTTPException, HTTPResponse
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from edge.core.errors import BadRequest, EdgeError, Forbidden, ModelNotFound, TooLarge, quoted
from edge.repository import folders
from edge.repository.names import safe_name, stays_inside
from edge.repository.scratch import scratch_folder
from edge.repository.sources.archive import archive_stem
from edge.repository.sources.layout import ModelSource, names_version, registered_source, source_at

_INFLATED = ("gzip", "x-gzip", "deflate")
_REFUSED = ("br", "zstd", "compress")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_PIECE_BYTES = 1 << 20
# Enough compressed data to hold a tar archive's first header.
_START_BYTES = 4096
_TAR_MARK = slice(257, 262)


def locate(
    url: str,
    *,
    stores: Sequence[str],
    allowed_urls: Sequence[str],
    download_dir: str,
    limit_bytes: int,
    silence_timeout_s: float = 30,
    total_timeout_s: float = 3600,
) -> ModelSource:
    """A name inside a model store, or a URL that fully matches one of the `allowed_urls` patterns. It blocks."""
    if "://" not in url:
        return registered_source(_in_store(url, stores), url)
    _check_allowed(url, allowed_urls)
    if urlsplit(url).scheme == "file":
        return registered_source(_local_file(url, allowed_urls), url)
    chunks = _chunks(url, allowed_urls, limit_bytes, silence_timeout_s, total_timeout_s)
    try:
        return source_at(_store(chunks, url, Path(os.path.abspath(download_dir))), _without_secrets(url))
    except OSError as error:
        raise EdgeError(f"the download cannot be saved: {error.strerror}") from None


def _is_model(path: Path, origin: str) -> bool:
    if os.path.isfile(path):
        return folders.is_graph(path) or archive_stem(path) is not None
    return folders.is_meant_as_model(path) or names_version(path, origin)


def _in_store(name: str, stores: Sequence[str]) -> Path:
    parts = PurePosixPath(name).parts
    if parts and name.isprintable() and stays_inside(name) and not any(part.startswith(".") for part in parts):
        for store in stores:
            path = Path(os.path.abspath(os.path.expanduser(store)), name)
            inside = Path(os.path.realpath(path)).is_relative_to(os.path.realpath(os.path.expanduser(store)))
            if inside and _is_model(path, name):
                return path
    raise ModelNotFound(f"the model store has no archive, model file or model folder named {quoted(name)}")


def _without_secrets(url: str) -> str:
    """Without the password and the query, which may hold a signature."""
    return re.sub(r"//[^/]*@", "//", url.partition("?")[0])


def _shown(url: str) -> str:
    return quoted(_without_secrets(url), 200)


def _check_allowed(url: str, allowed_urls: Sequence[str]) -> None:
    if not any(re.fullmatch(pattern, url) for pattern in allowed_urls):
        raise Forbidden(f"{_shown(url)} matches none of the patterns in --allowed-urls")
    try:
        parts = urlsplit(url)
    except ValueError:
        raise BadRequest(f"{_shown(url)} is not a valid URL") from None
    if parts.scheme not in ("file", "http", "https"):
        raise BadRequest(f"{_shown(url)}: expected a file, http or https URL")
    # Each of these lets a URL match a pattern while it leads somewhere else.
    path = unquote(parts.path)
    if "@" in parts.netloc or "\\" in url or "#" in url or not (url + path).isprintable():
        raise Forbidden(f"{_shown(url)}: a URL may hold no user name, fragment, backslash or control character")
    if not stays_inside(path.lstrip("/")):
        raise Forbidden(f"{_shown(url)}: a URL may hold no '..'")


def _local_file(url: str, allowed_urls: Sequence[str]) -> Path:
    parts = urlsplit(url)
    if parts.netloc not in ("", "localhost") or parts.query:
        raise BadRequest(f"{_shown(url)}: expected file:///absolute/path")
    path = Path(unquote(parts.path))
    real = Path(os.path.realpath(path))
    if real != path and not any(re.fullmatch(pattern, real.as_uri()) for pattern in allowed_urls):
        raise Forbidden(f"{_shown(url)} is a link to a place that matches none of the patterns in --allowed-urls")
    if not _is_model(path, url):
        raise ModelNotFound(f"there is no archive, model file or model folder at {_shown(url)}")
    return path


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, allowed_urls: Sequence[str]) -> None:
        self._allowed_urls = allowed_urls

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        # Left open, the redirect's own body would be read whole, however large.
        fp.close()
        try:
            _check_allowed(newurl, self._allowed_urls)
        except EdgeError as error:
            raise Forbidden(f"the download was redirected, and {error}") from None
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def _chunks(
    url: str, allowed_urls: Sequence[str], limit_bytes: int, silence_timeout_s: float, total_timeout_s: float
) -> Iterator[bytes]:
    failed = f"cannot download {_shown(url)}"
    deadline = time.monotonic() + total_timeout_s

    def received(reply: HTTPResponse) -> Iterator[bytes]:
        promised_bytes, received_bytes = reply.length or 0, 0
        check_size(promised_bytes)
        while chunk := reply.read1(1 << 20):
            received_bytes += len(chunk)
            check_size(received_bytes)
            if time.monotonic() > deadline:
                raise BadRequest(f"{failed}: not finished after {total_timeout_s:g} s")
            yield chunk
        if received_bytes < promised_bytes:
            raise BadRequest(f"{failed}: it ended after {received_bytes} of {promised_bytes} bytes")

    def check_size(size_bytes: int) -> None:
        if size_bytes > limit_bytes:
            raise TooLarge(f"{failed}: it is larger than the limit of {limit_bytes} bytes")

    try:
        with urllib.request.build_opener(_CheckedRedirects(allowed_urls)).open(url, timeout=silence_timeout_s) as reply:
            size_bytes = 0
            for chunk in _decoded(received(reply), ",".join(reply.headers.get_all("Content-Encoding", ()))):
                size_bytes += len(chunk)
                check_size(size_bytes)
                yield chunk
    except urllib.error.HTTPError as error:
        error.close()
        raise BadRequest(f"{failed}: the server answered {error.code}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise BadRequest(f"{failed}: {quoted(getattr(error, 'reason', error), 200)}") from None


def _store(chunks: Iterator[bytes], url: str, download_dir: Path) -> Path:
    """Keeps a download under its content's hash, so that a later one never replaces a file that is being served."""
    digest = hashlib.sha256()
    with scratch_folder(download_dir, ".downloading-") as scratch:
        partial = scratch / "file"
        with partial.open("w+b") as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
            file.seek(0)
            name = _file_name(url, file.read(2))
        target = download_dir / digest.hexdigest()[:32] / name
        if not target.exists():
            target.parent.mkdir(exist_ok=True)
            partial.rename(target)
    return target


def _file_name(url: str, start: bytes) -> str:
    path = Path(unquote(urlsplit(url).path))
    stem = safe_name(archive_stem(path) or path.stem)
    if folders.is_graph(path):
        return stem + path.suffix.lower()
    if start in (b"PK", b"\x1f\x8b"):
        return f"{stem}.mar"
    raise BadRequest(f"{_shown(url)} gave no model archive, and its name does not end in .onnx or .ort")


def _decoded(chunks: Iterator[bytes], content_encoding: str) -> Iterator[bytes]:
    """Undoes a Content-Encoding as the download arrives. Object stores send one whatever the client accepts.

    Raises ValueError, also while it is iterated. A value that is no compression, like `aws-chunked`, is ignored.
    """
    for coding in reversed([each.strip() for each in content_encoding.lower().split(",")]):
        if coding in _REFUSED:
            raise ValueError(f"its Content-Encoding is {coding}; store it with gzip, or with none")
        if coding in _INFLATED:
            chunks = _inflated_unless_archive(chunks, coding)
    return chunks


def _inflated_unless_archive(chunks: Iterator[bytes], coding: str) -> Iterator[bytes]:
    """Some servers label a `.tar.gz` as gzip without compressing it again. That is the archive itself."""
    start = b""
    while len(start) < _START_BYTES and (chunk := next(chunks, None)) is not None:
        start += chunk
    whole = itertools.chain([start], chunks)
    is_tar = next(_inflated(iter([start]), coding), b"")[_TAR_MARK] == b"ustar"
    yield from whole if is_tar else _inflated(whole, coding)


def _inflated(chunks: Iterator[bytes], coding: str) -> Iterator[bytes]:
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        for chunk in chunks:
            while chunk:
                if stream.eof:
                    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
                yield stream.decompress(chunk, _PIECE_BYTES)
                chunk = stream.unused_data if stream.eof else stream.unconsumed_tail
    except zlib.error as error:
        raise ValueError(f"its {coding} data is damaged: {str(error).rpartition(': ')[2]}") from None
    if not stream.eof:
        raise ValueError(f"its {coding} data is cut short")
