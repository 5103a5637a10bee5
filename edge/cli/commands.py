"""The `edge` command and its subcommands."""

import importlib
import io
import sys
from typing import Any

import rich_click as click

from edge import __version__
from edge.core.errors import StartupError

#: Each is `command` in the module of the same name, imported only when it is used.
_COMMANDS = ("serve", "check", "doctor", "status", "bench", "replay", "score", "rollout")


class _Commands(click.RichGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _COMMANDS:
            return None
        command = importlib.import_module(f"edge.cli.{cmd_name}").command
        command.name = cmd_name
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(__version__, message="edge %(version)s")
@click.pass_context
def _edge(context: click.Context) -> None:
    """An inference server for ONNX models."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def run() -> None:
    """A user's mistake is one line on standard error, which a service log keeps whole."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may hold letters that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(_edge(prog_name="edge", standalone_mode=False))
    except click.ClickException as error:
        click.echo(f"edge: {' '.join(error.format_message().split())}", err=True)
        sys.exit(error.exit_code)
    except StartupError as error:
        click.echo(f"edge: {error}", err=True)
        sys.exit(1)
    except click.Abort:
        sys.exit(130)
