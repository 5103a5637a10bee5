"""What a check is given and what it returns."""

import msgspec

from bench.figures import Verdict


class Plan(msgspec.Struct, frozen=True):
    rounds: int
    seconds: int


class Finding(msgspec.Struct, frozen=True):
    title: str
    #: How it was measured, and any table, in Markdown.
    text: str
    verdicts: list[Verdict]
    #: Every round's figures, for the JSON file.
    rounds: object
