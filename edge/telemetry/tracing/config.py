"""Reads `--trace-config` and the `OTEL_*` variables that decide what is traced. The SDK reads the others itself."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Literal

from msgspec import Struct, structs

from edge.core.errors import BadRequest, StartupError, quoted

_LEVELS = ("TIMESTAMPS", "TENSORS")
_SAMPLERS = ("always_on", "always_off", "traceidratio")
_SAMPLING_KEYS = {"rate": "trace_rate", "count": "trace_count", "triton,log-frequency": "log_frequency"}
#: Triton's keys that the SDK has a variable for.
_VARIABLES = {
    "opentelemetry,url": "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "opentelemetry,bsp_max_queue_size": "OTEL_BSP_MAX_QUEUE_SIZE",
    "opentelemetry,bsp_schedule_delay": "OTEL_BSP_SCHEDULE_DELAY",
    "opentelemetry,bsp_max_export_batch_size": "OTEL_BSP_MAX_EXPORT_BATCH_SIZE",
}
_KEYS = ("mode", "level", *_SAMPLING_KEYS, "triton,file", "opentelemetry,resource", *_VARIABLES)
_NO_SDK = "OpenTelemetry tracing needs an extra: pip install 'edge-infer[otel]'"


class Sampling(Struct, frozen=True):
    """The settings that the trace routes can change, under their names there."""

    #: Empty when tracing is off.
    trace_level: tuple[str, ...] = ()
    #: One request in this many is traced; 0 for none but those that bring a context.
    trace_rate: float = 1000
    #: How many more to take; -1 for no end.
    trace_count: int = -1
    #: Traces in each file; 0 for all in one.
    log_frequency: int = 0


class TraceConfig(Struct, frozen=True):
    mode: Literal["triton", "opentelemetry"] = "triton"
    sampling: Sampling = Sampling()
    #: A caller's `traceparent` says whether its request is traced. Otherwise it only says to which trace it belongs.
    follows_parent: bool = True
    file: str = ""
    #: For the SDK, over those of the environment.
    variables: dict[str, str] = {}
    resource: dict[str, str] = {}
    warnings: tuple[str, ...] = ()


def parse_setting(name: str, values: Sequence[str]) -> tuple[str, ...] | int:
    """One field of Sampling, from a flag or a route. Messages hold Triton's words."""
    if name == "trace_level":
        if unknown := [value for value in values if value not in ("OFF", *_LEVELS)]:
            raise BadRequest(f"invalid trace level {quoted(unknown[0])}; the levels are OFF, TIMESTAMPS and TENSORS")
        if "OFF" in values and len(values) > 1:
            raise BadRequest("Expect only one trace level 'OFF' is specified")
        return tuple(level for level in _LEVELS if level in values)
    least = -1 if name == "trace_count" else 0
    if len(values) != 1 or not re.fullmatch(r"-?[0-9]{1,10}", values[0]) or int(values[0]) < least:
        raise BadRequest(f"Unable to parse '{name}', got: {quoted(','.join(values))}; expected an integer from {least}")
    return int(values[0])


def check_sampling(config: TraceConfig, sampling: Sampling) -> None:
    if sampling.trace_level and config.mode == "triton":
        if not config.file:
            problem = "trace file name is not given; start the server with --trace-config triton,file=PATH"
            raise BadRequest(f"Attempting to set invalid trace setting: {problem}")
        if not sampling.trace_rate:
            raise BadRequest("Attempting to set invalid trace setting: sample rate must be non-zero")


def read_config(flags: Sequence[str], environment: Mapping[str, str]) -> TraceConfig:
    """Flags win, and a mistake in one raises StartupError. Variables may be meant for other programs, and only warn."""
    given: dict[str, list[str]] = {}
    for flag in flags:
        key, has_value, value = flag.partition("=")
        if key not in _KEYS or not has_value:
            raise StartupError(f"--trace-config {quoted(flag)}: expected KEY=VALUE, with one of {'; '.join(_KEYS)}")
        given.setdefault(key, []).append(value)
    variables = {name: value.strip() for name, value in environment.items() if name.startswith("OTEL_")}
    mode = given.get("mode", ["triton" if "triton,file" in given else ""])[-1]
    if mode not in ("", "triton", "opentelemetry"):
        raise StartupError(f"--trace-config mode={quoted(mode)}: expected triton or opentelemetry")
    config = TraceConfig() if mode == "triton" else _from_variables(variables)
    if mode == "opentelemetry":
        if not _has_sdk():
            raise StartupError(_NO_SDK)
        config = structs.replace(config, mode="opentelemetry")
    try:
        config = _with_flags(config, given)
        check_sampling(config, config.sampling)
    except BadRequest as error:
        raise StartupError(f"--trace-config: {error}") from None
    if config.mode == "opentelemetry" and variables.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return TraceConfig()
    return config


def _with_flags(config: TraceConfig, given: dict[str, list[str]]) -> TraceConfig:
    changes = {name: parse_setting(name, given[key][-1:]) for key, name in _SAMPLING_KEYS.items() if key in given}
    if "level" in given:
        changes["trace_level"] = parse_setting("trace_level", [level.upper() for level in given["level"]])
    attributes = [each.partition("=") for each in given.get("opentelemetry,resource", ())]
    if not all(key and equals for key, equals, _ in attributes):
        raise BadRequest("expected opentelemetry,resource=KEY=VALUE")
    variables = {name: given[key][-1] for key, name in _VARIABLES.items() if key in given}
    for key, name in _VARIABLES.items():
        if name in variables and "bsp_" in key and not re.fullmatch("[1-9][0-9]{0,8}", variables[name]):
            raise BadRequest(f"{key} is {quoted(variables[name])}; expected an integer from 1")
    if url := variables.get(_VARIABLES["opentelemetry,url"]):
        # Triton's own default has no scheme, and it speaks only HTTP.
        variables[_VARIABLES["opentelemetry,url"]] = url if "://" in url else f"http://{url}"
        variables["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = "http/protobuf"
    return structs.replace(
        config,
        sampling=structs.replace(config.sampling, **changes),
        file=_checked_file(given["triton,file"][-1]) if config.mode == "triton" and "triton,file" in given else "",
        variables=variables,
        resource={key: value for key, _, value in attributes},
    )


def _checked_file(given: str) -> str:
    path = os.path.abspath(os.path.expanduser(given))
    if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise BadRequest(f"the trace file {quoted(given, 200)} must be a plain file, since it is renamed when full")
    if not os.access(os.path.dirname(path), os.W_OK | os.X_OK):
        raise BadRequest(f"the folder of the trace file {quoted(given, 200)} is missing or cannot be written")
    return path


def _from_variables(variables: Mapping[str, str]) -> TraceConfig:
    exporter = variables.get("OTEL_TRACES_EXPORTER", "").lower()
    has_endpoint = any(variables.get(f"OTEL_EXPORTER_OTLP_{kind}ENDPOINT") for kind in ("", "TRACES_"))
    if exporter == "none" or not (exporter or has_endpoint):
        return TraceConfig()
    if exporter and "otlp" not in re.split(r"\s*,\s*", exporter):
        return TraceConfig(warnings=(f"OTEL_TRACES_EXPORTER is {quoted(exporter)}, and Edge exports only otlp",))
    if not _has_sdk():
        return TraceConfig(warnings=(f"the OTEL_* variables are ignored. {_NO_SDK}",))
    warnings, share = [], 1.0
    sampler = variables.get("OTEL_TRACES_SAMPLER", "").lower() or "parentbased_always_on"
    if sampler.removeprefix("parentbased_") not in _SAMPLERS:
        warnings.append(f"OTEL_TRACES_SAMPLER {quoted(sampler)} is not supported; parentbased_always_on is used")
        sampler = "parentbased_always_on"
    if sampler.endswith("always_off"):
        share = 0.0
    elif sampler.endswith("traceidratio") and (argument := variables.get("OTEL_TRACES_SAMPLER_ARG")):
        try:
            share = float(argument)
        except ValueError:
            share = math.nan
        if not 0 <= share <= 1:
            warnings.append(f"OTEL_TRACES_SAMPLER_ARG {quoted(argument)} is not a number from 0 to 1; 1 is used")
            share = 1.0
    sampling = Sampling(("TIMESTAMPS",), 1 / share if share > 1e-18 else 0)
    return TraceConfig("opentelemetry", sampling, sampler.startswith("parentbased_"), warnings=tuple(warnings))


def _has_sdk() -> bool:
    try:
        return all(find_spec(f"opentelemetry.{name}") for name in ("sdk", "exporter.otlp.proto.http"))
    except ImportError:
        return False
