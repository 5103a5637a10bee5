"""Makes the flags of `edge serve` from the fields of Settings."""

import math
from collections.abc import Iterator
from typing import Any

import rich_click as click
from msgspec import Struct, inspect

from edge.settings import Settings

_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)


class Flag(Struct, frozen=True):
    field: str
    #: The flag, then its other spellings.
    names: tuple[str, ...]
    kind: inspect.Type
    default: Any
    metavar: str
    description: str

    @property
    def variables(self) -> list[str]:
        return ["EDGE_" + name[2:].upper().replace("-", "_") for name in self.names]


def flags() -> Iterator[Flag]:
    info = inspect.type_info(Settings)
    assert isinstance(info, inspect.StructType)
    for field in info.fields:
        meta = field.type
        assert isinstance(meta, inspect.Metadata) and meta.extra and meta.extra_json_schema
        names = tuple(f"--{name}" for name in (field.name.replace("_", "-"), *meta.extra["aliases"]))
        yield Flag(
            field.name, names, meta.type, field.default, meta.extra["metavar"], meta.extra_json_schema["description"]
        )


def _boolean(text: str | bool) -> bool:
    try:
        return _BOOLEANS[str(text).strip().lower()]
    except KeyError:
        raise ValueError(f"{text!r} is not true/false, 1/0, yes/no or on/off") from None


class _Seconds(click.FloatRange):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        seconds = super().convert(value, param, ctx)
        return seconds if math.isfinite(seconds) else self.fail(f"{value!r} is not a number of seconds", param, ctx)


def _click_type(kind: inspect.Type) -> Any:
    match kind:
        case inspect.BoolType():
            return _boolean
        case inspect.IntType():
            return click.IntRange(kind.ge, kind.le)
        case inspect.FloatType():
            return _Seconds(kind.ge or 0, min_open=kind.gt is not None)
        case inspect.LiteralType():
            return click.Choice(kind.values, case_sensitive=False)
    return str


def options() -> list[click.Parameter]:
    return [
        click.RichOption(
            [flag.field, *flag.names],
            type=_click_type(flag.kind),
            multiple=isinstance(flag.kind, inspect.VarTupleType),
            envvar=flag.variables,
            metavar="[=BOOL]" if isinstance(flag.kind, inspect.BoolType) else flag.metavar or None,
            help=flag.description + (f" Default: {str(flag.default).lower()}." if flag.default else ""),
        )
        for flag in flags()
    ]


class FlagsCommand(click.RichCommand):
    """A boolean may be written `--flag`, `--no-flag`, `--flag=false` or, as for Triton, `--flag false`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        booleans = {name for flag in flags() if isinstance(flag.kind, inspect.BoolType) for name in flag.names}
        spelled_out = []
        for argument, following in zip(args, [*args[1:], ""], strict=False):
            if argument in booleans and following.lower() not in _BOOLEANS:
                argument += "=true"
            elif argument.startswith("--no-") and f"--{argument[5:]}" in booleans:
                argument = f"--{argument[5:]}=false"
            spelled_out.append(argument)
        return super().parse_args(ctx, spelled_out)
