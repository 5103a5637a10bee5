"""Prometheus's text format. prometheus-client cannot write a counter whose name does not end in `_total`."""

from collections.abc import Collection, Iterable
from itertools import accumulate
from typing import Literal

from msgspec import Struct

CONTENT_TYPE = "text/plain; version=0.0.4"


class Family(Struct, frozen=True):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str


def labels(**values: object) -> str:
    """Two results may be joined with a comma."""
    return ",".join(f'{name}="{_escaped(str(value))}"' for name, value in values.items())


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


class Page:
    """Takes samples in any order, and writes them by family. With `wanted`, only the families of those names."""

    def __init__(self, wanted: Collection[str] = ()) -> None:
        self._wanted = frozenset(wanted)
        self._lines: dict[str, list[str]] = {}

    def add(self, family: Family, labelled: str, value: float, suffix: str = "") -> None:
        name = family.name
        if self._wanted and name not in self._wanted and name + suffix not in self._wanted:
            return
        if name not in self._lines:
            self._lines[name] = [f"# HELP {name} {family.help}\n# TYPE {name} {family.kind}\n"]
        self._lines[name].append(f"{name}{suffix}{{{labelled}}} {value}\n" if labelled else f"{name} {value}\n")

    def add_histogram(
        self, family: Family, labelled: str, bounds: Iterable[float], counts: Iterable[int], total: float
    ) -> None:
        """`counts` are not cumulative, and have one more entry than `bounds`."""
        for bound, so_far in zip((*map(float, bounds), "+Inf"), accumulate(counts), strict=True):
            self.add(family, f'{labelled},le="{bound}"', so_far, "_bucket")
        self.add(family, labelled, total, "_sum")
        self.add(family, labelled, so_far, "_count")

    def text(self) -> bytes:
        return "".join(map("".join, self._lines.values())).encode(errors="backslashreplace")
