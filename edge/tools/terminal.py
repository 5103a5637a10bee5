"""Text and tables for the commands' reports, drawn by rich."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from edge.host.logs import printable

# Wider than any row, so that a path or a message stays on one line for grep, and the terminal wraps it.
_UNBOUNDED_WIDTH = 1_000_000


def plain(text: str, style: str = "") -> Text:
    """Names and errors hold neither markup nor escape sequences after this."""
    return Text(printable(text), style)


def table(texts: Sequence[str], numbers: Sequence[str] = ()) -> Table:
    """With these headings: columns of text, and then right-aligned ones."""
    made = Table(box=None, pad_edge=False, header_style="dim", show_header=any(texts))
    for title in (*texts, *numbers):
        made.add_column(title, justify="right" if title in numbers else "left", overflow="fold")
    return made


def as_lines(empty: Table, rows: Iterable[Sequence[str]]) -> str:
    """The table with these rows as plain text, indented and never wrapped."""
    for row in rows:
        empty.add_row(*map(plain, row))
    lines = Console(width=_UNBOUNDED_WIDTH).render_lines(empty, pad=False)
    return "\n".join(f"  {''.join(segment.text for segment in line)}".rstrip() for line in lines)


def show(*parts: Text | str) -> None:
    """Prints them as one line, in colour on a terminal."""
    Console(soft_wrap=True).print(Text.assemble(*parts))
