"""What the benchmark commands share: their options, their order of turns, and how they end."""

import argparse
import signal
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TypeVar

from bench.host import BUILD, BenchError, allow_many_sockets, require_tool, say

T = TypeVar("T")


def new_parser(module: str, description: str | None, *, rounds: int, seconds: int = 0) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {module}", description=description)
    parser.add_argument("--rounds", type=_positive, default=rounds, help=f"runs of each (default: {rounds})")
    if seconds:
        parser.add_argument("--seconds", type=_positive, default=seconds, help=f"length of a run (default: {seconds})")
    parser.add_argument("--output", type=Path, default=BUILD / "results", help="default: build/bench/results")
    return parser


def add_filter(parser: argparse.ArgumentParser, flag: str, names: Collection[str]) -> None:
    def parse(text: str) -> list[str]:
        chosen = text.split(",")
        if unknown := [name for name in chosen if name not in names]:
            raise argparse.ArgumentTypeError(f"got {unknown[0]!r}, expected some of {', '.join(names)}")
        return [name for name in names if name in chosen]

    parser.add_argument(flag, type=parse, default=list(names), metavar="A,B", help=f"some of: {', '.join(names)}")


def in_turn(items: Sequence[T], round_index: int) -> Sequence[T]:
    """Every other round runs backwards, so that a drift in the machine's speed favours nobody."""
    return items[::-1] if round_index % 2 else items


@contextmanager
def noting_failure(failures: list[str], what: str) -> Iterator[None]:
    """An invalid run gives no figure, and does not cost the others theirs."""
    try:
        yield
    except BenchError as error:
        failures.append(f"{what}: {error}")
        say(f"INVALID {failures[-1]}")


def run_command(main: Callable[[], list[str]], tools: Sequence[str] = ("wrk",)) -> NoReturn:
    """`main` returns its invalid runs, which fail the command. A missed target does not."""
    # Servers run in sessions of their own, so only unwinding stops them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        for tool in tools:
            require_tool(tool)
        allow_many_sockets()
        failures = main()
    except BenchError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(f"Invalid runs: {len(failures)}" if failures else 0)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a whole number above 0")
    return int(text)
