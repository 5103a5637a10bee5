"""`edge score`: streams a table through a running server."""

import io
import signal
from pathlib import Path
from typing import Any

import rich_click as click

from edge.cli.server_options import server_options
from edge.core.errors import StartupError, quoted
from edge.host.logs import printable
from edge.tools.client import Client

# Longer than a model's default wait in the queue and its default run together.
_TIMEOUT_S = 450


def _text_encoding(context: Any, parameter: Any, name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name or "utf-8")
    except LookupError:
        raise click.BadParameter(f"{quoted(name)} is no encoding; try cp1252 or utf-16") from None
    return name


@click.command()
@click.argument("model")
@click.argument("source", metavar="IN", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("target", metavar="OUT", type=click.Path(readable=False, path_type=Path))
@server_options
@click.option("--version", default="", metavar="VERSION", help="Ask this version, not the default one.")
@click.option(
    "--batch-rows",
    type=click.IntRange(1, 65536),
    default=256,
    metavar="N",
    help="Rows in a request, behind one of which other callers may wait. Default: 256.",
)
@click.option(
    "--retry-for",
    "retry_for_s",
    type=click.IntRange(0),
    default=600,
    metavar="SECONDS",
    help="How long to wait for a server that is busy or restarting. Default: 600.",
)
@click.option("--encoding", default="", callback=_text_encoding, metavar="NAME", help="Of a CSV file. Default: UTF-8.")
@click.option(
    "--decimal", type=click.Choice(["point", "comma"]), help="The decimal mark, if the numbers leave it open."
)
@click.option("--sparse", is_flag=True, help="Records leave out their nulls, so a column may be in none of them.")
def command(**given: Any) -> None:
    """Score a CSV or NDJSON file on a running server, at low priority.

    OUT gets the rows of IN, in its format, with the answers beside them. It is written whole or not at all.
    """
    from edge.tools.score.run import Plan, score

    # These end it as Ctrl-C does, so that the unfinished file is removed. Under nohup, a hang-up stays ignored.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    given["decimal"] = given["decimal"] or ""
    plan = Plan(**{name: given.pop(name) for name in Plan.__struct_fields__})
    try:
        score(Client(_TIMEOUT_S, **given), plan)
    except StartupError as error:
        raise StartupError(printable(str(error))) from None
