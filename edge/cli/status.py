"""`edge status`: shows a running server's state in the terminal."""

import contextlib
import time
from functools import partial

import msgspec
import rich_click as click
from rich.console import Console
from rich.live import Live

from edge.core.errors import StartupError
from edge.telemetry.status import ServerStatus
from edge.tools.client import Client, NoAnswer, server_options
from edge.tools.status_view import plain, render

_TIMEOUT_S = 10
_WATCH_EVERY_S = 1


@click.command()
@server_options
@click.option("--watch", is_flag=True, help="Refresh every second, with rates, until interrupted.")
@click.option("--json", "as_json", is_flag=True, help="Print the status route's JSON: a line for each reading.")
def command(watch: bool, as_json: bool, **server: str) -> None:
    """Show a running server's models and workers.

    The exit status is 0 whenever the server answers, ready or not.
    """
    client = Client(_TIMEOUT_S, **server)
    if not watch:
        body, status = _read(client)
        click.echo(body) if as_json else Console().print(render(status, None))
        return
    with contextlib.suppress(KeyboardInterrupt):
        _watch(client, as_json)


def _watch(client: Client, as_json: bool) -> None:
    console, before = Console(), None
    # Anywhere but on a terminal, each reading follows the last.
    live = Live(console=console, auto_refresh=False) if console.is_terminal and not as_json else None
    show = partial(live.update, refresh=True) if live else console.print
    with live or contextlib.nullcontext():
        while True:
            try:
                body, status = _read(client)
            except NoAnswer as error:
                before = None
                show(plain(str(error), "red")) if live else click.echo(f"edge: {error}", err=True)
            else:
                click.echo(body) if as_json else show(render(status, before))
                before = status
            time.sleep(_WATCH_EVERY_S)


def _read(client: Client) -> tuple[bytes, ServerStatus]:
    reply, body = client.call("GET", "/status")
    try:
        return body, msgspec.json.decode(body, type=ServerStatus)
    except (msgspec.DecodeError, UnicodeError):
        if reply.status >= 500:
            raise NoAnswer(client.name, f"it gave {reply.status}") from None
        problem = f"{client.name} gave {reply.status} and no status; is that the server's --http-port?"
        raise StartupError(problem) from None
