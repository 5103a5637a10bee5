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


def read_key_file(kind: KeyKind, path: str) -> tuple[str, ...]:
    """One key a line, and at least one. Blank lines and those that start with `#` are passed over."""
    return tuple(_read_keys(kind, path)[0].values())


class KeyFile:
    """The file of a running server, which refuses one that seems to be the result of a slip."""

    def __init__(self, kind: KeyKind, path: str) -> None:
        self._kind, self._path = kind, path
        #: The last key, if it had no line end at the latest reading.
        self._unended = b""

    def read(self, known: Collection[bytes]) -> tuple[str, ...]:
        """As `read_key_file`. `known` are the keys that have been in force."""
        keys, last_line = _read_keys(self._kind, self._path)
        may_be_joined = self._unended in known and self._unended.decode() not in keys.values()
        for number, text in keys.items():
            key, place = text.encode(), f"--{self._kind}-key-file {self._path}, line {number}"
            if number == last_line and _seems_cut_short(key, known):
                raise StartupError(f"{place}: the key seems cut short; if it is whole, end its line")
            if may_be_joined and key not in known and _seems_appended(key, self._unended, number != last_line):
                raise StartupError(
                    f"{place}: a key seems joined to the one before it, which had no line end; give each its own line. "
                    "If it is one key, keep the old one in the file until this one is in force"
                )
        self._unended = keys.get(last_line, "").encode()
        return tuple(keys.values())


def _read_keys(kind: KeyKind, path: str) -> tuple[dict[int, str], int]:
    """The keys by their lines, and the number of the line that has no end."""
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
    return keys, len(lines)


def _seems_cut_short(key: bytes, known: Collection[bytes]) -> bool:
    """For a key with no line end, as a Secret holds one, but also as a full disk or a stalled copy leaves one."""
    return key not in known and (len(key) < _HARD_TO_GUESS_FROM or any(each.startswith(key) for each in known))


def _seems_appended(key: bytes, unended: bytes, has_line_end: bool) -> bool:
    """As `>>` leaves it. A file that is written anew, again with no line end, may just add a suffix to its key."""
    return key.startswith(unended) and (has_line_end or len(key) - len(unended) >= _HARD_TO_GUESS_FROM)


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
