"""Streams the rows: one block is with the server while the next is read and the last is written."""

import io
import os
import queue
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from edge.core.errors import EdgeError, StartupError
from edge.tools.client import Client
from edge.tools.score.formats import open_format
from edge.tools.score.remote import Answer, RemoteModel
from edge.tools.score.whole_file import whole_file
from edge.tools.terminal import plain, show
from edge.wire.tables.csv_cells import decimal_mark
from edge.wire.tables.csv_table import Block

# A shorter wait is not worth a line.
_TELL_AFTER_S = 1.0


class Plan(Struct, frozen=True):
    model: str
    source: Path
    target: Path
    version: str
    batch_rows: int
    retry_for_s: float
    encoding: str
    decimal: str
    sparse: bool


def score(client: Client, plan: Plan) -> None:
    """Raises StartupError, and then has changed no file."""
    started = time.monotonic()
    try:
        with plan.source.open("rb") as source, _Display(source) as display:
            model = RemoteModel(client, plan.model, plan.version, plan.retry_for_s, display.on_wait)
            with whole_file(plan.target, os.fstat(source.fileno())) as target:
                try:
                    table, content_hash = model.describe()
                except EdgeError as error:
                    raise StartupError(f"{plan.model}: {error}") from None
                file = open_format(source, table, plan.encoding, decimal_mark(plan.decimal), is_sparse=plan.sparse)
                # An export with no batch axis takes one row at a time.
                is_fixed = any(each.spec.shape and each.spec.shape[0] == 1 for each in table.inputs)
                for block, answers in _answered(model, file.blocks(1 if is_fixed else plan.batch_rows)):
                    target.write(file.scored(block, answers))
                    display.advance(len(answers))
                if not display.rows:
                    raise StartupError(f"{plan.source} has no rows")
                if model.describe()[1] != content_hash:
                    raise StartupError(f"{plan.model} was replaced meanwhile, so two models answered; run it again")
    except EdgeError as error:
        raise StartupError(f"{plan.source}: {error}") from None
    except OSError as error:
        raise StartupError(f"{error.filename or plan.target}: {error.strerror or error}") from None
    show(plain(f"Scored {display.rows:,} rows in {time.monotonic() - started:.1f} s: {plan.target}"))


def _answered(model: RemoteModel, blocks: Iterator[Block]) -> Iterator[tuple[Block, list[Answer]]]:
    """In order, with one request at a time, so that other callers never find more than one ahead of them."""
    asked: queue.SimpleQueue[Block | None] = queue.SimpleQueue()
    answered: queue.SimpleQueue[tuple[Block, list[Answer]] | Exception] = queue.SimpleQueue()

    def ask() -> None:
        try:
            while block := asked.get():
                answered.put((block, model.answers(block.numbers, block.tensors)))
        except Exception as error:
            answered.put(error)

    def next_answered() -> tuple[Block, list[Answer]]:
        if isinstance(result := answered.get(), Exception):
            raise result
        return result

    # Unlike a pool's thread, this one does not keep Ctrl-C waiting for a reply.
    threading.Thread(target=ask, daemon=True).start()
    is_waiting = False
    try:
        for block in blocks:
            asked.put(block)
            if is_waiting:
                yield next_answered()
            is_waiting = True
        if is_waiting:
            yield next_answered()
    finally:
        asked.put(None)
        model.stop()


class _Display:
    """A progress bar on a terminal, and anywhere a line when the server keeps the run waiting."""

    def __init__(self, source: io.BufferedReader) -> None:
        self.rows = 0
        self._source = source
        self._waits_since: float | None = None
        self._has_told = False
        console = Console(stderr=True, soft_wrap=True)
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        self._bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self._bar.add_task("", total=os.fstat(source.fileno()).st_size or None)

    def __enter__(self) -> "_Display":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, rows: int) -> None:
        self.rows += rows
        position = self._source.tell() if self._source.seekable() else None
        self._bar.update(self._task, completed=position, description=f"{self.rows:,} rows")

    def on_wait(self, reason: str) -> None:
        if not reason:
            self._waits_since, self._has_told = None, False
        elif self._waits_since is None:
            self._waits_since = time.monotonic()
        elif not self._has_told and time.monotonic() - self._waits_since > _TELL_AFTER_S:
            self._has_told = True
            self._bar.console.print(plain(f"Waiting: {reason}", "yellow"))
