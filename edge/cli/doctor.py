"""`edge doctor`: says what on this machine would keep Edge from serving well, and how to fix it."""

from typing import Any

import rich_click as click

from edge.cli.flags import FlagsCommand, options
from edge.core.settings import Settings
from edge.host.logs import printable
from edge.tools.doctor import examine

_PORT_FIELDS = ("host", "allow_grpc", "allow_metrics", "torchserve")
_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


def _port_options() -> list[click.Parameter]:
    return [each for each in options() if each.name in _PORT_FIELDS or str(each.name).endswith(("_port", "_address"))]


@click.command(cls=FlagsCommand, params=_port_options())
def command(**given: Any) -> int:
    """Check that this machine can serve.

    It looks at ONNX Runtime, the NVIDIA driver and libraries, cores, memory and the ports that `edge serve` would open
    with the same flags. The exit status is 1 if there is a fault.
    """
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    has_fault = False
    for finding in examine(settings):
        level = click.style(finding.level.ljust(8), fg=_COLOURS[finding.level], bold=True)
        click.echo(f"{level} {finding.subject:<13} {printable(finding.text)}")
        if finding.fix:
            click.echo(f"{'':<22} fix: {finding.fix}")
        has_fault |= finding.level == "fault"
    return int(has_fault)
