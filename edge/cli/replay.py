"""`edge replay`: sends captured requests to a server and reports how the answers differ."""

import math
from pathlib import Path
from typing import Any

import rich_click as click

from edge.cli.server_options import server_options
from edge.core.errors import StartupError
from edge.host.logs import printable
from edge.tools.client import Client

# Longer than a model's default wait in the queue and its default run together.
_TIMEOUT_S = 200


class _CannotReplay(click.ClickException):
    exit_code = 2


def _finite(context: Any, parameter: Any, value: float) -> float:
    if not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number")
    return value


@click.command()
@click.argument("path", metavar="DIR", type=click.Path(exists=True, path_type=Path))
@server_options
@click.option("--model", default="", metavar="NAME", help="Ask this model, not the one that each call named.")
@click.option("--version", default="", metavar="VERSION", help="Ask this version, not the one that each call named.")
@click.option("--from-model", default="", metavar="NAME", help="Replay only the calls that were made to this model.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    default=1e-4,
    callback=_finite,
    metavar="T",
    help="A float may move by T * (1 + its size). Default: 0.0001.",
)
@click.option(
    "--max-differing",
    "max_differing_percent",
    type=click.FloatRange(0, 100),
    default=0.0,
    callback=_finite,
    metavar="PERCENT",
    help="How many of a model's calls may differ. Default: none.",
)
@click.option("--ignore-top-class", is_flag=True, help="For outputs that are not class scores, such as embeddings.")
@click.option("--concurrency", type=click.IntRange(1, 256), default=4, metavar="N", help="Calls at once. Default: 4.")
def command(path: Path, **given: Any) -> int:
    """Send captured requests to a server, and compare the answers.

    DIR is a folder written by --payload-processor file:///DIR, or one of its files. Exits with 0 if the answers hold, 1
    if they differ or a call now fails, and 2 if nothing could be compared.
    """
    # It imports numpy, which `edge --help` should not wait for.
    from edge.tools.replay import Plan, replay

    plan = Plan(**{name: given.pop(name) for name in Plan.__struct_fields__})
    try:
        return int(not replay(path, Client(_TIMEOUT_S, threads=plan.concurrency, **given), plan))
    except (StartupError, ValueError) as error:
        raise _CannotReplay(printable(str(error))) from None
