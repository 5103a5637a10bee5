"""Tells the calls of `edge replay`, which processors are not shown, from callers that only claim to be one.

A replay's header holds the id of the captured call. An id begins with a random prefix that is drawn at each start and
never sent to a caller, so only someone who has read this server's payloads can name one.
"""

import contextlib
import hmac
import re
from collections.abc import Iterable
from pathlib import Path

from edge.core.inference import REPLAY_HEADER, Headers

_RECORD_START = re.compile(rb'\{"format": ?\d+, ?"id": ?"([0-9a-f]{16})-')
_RECORD_START_BYTES = 64


class ReplayProof:
    """Accepts an id from this run or from one that is still in a capture folder, and any id with the admin key."""

    def __init__(self, id_prefix: str, capture_folders: Iterable[str], admin_key: str) -> None:
        self._prefixes = {id_prefix.encode()}
        self._admin_key = admin_key.encode()
        # Each start begins a new file, so a file's first line has the prefix of them all.
        for file in (file for folder in capture_folders for file in Path(folder).glob("payloads-*.jsonl")):
            with contextlib.suppress(OSError), file.open("rb") as content:
                if found := _RECORD_START.match(content.read(_RECORD_START_BYTES)):
                    self._prefixes.add(found[1])

    def holds(self, headers: Headers) -> bool:
        """For a call that has the header."""
        if headers[REPLAY_HEADER].partition(b"-")[0] in self._prefixes:
            return True
        key = headers.get(b"authorization", b"").partition(b" ")[2].strip()
        return bool(self._admin_key) and hmac.compare_digest(key, self._admin_key)
