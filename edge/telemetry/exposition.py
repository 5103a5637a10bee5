"""Prometheus's text format. prometheus-client cannot write a counter whose name does not end in `_total`."""

from collections.abc import Collection, Iterable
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
        lines = self._lines.get(family.name)
        if lines is None:
            if self._wanted and family.name not in self._wanted and family.name + suffix not in self._wanted:
                return
            header = f"# HELP {family.name} {family.help}\n# TYPE {family.name} {family.kind}\n"
            lines = self._lines[family.name] = [header]
        if not self._wanted or family.name in self._wanted or family.name + suffix in self._wanted:
            lines.append(f"{family.name}{suffix}{{{labelled}}} {value}\n" if labelled else f"{family.name} {value}\n")

    def add_histogram(
        self, family: Family, labelled: str, bounds: Iterable[float], counts: Iterable[int], total: float
    ) -> None:
        """`counts` are not cumulative, and have one more entry than `bounds`."""
        so_far = 0
        for bound, count in zip((*map(float, bounds), "+Inf"), counts, strict=True):
            so_far += count
            self.add(family, f'{labelled},le="{bound}"', so_far, "_bucket")
        self.add(family, labelled, total, "_sum")
        self.add(family, labelled, so_far, "_count")

    def text(self) -> bytes:
        return "".join(map("".join, self._lines.values())).encode(errors="backslashreplace")
