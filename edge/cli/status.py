"""`edge status`: shows a running server's state in the terminal."""

from typing import Any

import rich_click as click

from edge.cli.server_options import server_options
from edge.tools.client import Client
from edge.tools.status import show_status

_TIMEOUT_S = 10


@click.command()
@server_options
@click.option("--watch", is_flag=True, help="Refresh every second, with rates, until interrupted.")
@click.option("--json", "as_json", is_flag=True, help="Print the status route's JSON: a line for each reading.")
def command(watch: bool, as_json: bool, **server: Any) -> None:
    """Show a running server's models and workers.

    The exit status is 0 whenever the server answers, ready or not.
    """
    show_status(Client(_TIMEOUT_S, **server), watch=watch, as_json=as_json)
