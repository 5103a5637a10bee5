"""API and admin keys: reading and checking those that an operator gives, and the set that a server accepts now."""

import hashlib
import hmac
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from edge.core.errors import StartupError

KeyKind = Literal["api", "admin"]
_HARD_TO_GUESS_FROM = 16


def read_key_file(kind: KeyKind, path: str, known: Collection[bytes] | None = None) -> tuple[str, ...]:
    """One key a line, and at least one. Blank lines and those that start with `#` are passed over.

    Given the keys that a running server has `known`, it also refuses a file that seems to stop in the middle of one.
    """
    flag = f"--{kind}-key-file {path}"
    try:
        text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise StartupError(f"{flag}: {error.strerror}") from None
    lines = [line.strip() for line in text.split("\n")]
    keys = {number: line for number, line in enumerate(lines, 1) if line and not line.startswith("#")}
    if not keys:
        raise StartupError(f"{flag}: the {kind} key is empty; put one key on each line, and start a comment with #")
    for number, key in keys.items():
        try:
            check_key(kind, key)
        except StartupError as error:
            raise StartupError(f"{flag}, line {number}: {error}") from None
    if known is not None and len(lines) in keys and _seems_cut_short(lines[-1].encode(), known):
        raise StartupError(f"{flag}, line {len(lines)}: the key seems cut short; if it is whole, end its line")
    return tuple(keys.values())


def _seems_cut_short(key: bytes, known: Collection[bytes]) -> bool:
    """For a key with no line end, as a Secret holds one, but also as a full disk or a stalled copy leaves one."""
    return key not in known and (len(key) < _HARD_TO_GUESS_FROM or any(each.startswith(key) for each in known))


def check_key(kind: KeyKind, key: str) -> None:
    if not re.fullmatch(r"[\x21-\x7e]+", key):
        raise StartupError(f"the {kind} key is empty, or holds more than printable ASCII with no spaces")


class Keys:
    """The keys in force. A kind that has none at the start never gets any, and one that has some never has none."""

    def __init__(self, api: Sequence[str] = (), admin: Sequence[str] = ()) -> None:
        #: Rises at each change, so that what remembers a key as good can tell.
        self.generation = 0
        #: Every key that has been in force, to be kept out of what is stored.
        self.secrets: set[bytes] = set()
        self._digests: dict[KeyKind, frozenset[bytes]] = {"api": frozenset(), "admin": frozenset()}
        self.replace("api", api)
        self.replace("admin", admin)

    def has(self, kind: KeyKind) -> bool:
        return bool(self._digests[kind])

    def replace(self, kind: KeyKind, keys: Sequence[str]) -> bool:
        """Returns whether they differ from those before."""
        digests = frozenset(_digest(key.encode()) for key in keys)
        if digests == self._digests[kind]:
            return False
        self._digests[kind] = digests
        self.secrets |= {key.encode() for key in keys}
        self.generation += 1
        return True

    def accepts(self, authorization: bytes, *kinds: KeyKind) -> bool:
        """Whether this `Authorization` header holds a key of one of these kinds. Its time does not tell which."""
        scheme, _, key = authorization.partition(b" ")
        presented = _digest(key.strip())
        matches = sum(hmac.compare_digest(presented, digest) for kind in kinds for digest in self._digests[kind])
        return matches > 0 and scheme.lower() == b"bearer"


def _digest(key: bytes) -> bytes:
    # Digests have one length, so the comparison does not even give away the key's.
    return hashlib.sha256(key).digest()
