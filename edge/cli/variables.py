"""Finds misspelt `EDGE_*` variables. Ignoring one can leave a server open, or its payloads unsent."""

import re
from collections.abc import Mapping
from difflib import get_close_matches

from edge.cli.flags import flags
from edge.core.errors import StartupError, quoted

#: Read by `edge status` and `edge replay`.
_CLIENT_VARIABLES = ("EDGE_URL", "EDGE_CA_CERT")
#: Kubernetes sets these for a Service called `edge` or `edge-something`. `EDGE_SOMETHING_PORT` is told by its value.
_SERVICE_NAME = re.compile(r"EDGE_(PORT|SERVICE_.*|(.*_)?(SERVICE_(HOST|PORT)|PORT_[0-9]+_(TCP|UDP|SCTP))(_.*)?)")
_SERVICE_VALUE = re.compile(r"(tcp|udp|sctp)://")
_LEAST_LIKENESS = 0.82
#: Other words for those in the names of keys and certificates. A name with any further word may be another program's.
_SYNONYMS = {
    "TLS": "TLS SSL HTTPS PRIVATE",
    "CERT": "CERTIFICATE CERT CRT PEM CHAIN",
    "ADMIN": "ADMINISTRATOR ADMIN MANAGEMENT MASTER",
    "KEY": "KEY TOKEN SECRET PASSWORD PASSWD PASS CREDENTIAL",
    "FILE": "FILENAME FILE PATH",
    "API": "API AUTHORIZATION AUTHENTICATION AUTH ACCESS BEARER INFERENCE SERVER HTTP GRPC",
}
_WORD = re.compile("|".join(f"(?P<{word}>{others.replace(' ', '|')})" for word, others in _SYNONYMS.items()))


def check_variables(environment: Mapping[str, str]) -> None:
    """Raises StartupError for each near miss. Other programs use the prefix too, so any other name is left alone."""
    known = [*(variable for flag in flags() for variable in flag.variables), *_CLIENT_VARIABLES]
    by_letters = {_letters(variable): variable for variable in known}
    problems = []
    for name, value in sorted(environment.items()):
        is_service = _SERVICE_NAME.fullmatch(name) or (name.endswith("_PORT") and _SERVICE_VALUE.match(value))
        if name in known or is_service or not re.match(r"(?i)EDGE[\W_]", name):
            continue
        letters = _letters(name)
        # Two swapped letters make a short name too unlike its own.
        swapped = [each for each in by_letters if sorted(each) == sorted(letters)]
        if meant := _credential(letters) or get_close_matches(letters, by_letters, 1, _LEAST_LIKENESS) or swapped:
            problems.append(f"the variable {quoted(name)} is not one of Edge's; did you mean {by_letters[meant[0]]}?")
    if problems:
        raise StartupError(" ".join(problems))


def _credential(letters: str) -> list[str]:
    """The letters of the variable that a name means, if it is a key's or a certificate's in other words."""
    words = {found.lastgroup for found in _WORD.finditer(letters)}
    if _WORD.sub("", letters).strip("S") or not (words & {"KEY", "CERT"} or "AUTH" in letters):
        return []
    if words & {"TLS", "CERT"}:
        return ["TLSKEY" if "KEY" in words else "TLSCERT"]
    return [("ADMINKEY" if "ADMIN" in words else "APIKEY") + "FILE" * ("FILE" in words)]


def _letters(name: str) -> str:
    return re.sub("[^A-Z0-9]", "", name.upper()).removeprefix("EDGE")
