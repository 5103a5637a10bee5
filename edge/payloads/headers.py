"""What a request's headers mean for payloads: which of them a processor may see, and whether the call is a replay."""

import base64
import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from edge.core.inference import REPLAY_HEADER, Headers
from edge.core.settings import Settings
from edge.host.keys import Keys
from edge.host.logs import log

HeaderFilter = Callable[[Headers], dict[str, str]]

_SECRET_NAME = re.compile(
    r"authoriz|authentic|cookie|token|secret|passw|credential|jwt|(api|admin|access)key|(^|[-_])(key|auth)($|[-_])"
)
_RECORD_START = re.compile(rb'\{"format": ?\d+, ?"id": ?"([0-9a-f]{16})-')
_RECORD_START_BYTES = 64


def header_filter(settings: Settings, keys: Keys) -> HeaderFilter | None:
    """None if no header may be seen."""
    listed = dict.fromkeys(name.strip().lower() for name in settings.payload_header)
    for name in filter(_SECRET_NAME.search, listed):
        log.warning("--payload-header %s is ignored: keys and cookies never appear in payloads", name)
    names = [(os.fsencode(name), name) for name in listed if not _SECRET_NAME.search(name)]

    def allowed(headers: Headers) -> dict[str, str]:
        found = {}
        for raw_name, name in names:
            value = headers.get(raw_name)
            if value is not None and not any(key in value for key in keys.secrets):
                found[name] = (base64.b64encode(value) if name.endswith("-bin") else value).decode(errors="replace")
        return found

    return allowed if names else None


class ReplayProof:
    """Tells the calls of `edge replay`, which processors are not shown, from callers that only claim to be one.

    A replay's header holds the id of the captured call. An id begins with a random prefix that is drawn at each start
    and never sent to a caller, so only someone who has read this server's payloads can name one. It accepts an id from
    this run or from one that is still in a capture folder, and any id with the admin key.
    """

    def __init__(self, id_prefix: str, capture_folders: Iterable[str], keys: Keys) -> None:
        self._prefixes = {id_prefix.encode()}
        self._keys = keys
        # Each start begins a new file, so a file's first line has the prefix of them all.
        for file in (file for folder in capture_folders for file in Path(folder).glob("payloads-*.jsonl")):
            with contextlib.suppress(OSError), file.open("rb") as content:
                if found := _RECORD_START.match(content.read(_RECORD_START_BYTES)):
                    self._prefixes.add(found[1])

    def holds(self, headers: Headers) -> bool:
        """For a call that has the header."""
        if headers.get(REPLAY_HEADER, b"").partition(b"-")[0] in self._prefixes:
            return True
        return self._keys.accepts(headers.get(b"authorization", b""), "admin")
