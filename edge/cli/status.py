"""`edge status`: shows a running server's state in the terminal."""

import contextlib
import http.client
import re
import ssl
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import rich_click as click
from rich.console import Console
from rich.live import Live

from edge.cli.status_view import plain, render
from edge.errors import StartupError
from edge.logs import printable
from edge.telemetry.status import ServerStatus

_TIMEOUT_S = 10
_WATCH_EVERY_S = 1


class _NoAnswer(StartupError):
    """The server may be restarting, so a watch goes on."""


@click.command()
@click.option("--url", metavar="URL", envvar="EDGE_URL", help="The server. Default: http://127.0.0.1:8000.")
@click.option("--api-key", metavar="KEY", envvar="EDGE_API_KEY", help="The server's API key.")
@click.option("--api-key-file", metavar="FILE", envvar="EDGE_API_KEY_FILE", help="A file that holds it.")
@click.option("--ca-cert", metavar="FILE", envvar="EDGE_CA_CERT", help="A PEM certificate to trust for https.")
@click.option("--watch", is_flag=True, help="Refresh every second, with rates, until interrupted.")
@click.option("--json", "as_json", is_flag=True, help="Print the status route's JSON: a line for each reading.")
def command(
    url: str | None, api_key: str | None, api_key_file: str | None, ca_cert: str | None, watch: bool, as_json: bool
) -> None:
    """Show a running server's models and workers.

    The exit status is 0 whenever the server answers, ready or not.
    """
    read = partial(
        _read, url or "http://127.0.0.1:8000", _key(api_key, api_key_file), _trust(ca_cert) if ca_cert else None
    )
    if not watch:
        body, status = read()
        click.echo(body) if as_json else Console().print(render(status, None))
        return
    with contextlib.suppress(KeyboardInterrupt):
        _watch(read, as_json)


def _watch(read: Callable[[], tuple[bytes, ServerStatus]], as_json: bool) -> None:
    console, before = Console(), None
    # Anywhere but on a terminal, each reading follows the last.
    live = Live(console=console, auto_refresh=False) if console.is_terminal and not as_json else None
    show = partial(live.update, refresh=True) if live else console.print
    with live or contextlib.nullcontext():
        while True:
            try:
                body, status = read()
            except _NoAnswer as error:
                before = None
                show(plain(str(error), "red")) if live else click.echo(f"edge: {error}", err=True)
            else:
                click.echo(body) if as_json else show(render(status, before))
                before = status
            time.sleep(_WATCH_EVERY_S)


def _key(key: str | None, path: str | None) -> str:
    if path and not key:
        try:
            key = Path(path).read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise StartupError(f"--api-key-file {path}: {error.strerror}") from None
    if not re.fullmatch(r"[\x21-\x7e]*", key or ""):
        raise StartupError("the API key holds more than printable ASCII with no spaces")
    return key or ""


def _trust(path: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=path)
    except OSError as error:
        raise StartupError(f"--ca-cert {path}: {error.strerror}") from None


def _read(url: str, key: str, tls: ssl.SSLContext | None) -> tuple[bytes, ServerStatus]:
    """Follows no redirect and uses no proxy, so the key goes only where the operator said."""
    kinds: dict[str, Callable[..., http.client.HTTPConnection]] = {
        "http": http.client.HTTPConnection,
        "https": partial(http.client.HTTPSConnection, context=tls),
    }
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in kinds or not parts.hostname or parts.port == 0:
            raise ValueError
        with contextlib.closing(kinds[parts.scheme](parts.netloc, timeout=_TIMEOUT_S)) as connection:
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            connection.request("GET", f"{parts.path.rstrip('/')}/status", headers=headers)
            response = connection.getresponse()
            body = response.read()
    except ssl.SSLCertVerificationError as error:
        raise StartupError(f"{url} is not trusted ({error.verify_message}); see --ca-cert") from None
    except OSError as error:
        raise _NoAnswer(f"no answer from {url}: {error.strerror or error}") from None
    except (ValueError, http.client.InvalidURL):
        raise StartupError(f"--url {printable(url)}: expected http://HOST:PORT or https://HOST:PORT") from None
    except http.client.HTTPException:
        raise _NoAnswer(f"no HTTP answer from {url}; is that the server's --http-port?") from None
    if response.status == 401:
        raise StartupError(f"{url} refused the key" if key else f"{url} needs a key: give --api-key or EDGE_API_KEY")
    try:
        return body, msgspec.json.decode(body, type=ServerStatus)
    except (msgspec.DecodeError, UnicodeError):
        problem = _NoAnswer if response.status >= 500 else StartupError
        raise problem(f"{url} gave {response.status} and no status; is that the server's --http-port?") from None
