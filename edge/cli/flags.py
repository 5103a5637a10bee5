"""Makes the flags of `edge serve` from the fields of Settings."""

import math
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import rich_click as click
from msgspec import Struct, inspect

from edge.core.settings import BOOLEANS, Settings

#: What to do about flags of Triton and TorchServe that Edge lacks, and their patterns.
_ADVICE = {
    "use --log-level and --access-log": "log-verbose log-info log-warning log-error log-config",
    "redirect standard error": "log-file",
    "leave out; a model that cannot load never stops the others": "exit-on-error",
    "leave out; what a config omits is read from the graph": "strict-model-config disable-auto-complete-config",
    "use --cache-config local,size=BYTES": "response-cache-byte-size cache-directory",
    "use --tls-cert and --tls-key": "grpc-use-ssl grpc-server-cert grpc-server-key",
    "use --api-key and --admin-key": "http-restricted-api grpc-restricted-protocol",
    "set threads and batch size in each model's config": "backend-config",
    "leave out; there is nothing to set": (
        "allow-http allow-?pu-metrics metrics-interval-ms metrics-config backend-directory *-thread-count "
        "model-load-retry-count grpc-keepalive-* *-memory-pool-byte-size"
    ),
    "not supported; leave out": (
        "grpc-use-ssl-mutual grpc-root-cert model-config-name reuse-*-port grpc-max-connection-age* "
        "grpc-infer-response-compression-level *-header-forward-pattern "
        "rate-limit model-namespacing model-load-gpu-limit allow-sagemaker allow-vertex-ai workflow-store plugins-path"
    ),
    "leave out; Edge runs in the foreground": "start foreground",
    "send SIGTERM": "stop",
    "use --enable-model-api with --load-model NAME, or leave out to load all": "models",
    "use --no-config-snapshots": "ncs",
    "leave out; no key is needed unless you set one": "disable-token-auth",
    "use flags or EDGE_* variables": "ts-config",
}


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
        return BOOLEANS[str(text).strip().lower()]
    except KeyError:
        raise ValueError(f"{text!r} is not true/false, 1/0, yes/no or on/off") from None


class _Seconds(click.FloatRange):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        seconds = super().convert(value, param, ctx)
        return seconds if math.isfinite(seconds) else self.fail(f"{value!r} is not a number of seconds", param, ctx)


def _address(text: str) -> str:
    """An IPv6 address may come in brackets, as it is written in a URL."""
    return text[1:-1] if text.startswith("[") and text.endswith("]") and ":" in text else text


def _click_type(flag: Flag) -> Any:
    match kind := flag.kind:
        case inspect.BoolType():
            return _boolean
        case inspect.IntType():
            return click.IntRange(kind.ge, kind.le)
        case inspect.FloatType():
            return _Seconds(kind.ge or 0, min_open=kind.gt is not None)
        case inspect.LiteralType():
            return click.Choice(kind.values, case_sensitive=False)
    return _address if flag.metavar == "ADDRESS" else str


def options() -> list[click.Parameter]:
    return [
        click.RichOption(
            [flag.field, *flag.names],
            type=_click_type(flag),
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
            if argument in booleans and following.lower() not in BOOLEANS:
                argument += "=true"
            elif argument.startswith("--no-") and f"--{argument[5:]}" in booleans:
                argument = f"--{argument[5:]}=false"
            spelled_out.append(argument)
        try:
            return super().parse_args(ctx, spelled_out)
        except click.NoSuchOption as error:
            if not _advice([error.option_name]):
                raise
            raise click.UsageError(f"Edge lacks these flags of Triton or TorchServe. {_advice(args)}") from None


def _advice(args: list[str]) -> str:
    """For all such flags at once, so that a script is mended in one go."""
    names = dict.fromkeys(argument.partition("=")[0] for argument in args)
    sentences = []
    for advice, patterns in _ADVICE.items():
        if found := [name for name in names if any(fnmatchcase(name, f"--{each}") for each in patterns.split())]:
            sentences.append(f"{', '.join(found)}: {advice}.")
    return " ".join(sentences)
