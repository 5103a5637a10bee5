"""`edge serve`: checks what the operator asked for, then runs the server."""

import os
import signal
from typing import Any

import rich_click as click

from edge.cli.flags import FlagsCommand, options
from edge.cli.variables import check_variables
from edge.host import tuning
from edge.repository.sources.layout import resolve
from edge.tools.serve_settings import settle


@click.command(cls=FlagsCommand, params=options())
@click.argument("paths", metavar="[PATH]...", nargs=-1)
def command(paths: tuple[str, ...], **given: Any) -> None:
    """Serve models over HTTP and gRPC.

    A PATH is a repository, one model's folder, an .onnx, .ort or .mar file, or hf://owner/repo[/file]. With none, the
    examples are served. Every flag has a variable: --http-port is EDGE_HTTP_PORT. --no-FLAG turns a boolean off.
    """
    # Not SIG_IGN, which the programs that handlers start would inherit.
    signal.signal(signal.SIGHUP, lambda *_: None)
    check_variables(os.environ)
    tuning.before_starting()
    from edge.server.lifecycle import serve

    settings = settle(paths, {name: value for name, value in given.items() if value not in (None, ())})
    # A URI may hold a password, and handlers and other processors would inherit it.
    for variable in ("EDGE_PAYLOAD_PROCESSOR", "MM_PAYLOAD_PROCESSORS"):
        os.environ.pop(variable, None)
    serve(settings, lambda: resolve(*settings.model_repository))
