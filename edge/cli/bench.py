"""`edge bench`: measures a model under load on a server of its own, and recommends its settings."""

import math
import os
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import rich_click as click

from edge.catalog.state_folder import StateFolder
from edge.core.errors import EdgeError, StartupError
from edge.host.logs import printable
from edge.repository.sources.layout import ModelSource, read_model, resolve
from edge.tools.tune.inputs import read_inputs
from edge.tools.tune.plot import as_svg
from edge.tools.tune.report import render
from edge.tools.tune.server import Subject
from edge.tools.tune.session import Session


class _Positive(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        number = super().convert(value, param, ctx)
        return self.fail(f"{value!r} is not a number", param, ctx) if math.isnan(number) else number


@click.command()
@click.argument("path", metavar="MODEL")
@click.option("--model", "name", metavar="NAME", help="Which one, where MODEL holds several.")
@click.option(
    "--input",
    "inputs",
    metavar="PATH",
    multiple=True,
    help="An infer request in JSON, a file for a model with a handler, or a folder of such. Repeatable. "
    "Default: the model's warmup.json, or made-up input.",
)
@click.option(
    "--target-p99-ms", metavar="MS", type=_Positive(0.001, 3.6e6), default=100, help="The latency target. Default: 100."
)
@click.option(
    "--budget-secs", metavar="SECS", type=_Positive(1, 86400), default=90, help="How long it may take. Default: 90."
)
@click.option("--svg", metavar="FILE", help="Also write the plot to this file.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(
    path: str,
    name: str | None,
    inputs: tuple[str, ...],
    target_p99_ms: float,
    budget_secs: float,
    svg: str | None,
    as_json: bool,
) -> None:
    """Measure a model, and recommend its model-config.yaml.

    MODEL is a PATH as for `edge serve`. It is served on a free loopback port and put under load, with its own settings
    and with others. Its files are only read. The exit status is 0 whenever it could be measured.
    """
    if svg is not None:
        _check_writable(svg)
    source = _choose(path, name)
    # So that the server is stopped and the temporary folder removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    with tempfile.TemporaryDirectory(prefix="edge-bench-", ignore_cleanup_errors=True) as scratch:
        try:
            *others, spec = read_model(source, unpack_dir=StateFolder(scratch, saves=False).unpack_dir)
            subject = Subject(path, spec, tuple(other.version for other in others), scratch)
            session = Session(subject, target_p99_ms, budget_secs, partial(click.echo, err=True))
            result = session.run(read_inputs(spec, inputs))
        except EdgeError as error:
            raise StartupError(f"{source.name}: {printable(str(error))}") from None
    click.echo(msgspec.json.format(msgspec.json.encode(result)).decode() if as_json else f"\n{render(result)}")
    if svg is not None:
        try:
            Path(svg).write_text(as_svg(result), encoding="utf-8")
        except OSError as error:
            raise StartupError(f"--svg {svg}: {error.strerror}") from None


def _choose(path: str, name: str | None) -> ModelSource:
    sources = {source.name: source for source in resolve(path)}
    if not sources:
        raise StartupError(f"{path}: it holds no model")
    names = ", ".join(list(sources)[:20])
    if name is None and len(sources) > 1:
        raise StartupError(f"{path} holds several models; choose one with --model: {names}")
    if name is not None and name not in sources:
        raise StartupError(f"--model {printable(name)}: there is no such model (found: {names})")
    return sources[name] if name else next(iter(sources.values()))


def _check_writable(file: str) -> None:
    """Before the minutes of measuring."""
    place = file if os.path.exists(file) else os.path.dirname(file) or "."
    if not file or os.path.isdir(file) or not os.access(place, os.W_OK):
        raise StartupError(f"--svg {file}: expected a file that can be written")
