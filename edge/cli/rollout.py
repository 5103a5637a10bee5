"""`edge rollout`: moves a running model's traffic to another version, and back if that does badly."""

import math
import signal
from collections.abc import Callable
from typing import Any, TypeVar

import rich_click as click

from edge.cli.server_options import server_options
from edge.core.errors import StartupError
from edge.host.keys import read_key_file
from edge.host.logs import printable
from edge.tools.client import Client

_Command = TypeVar("_Command", bound=Callable[..., Any])
_CALL_TIMEOUT_S = 30
# A version may have to be loaded first.
_LOAD_TIMEOUT_S = 2000


class _Undecided(click.ClickException):
    exit_code = 2


class _Number(click.FloatRange):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not a finite number", param, ctx)


def _steps(context: Any, parameter: Any, text: str) -> tuple[float, ...]:
    try:
        steps = [float(part.strip().removesuffix("%")) for part in text.split(",")]
    except ValueError:
        steps = []
    if not steps or steps != sorted(set(steps)) or not all(0 < step <= 100 for step in steps):
        raise click.BadParameter(f"expected rising percentages, such as 10,50,100, got {text!r}")
    return tuple(steps)


def _number(
    flag: str, name: str, metavar: str, default: float, text: str, **limits: float
) -> Callable[[_Command], _Command]:
    kind = _Number(**{"min": 0} | limits)  # type: ignore[arg-type]
    return click.option(flag, name, type=kind, default=default, metavar=metavar, help=f"{text} Default: {default:g}.")


@click.command()
@click.argument("model")
@click.argument("version")
@server_options
@click.option("--admin-key", default="", envvar="EDGE_ADMIN_KEY", metavar="KEY", help="Sent in place of the API key.")
@click.option("--admin-key-file", default="", envvar="EDGE_ADMIN_KEY_FILE", metavar="FILE", help="A file that has it.")
@click.option("--shadow/--no-shadow", default=True, help="Begin with copies of the traffic, and compare the answers.")
@click.option(
    "--steps",
    default="10,50,100",
    callback=_steps,
    metavar="PERCENTS",
    help="Its share at each later stage. Default: 10,50,100.",
)
@_number("--step-secs", "step_secs", "SECS", 60, "The least time in each stage.")
@click.option(
    "--min-calls",
    type=click.IntRange(1, 10**9),
    default=100,
    metavar="N",
    help="The fewest answers that it must give in each stage. Default: 100.",
)
@_number("--step-timeout-secs", "step_timeout_secs", "SECS", 3600, "How much longer a stage waits for those.")
@_number("--max-errors", "max_errors_percent", "PERCENT", 1, "How many more calls may fail than before.", max=100)
@_number("--max-slowdown", "max_slowdown", "TIMES", 2, "Its mean latency, against the old version's.", min=1)
@_number("--latency-slack-ms", "latency_slack_ms", "MS", 5, "It may always be slower by this much.")
@_number("--max-differing", "max_differing_percent", "PERCENT", 0, "How many answers may differ.", max=100)
@_number("--tolerance", "tolerance", "T", 1e-4, "A float may move by T * (1 + its size).", max=1e300)
@click.option("--ignore-top-class", is_flag=True, help="For outputs that are not class scores, such as embeddings.")
def command(model: str, version: str, admin_key: str, admin_key_file: str, **given: Any) -> int:
    """Try a version as a shadow and on growing shares of the traffic, then make it the default.

    The server needs --enable-model-api. Exits with 0 if the version is promoted, 1 if it passed a bound and was rolled
    back, 2 if it could not be judged, and 130 if interrupted. Only 0 leaves it any traffic.
    """
    from edge.tools.rollout.judge import Bounds
    from edge.tools.rollout.server import ServedModel
    from edge.tools.rollout.stages import Plan, roll_out

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    plan = Plan(**{name: given.pop(name) for name in Plan.__struct_fields__})
    bounds = Bounds(**{name: given.pop(name) for name in Bounds.__struct_fields__})
    try:
        if admin_key or admin_key_file:
            given["api_key"] = admin_key or read_key_file("admin", admin_key_file)[0]
        clients = (Client(timeout_s, key_kind="admin", **given) for timeout_s in (_CALL_TIMEOUT_S, _LOAD_TIMEOUT_S))
        return int(not roll_out(ServedModel(model, *clients), version, plan, bounds))
    except (StartupError, ValueError) as error:
        raise _Undecided(printable(str(error))) from None
