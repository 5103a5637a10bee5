"""The table of a rollout's stages: redrawn on a terminal, and else printed a line at a time."""

import contextlib
import sys
from collections.abc import Iterator
from time import monotonic

from rich.console import Console
from rich.live import Live

from edge.tools.rollout.judge import Tally
from edge.tools.terminal import plain, show, table

_PLAIN_EVERY_S = 10.0
_NUMBERS = ("time", "calls", "failed", "differing", "ms a call", "before")


class Display:
    def __init__(self, live: Live | None) -> None:
        self._live = live
        self._rows: dict[str, tuple[str, ...]] = {}
        self._printed = monotonic()

    def update(self, stage: str, state: str, elapsed_s: float, new: Tally, old: Tally) -> None:
        differing = str(new.differing) if stage == "shadow" else "-"
        numbers = (f"{elapsed_s:.0f} s", str(new.calls), str(new.failed), differing)
        self._rows[stage] = row = (state, *numbers, f"{new.mean_ms:.2f}", f"{old.mean_ms:.2f}")
        if self._live:
            drawn = table(("stage", "state"), _NUMBERS)
            for name, cells in self._rows.items():
                drawn.add_row(*map(plain, (name, *cells)))
            self._live.update(drawn, refresh=True)
        elif state != "running" or monotonic() - self._printed >= _PLAIN_EVERY_S:
            self._printed = monotonic()
            figures = ", ".join(f"{name} {cell}" for name, cell in zip(_NUMBERS, row[1:], strict=True) if cell != "-")
            show(plain(f"{stage}: {state}; {figures}"))


@contextlib.contextmanager
def displaying() -> Iterator[Display]:
    with Live(console=Console(), auto_refresh=False) if sys.stdout.isatty() else contextlib.nullcontext() as live:
        yield Display(live)
