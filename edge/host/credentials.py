"""The keys and the certificate in force, and their renewal when their files change or on SIGHUP."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal

from edge.core.errors import StartupError
from edge.core.settings import Settings
from edge.host.certificate import Certificate, as_date, load_certificate
from edge.host.keys import KeyFile, KeyKind, Keys
from edge.host.logs import log

Credential = Literal["api_key", "admin_key", "certificate"]
#: Files are read once two looks in a row have found them the same, so that one that is being written is not.
_LOOK_EVERY_S = 0.5
_Stamp = tuple[tuple[int, ...], ...]


class Credentials:
    """Raises StartupError if the certificate cannot be used. After that, a bad file only ever keeps what there is."""

    def __init__(self, settings: Settings) -> None:
        self.keys = Keys(settings.api_key.split(), settings.admin_key.split())
        given: dict[Credential, tuple[str, ...]] = {
            "api_key": (settings.api_key_file,),
            "admin_key": (settings.admin_key_file,),
            "certificate": (settings.tls_cert, settings.tls_key),
        }
        # A pipe, as from `<(command)`, can be read only once.
        self._files = {name: paths for name, paths in given.items() if all(map(os.path.isfile, paths))}
        self._key_files = {
            name: KeyFile(_kind(name), paths[0]) for name, paths in self._files.items() if name != "certificate"
        }
        for file in self._key_files.values():
            # So that it knows how the file ends, should a key be appended before the first look.
            with suppress(StartupError):
                file.read(self.keys.secrets)
        #: For each that follows files: why those are not in force, or "".
        self.problems = dict.fromkeys(self._files, "")
        # The keys were read before this, so the first look reads them again.
        self._read_stamps: dict[Credential, _Stamp] = {"certificate": _stamp(given["certificate"])}
        self.certificate = load_certificate(*given["certificate"]) if settings.tls_cert else None
        self._asked = asyncio.Event()

    @property
    def certificate_expiry(self) -> float | None:
        """In Unix time."""
        until = self.certificate.valid_until if self.certificate else math.inf
        return until if math.isfinite(until) else None

    def read_now(self) -> None:
        """For SIGHUP: whoever sends it has finished writing."""
        if self._files:
            log.info("SIGHUP: reading the files of keys and certificates again")
        else:
            log.warning("SIGHUP is ignored: no key or certificate comes from a file")
        self._asked.set()

    async def follow(self, use_certificate: Callable[[Certificate], None]) -> None:
        """Runs until it is cancelled, unless there are no files."""
        if self.certificate and (reason := self.certificate.why_invalid(time.time())):
            log.warning("callers will refuse the certificate: %s", reason)
        previous: dict[Credential, _Stamp] = {}
        while self._files:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _LOOK_EVERY_S)
            is_asked = self._asked.is_set()
            self._asked.clear()
            stamps = await asyncio.to_thread(lambda: {name: _stamp(paths) for name, paths in self._files.items()})
            for name, stamp in stamps.items():
                # A certificate that is not valid yet becomes so with no change to its file.
                is_due = stamp != self._read_stamps.get(name) or self.problems[name]
                if is_asked or (is_due and stamp == previous.get(name)):
                    await self._renew(name, stamp, use_certificate, is_asked)
            previous = stamps

    async def _renew(
        self, name: Credential, stamp: _Stamp, use_certificate: Callable[[Certificate], None], is_asked: bool
    ) -> None:
        paths, kind, problem = self._files[name], _kind(name), ""
        found: Certificate | Sequence[str] = ()
        try:
            if name == "certificate":
                found = await asyncio.to_thread(self._load_usable_certificate, *paths)
            else:
                found = await asyncio.to_thread(self._key_files[name].read, frozenset(self.keys.secrets))
        except StartupError as error:
            problem = str(error)
        if await asyncio.to_thread(_stamp, paths) != stamp:
            return
        if problem:
            if is_asked or problem != self.problems[name]:
                log.error("%s; the %s in use stays", problem, "certificate" if name == "certificate" else "set of keys")
        elif isinstance(found, Certificate):
            self.certificate = found
            use_certificate(found)
            log.info("the certificate is read again, and is valid until %s", as_date(found.valid_until))
        elif self.keys.replace(kind, found) or is_asked or self.problems[name]:
            log.info("the %s keys are read again: %d in force", kind, len(set(found)))
        self.problems[name], self._read_stamps[name] = problem, stamp

    def _load_usable_certificate(self, chain_path: str, key_path: str) -> Certificate:
        """One that callers would refuse does not replace one that they take."""
        certificate, now = load_certificate(chain_path, key_path), time.time()
        if (reason := certificate.why_invalid(now)) and self.certificate and not self.certificate.why_invalid(now):
            raise StartupError(f"cannot use --tls-cert {chain_path}: {reason}")
        return certificate


def _kind(name: Credential) -> KeyKind:
    return "api" if name == "api_key" else "admin"


def _stamp(paths: Sequence[str]) -> _Stamp:
    """Changes when a file is written, or when its path comes to lead to another."""
    stamps: list[tuple[int, ...]] = []
    for path in paths:
        try:
            status = os.stat(path)
            stamps.append((status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except OSError as error:
            stamps.append((error.errno or 0,))
    return tuple(stamps)
