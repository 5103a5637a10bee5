"""Keeps what the APIs changed in one file, so that it outlives the process."""

import hashlib
import itertools
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from edge.errors import EdgeError
from edge.repository.names import safe_name

FORMAT = 1
_FILE_NAME = "state.json"


class Registered(Struct, frozen=True, forbid_unknown_fields=True):
    """A source that a call added. Several may share a name, each with versions of its own."""

    name: str
    path: str
    origin: str
    #: Those that it had when it was registered, so that they can be reported if it goes missing.
    versions: tuple[str, ...] = ()


class Unregistered(Struct, frozen=True, forbid_unknown_fields=True):
    """A model that is found at start, but that a call removed."""

    name: str
    #: Empty for the whole model.
    version: str = ""


class Choices(Struct, frozen=True, kw_only=True):
    """One model's part of the saved state."""

    registered: tuple[Registered, ...] = ()
    #: The repository's model of this name is not served at start. What was registered since still is.
    withdrawn: bool = False
    unregistered_versions: frozenset[str] = frozenset()
    default_version: str = ""
    overrides: dict[str, dict[str, Any]] = {}


class SavedState(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, rename="camel"):
    format: int = FORMAT
    #: Those of one name are in the order of the calls.
    registered: tuple[Registered, ...] = ()
    unregistered: tuple[Unregistered, ...] = ()
    #: By model name.
    default_versions: dict[str, str] = {}
    #: By model name and then version: camelCase settings, for `with_overrides`.
    overrides: dict[str, dict[str, dict[str, Any]]] = {}

    def choices(self, name: str) -> Choices:
        removed = frozenset(each.version for each in self.unregistered if each.name == name)
        return Choices(
            registered=tuple(each for each in self.registered if each.name == name),
            withdrawn="" in removed,
            unregistered_versions=removed - {""},
            default_version=self.default_versions.get(name, ""),
            overrides=self.overrides.get(name, {}),
        )

    def with_choices(self, name: str, choices: Choices) -> "SavedState":
        removed = [""] * choices.withdrawn + sorted(choices.unregistered_versions)
        return SavedState(
            registered=(*(each for each in self.registered if each.name != name), *choices.registered),
            unregistered=(
                *(each for each in self.unregistered if each.name != name),
                *(Unregistered(name, version) for version in removed),
            ),
            default_versions={
                key: value for key, value in (self.default_versions | {name: choices.default_version}).items() if value
            },
            overrides={key: value for key, value in (self.overrides | {name: choices.overrides}).items() if value},
        )


class _Header(Struct, frozen=True):
    format: int


class _Untouchable(Exception):
    """The file may be sound, or could not be moved, so it must stay as it is."""


class StateFile:
    """Both calls block, and must not run at the same time."""

    def __init__(self, directory: str) -> None:
        self._path = Path(os.path.abspath(directory), _FILE_NAME)

    def load(self) -> tuple[SavedState, str | None]:
        """The state, and a line for the operator's log if there is a file that could not be used. It never raises."""
        try:
            state, problem = self._read()
        except _Untouchable as error:
            return SavedState(), f"{self._path} {error}; it is left as it is, and changes cannot be saved"
        return state, problem and f"{self._path} {problem}; starting without saved changes"

    def has_damaged_copy(self) -> bool:
        return any(self._path.parent.glob(f"{_FILE_NAME}.damaged-*"))

    def save(self, state: SavedState) -> None:
        """On disk when this returns. A crash at any point leaves the old state or the new one. Raises EdgeError."""
        content = msgspec.json.format(msgspec.json.encode(state)) + b"\n"
        try:
            self._read()
            self._replace(content)
        except _Untouchable as error:
            raise EdgeError(f"the change cannot be saved: {_FILE_NAME} in --state-dir {error}") from None
        except OSError as error:
            raise cannot_save(error) from None

    def _read(self) -> tuple[SavedState, str | None]:
        try:
            content = self._path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        except (FileNotFoundError, NotADirectoryError):
            return SavedState(), None
        except OSError as error:
            raise _Untouchable(f"cannot be read ({error.strerror})") from None
        try:
            written = msgspec.json.decode(content, type=_Header).format
            if written > FORMAT:
                raise _Untouchable(f"was written by a newer Edge (format {written}; this one reads {FORMAT})")
            return msgspec.json.decode(content, type=SavedState), None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return SavedState(), f"is damaged ({error}) and is kept as {self._set_aside()}"

    def _set_aside(self) -> str:
        names = (self._path.with_name(f"{_FILE_NAME}.damaged-{number}") for number in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        try:
            self._path.rename(aside)
        except OSError as error:
            raise _Untouchable(f"is damaged and cannot be moved aside ({error.strerror})") from None
        return aside.name

    def _replace(self, content: bytes) -> None:
        folder = self._path.parent
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=folder, prefix=f".{_FILE_NAME}-")
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            os.replace(partial, self._path)
        except OSError:
            with suppress(OSError):
                os.unlink(partial)
            raise
        # A name is on disk only once the folder that holds it is.
        for changed in (folder, *(path.parent for path in created)):
            descriptor = os.open(changed, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def cannot_save(error: OSError) -> EdgeError:
    return EdgeError(
        f"the change cannot be saved in --state-dir: {error.strerror}; "
        "give Edge a writable folder with free space, or start it with --no-config-snapshots"
    )


def default_state_dir(paths: Sequence[str]) -> str:
    """The folder for a server of these PATHs, in whichever order and from whichever working directory."""
    home = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(home):
        home = os.path.expanduser("~/.local/state")
    # Links are not followed, so a `current` link that moves to the next release keeps its state.
    places = sorted({path if "://" in path else os.path.abspath(os.path.expanduser(path)) for path in paths})
    digest = hashlib.sha256(os.fsencode("\0".join(places))).hexdigest()[:12]
    label = safe_name(os.path.basename(places[0]))[:40] if places else "examples"
    return os.path.join(home, "edge", f"{label}-{digest}")
