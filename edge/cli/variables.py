"""Finds misspelt `EDGE_*` variables. Ignoring one can leave a server open, or its payloads unsent."""

import re
from collections.abc import Mapping
from difflib import get_close_matches

from edge.cli.flags import flags
from edge.errors import StartupError, quoted

#: Read by `edge status` and `edge replay`.
_CLIENT_VARIABLES = ("EDGE_URL", "EDGE_CA_CERT")
#: Kubernetes sets these for a Service called `edge` or `edge-something`. `EDGE_SOMETHING_PORT` is told by its value.
_SERVICE_NAME = re.compile(r"EDGE_(PORT|SERVICE_.*|(.*_)?(SERVICE_(HOST|PORT)|PORT_[0-9]+_(TCP|UDP|SCTP))(_.*)?)")
_SERVICE_VALUE = re.compile(r"(tcp|udp|sctp)://")
_LEAST_LIKENESS = 0.82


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
        if meant := get_close_matches(letters, by_letters, 1, _LEAST_LIKENESS) or swapped:
            problems.append(f"the variable {quoted(name)} is not one of Edge's; did you mean {by_letters[meant[0]]}?")
    if problems:
        raise StartupError(" ".join(problems))


def _letters(name: str) -> str:
    return re.sub("[^A-Z0-9]", "", name.upper()).removeprefix("EDGE")
