"""The flags with which a command names a running server."""

from collections.abc import Callable
from typing import Any, TypeVar

import rich_click as click

from edge.tools.client import DEFAULT_URL

_Command = TypeVar("_Command", bound=Callable[..., Any])


def server_options(command: _Command) -> _Command:
    """Their values are Client's keyword arguments."""
    for flag, metavar, default, text in (
        ("ca-cert", "FILE", "", "A PEM certificate to trust for https."),
        ("api-key-file", "FILE", "", "A file that holds it; of several, the first is sent."),
        ("api-key", "KEY", "", "The server's API key."),
        ("url", "URL", DEFAULT_URL, f"The server. Default: {DEFAULT_URL}."),
    ):
        variable = "EDGE_" + flag.upper().replace("-", "_")
        command = click.option(f"--{flag}", metavar=metavar, default=default, envvar=variable, help=text)(command)
    return command
