"""`edge bench`: measures a model under load on a server of its own, and recommends its settings."""

import math
import os
import signal
import sys
from pathlib import Path
from typing import Any

import msgspec
import rich_click as click

from edge.core.errors import StartupError
from edge.tools.tune.plot import as_svg
from edge.tools.tune.report import render
from edge.tools.tune.session import tune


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
    # So that the server is stopped and the temporary folder removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    result = tune(path, name, inputs, target_p99_ms, budget_secs)
    click.echo(msgspec.json.format(msgspec.json.encode(result)).decode() if as_json else f"\n{render(result)}")
    if svg is not None:
        try:
            Path(svg).write_text(as_svg(result), encoding="utf-8")
        except OSError as error:
            raise StartupError(f"--svg {svg}: {error.strerror}") from None


def _check_writable(file: str) -> None:
    """Before the minutes of measuring."""
    place = file if os.path.exists(file) else os.path.dirname(file) or "."
    if not file or os.path.isdir(file) or not os.access(place, os.W_OK):
        raise StartupError(f"--svg {file}: expected a file that can be written")
