"""`edge replay`: sends captured requests to a server and reports how the answers differ."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich_click as click

from edge.core.errors import StartupError
from edge.host.logs import printable
from edge.tools.client import Client, server_options

if TYPE_CHECKING:
    from edge.tools.replay.run import Replay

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
    type=click.FloatRange(0, 100),
    default=0.0,
    callback=_finite,
    metavar="PERCENT",
    help="How many of a model's calls may differ. Default: none.",
)
@click.option("--ignore-top-class", is_flag=True, help="For outputs that are not class scores, such as embeddings.")
@click.option("--concurrency", type=click.IntRange(1, 256), default=4, metavar="N", help="Calls at once. Default: 4.")
@click.pass_context
def command(context: click.Context, /, path: Path, max_differing: float, **given: Any) -> None:
    """Send captured requests to a server, and compare the answers.

    DIR is a folder written by --payload-processor file:///DIR, or one of its files. Exits with 0 if the answers hold, 1
    if they differ or a call now fails, and 2 if nothing could be compared.
    """
    from edge.tools.replay.run import Plan, Replay
    from edge.tools.replay.source import Captures

    plan = Plan(
        checks_top_class=not given["ignore_top_class"],
        **{name: given[name] for name in ("from_model", "model", "version", "tolerance", "concurrency")},
    )
    try:
        captures = Captures(path)
        client = Client(_TIMEOUT_S, **{name: given[name] for name in ("url", "api_key", "api_key_file", "ca_cert")})
        replay = Replay(captures, client, plan)
        replay.run()
    except (StartupError, ValueError) as error:
        raise _CannotReplay(printable(str(error))) from None
    except OSError as error:
        raise _CannotReplay(f"{error.filename or path}: {error.strerror}") from None
    left_out = [
        f"{count} {what}"
        for count, what in ((replay.skipped, "calls that had failed"), (captures.damaged_lines, "damaged lines"))
        if count
    ]
    if not replay.summaries:
        to_model = f" to model {plan.from_model!r}" if plan.from_model else ""
        only = f", only {' and '.join(left_out)}" if left_out else ""
        raise _CannotReplay(f"{path} holds no answered call{to_model}{only}")
    context.exit(0 if _report(replay, max_differing, left_out) else 1)


def _report(replay: "Replay", max_differing: float, left_out: list[str]) -> bool:
    holds = True
    for title, summary in replay.summaries.items():
        holds &= not summary.failed and 100 * summary.differing <= max_differing * summary.calls
        click.secho(printable(title), bold=True)
        click.echo(f"  calls              {summary.calls}")
        click.echo(f"  differing          {summary.differing} ({summary.differing / summary.calls:.1%})")
        click.echo(f"  changed top class  {summary.changed_top_class}")
        click.echo(f"  largest error      {summary.largest_error:.3g}")
        click.echo(f"  now failing        {summary.failed}")
        for example in summary.examples:
            click.echo(f"    {printable(example)}")
    if left_out:
        click.echo(f"Left out: {' and '.join(left_out)}.")
    click.secho("The answers hold." if holds else "The answers differ.", fg="green" if holds else "red")
    return holds
