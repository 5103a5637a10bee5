"""Keeps what the APIs changed in a file and a copy of it, so that it outlives the process."""

import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from edge.core.errors import EdgeError
from edge.core.traffic import Traffic
from edge.repository.names import safe_name

#: Format 1 had no `traffic`.
FORMAT = 2
_FILE_NAME = "state.json"
_COPY_NAME = "state.copy.json"
#: Of a file that is being written, and is renamed once it is whole.
PARTIAL_PREFIX = f".{_FILE_NAME}-"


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
    #: None leaves it to the model's files.
    traffic: Traffic | None = None


class SavedState(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, rename="camel"):
    format: int = FORMAT
    #: Those of one name are in the order of the calls.
    registered: tuple[Registered, ...] = ()
    unregistered: tuple[Unregistered, ...] = ()
    #: By model name.
    default_versions: dict[str, str] = {}
    #: By model name and then version: camelCase settings, for `with_overrides`.
    overrides: dict[str, dict[str, dict[str, Any]]] = {}
    #: By model name.
    traffic: dict[str, Traffic] = {}

    def choices(self, name: str) -> Choices:
        removed = frozenset(each.version for each in self.unregistered if each.name == name)
        return Choices(
            registered=tuple(each for each in self.registered if each.name == name),
            withdrawn="" in removed,
            unregistered_versions=removed - {""},
            default_version=self.default_versions.get(name, ""),
            overrides=self.overrides.get(name, {}),
            traffic=self.traffic.get(name),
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
            traffic={key: value for key, value in {**self.traffic, name: choices.traffic}.items() if value},
        )


class _Header(Struct, frozen=True):
    format: int


class _Untouchable(Exception):
    """The file may be sound, or could not be moved, so it must stay as it is."""


class _Damaged(Exception):
    """The file holds no state of any format."""


class StateFile:
    """`state.json`, and a copy that stands in when it cannot be used. Its calls block, and must not overlap.

    A sound `state.json` always wins, so that an operator may edit it, or delete it to start afresh.
    """

    def __init__(self, directory: str) -> None:
        self._path = Path(os.path.abspath(directory), _FILE_NAME)
        self._copy = self._path.with_name(_COPY_NAME)

    def load(self) -> tuple[SavedState, str | None]:
        """The state, and a line for the operator's log if there is a file that could not be used. It never raises."""
        copy = None
        with suppress(_Damaged, _Untouchable):
            copy = _read(self._copy)
        outcome = "starting without saved changes" if copy is None else f"its copy, {_COPY_NAME}, is used instead"
        try:
            try:
                state = _read(self._path)
            except _Damaged as error:
                problem = f"{self._path} is damaged ({error}) and is kept as {self._set_aside(copy)}; {outcome}"
                return copy or SavedState(), problem
        except _Untouchable as error:
            problem = f"{self._path} {error}; it is left as it is, and changes cannot be saved; {outcome}"
            return copy or SavedState(), problem
        with suppress(OSError):
            if state is None:
                self._copy.unlink(missing_ok=True)
            elif state != copy:
                replace_files([self._copy], _encode(state))
        return state or SavedState(), None

    def has_damaged_copy(self) -> bool:
        return any(self._path.parent.glob(f"{_FILE_NAME}.damaged-*"))

    def save(self, state: SavedState) -> None:
        """On disk when this returns. A crash at any point leaves the old state or the new one. Raises EdgeError."""
        try:
            try:
                _read(self._path)
            except _Damaged:
                self._keep_damaged()
            replace_files([self._path, self._copy], _encode(state))
        except _Untouchable as error:
            raise EdgeError(f"the change cannot be saved: {_FILE_NAME} in --state-dir {error}") from None
        except OSError as error:
            raise cannot_save(error) from None

    def _set_aside(self, replacement: SavedState | None) -> str:
        try:
            if replacement is None:
                return self._path.rename(self._next_aside()).name
            name = self._keep_damaged()
            replace_files([self._path], _encode(replacement))
        except OSError as error:
            raise _Untouchable(f"is damaged and cannot be moved aside ({error.strerror})") from None
        return name

    def _keep_damaged(self) -> str:
        """Copies it. Were it moved, a crash before its replacement would look like an operator's deletion."""
        aside = self._next_aside()
        replace_files([aside], self._path.read_bytes())
        return aside.name

    def _next_aside(self) -> Path:
        names = (self._path.with_name(f"{_FILE_NAME}.damaged-{number}") for number in itertools.count(1))
        return next(name for name in names if not os.path.lexists(name))


def _encode(state: SavedState) -> bytes:
    return msgspec.json.format(msgspec.json.encode(state)) + b"\n"


def _read(path: Path) -> SavedState | None:
    """None if there is no such file."""
    try:
        fields = json.loads(path.read_bytes())
        written = msgspec.convert(fields, _Header).format
        if written > FORMAT:
            raise _Untouchable(f"was written by a newer Edge (format {written}; this one reads {FORMAT})")
        state = structs.replace(msgspec.convert(fields, SavedState), format=FORMAT)
        _encode(state)  # json lets half of a surrogate pair through, which could never be saved again.
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise _Untouchable(f"cannot be read ({error.strerror})") from None
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise _Damaged(error) from None
    return state


def replace_files(paths: Sequence[Path], content: bytes) -> None:
    """Gives files of one folder this content. All are written before any is renamed, so a full disk changes none."""
    folder = paths[0].parent
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    partials = []
    try:
        for _ in paths:
            descriptor, partial = tempfile.mkstemp(dir=folder, prefix=PARTIAL_PREFIX)
            partials.append(partial)
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
        # The first file decides, so it goes last: an error on the way leaves it as it was.
        for partial, path in zip(partials, reversed(paths), strict=True):
            os.replace(partial, path)
    except OSError:
        for partial in partials:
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
