"""The trace settings in effect: the server's, and those that single models have in their place."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from edge.core.errors import BadRequest, Unsupported, quoted
from edge.telemetry.tracing.config import Sampling, TraceConfig, check_sampling, parse_setting


class Allowance:
    """What is left of a `trace_count`. Models that do not set their own share the server's."""

    def __init__(self, count: int) -> None:
        self.left = count


class Rule:
    """One Sampling at work. Compiled, because every request is counted off here."""

    def __init__(self, sampling: Sampling, allowance: Allowance) -> None:
        self.sampling = sampling
        self.allowance = allowance
        self.is_on = bool(sampling.trace_level)
        self._rate = self._until_next = sampling.trace_rate

    def is_due(self) -> bool:
        """Counts a request, and says whether it is the one in `trace_rate`."""
        self._until_next -= 1
        if self._until_next > 0 or not self._rate:
            return False
        self._until_next += self._rate
        return True


class Rules:
    def __init__(self, config: TraceConfig) -> None:
        self._config = config
        self._default = Rule(config.sampling, Allowance(config.sampling.trace_count))
        self._by_model: dict[str, Rule] = {}
        #: By model, the fields that it has set.
        self._own: dict[str, dict[str, Any]] = {}
        #: Some model is traced.
        self.is_on = self._default.is_on

    def of(self, model: str) -> Rule:
        return self._by_model.get(model, self._default)

    def show(self, model: str) -> dict[str, str | list[str]]:
        """As the routes give them. An empty name is the server."""
        rule, config = self.of(model), self._config
        shown: dict[str, str | list[str]] = {
            "trace_level": list(rule.sampling.trace_level) or ["OFF"],
            "trace_rate": str(round(rule.sampling.trace_rate)),
            "trace_count": str(rule.allowance.left),
        }
        if config.mode == "triton":
            shown |= {"log_frequency": str(rule.sampling.log_frequency), "trace_file": config.file}
        return shown | {"trace_mode": config.mode}

    def change(self, model: str, given: Mapping[str, Sequence[str]]) -> None:
        """A key with no values goes back to the server's setting. Raises EdgeError, and then changes nothing."""
        changes = {name: parse_setting(name, values) for name, values in _changeable(given).items() if values}
        default, own = self._default.sampling, dict(self._own)
        if model:
            own[model] = {name: value for name, value in own.get(model, {}).items() if name not in given} | changes
        else:
            default = structs.replace(default, **changes)
        samplings = {name: structs.replace(default, **fields) for name, fields in own.items() if fields}
        for sampling in (default, *samplings.values()):
            check_sampling(self._config, sampling)

        def allowance(name: str, sampling: Sampling) -> Allowance:
            if name == model and "trace_count" in changes:
                return Allowance(sampling.trace_count)
            return (self.of(name) if "trace_count" in own.get(name, ()) else self._default).allowance

        self._default = Rule(default, allowance("", default))
        self._by_model = {name: Rule(sampling, allowance(name, sampling)) for name, sampling in samplings.items()}
        self._own = {name: own[name] for name in samplings}
        self.is_on = any(rule.is_on for rule in (self._default, *self._by_model.values()))


def _changeable(given: Mapping[str, Sequence[str]]) -> dict[str, Sequence[str]]:
    for name, values in given.items():
        if name == "trace_file" and values:
            raise Unsupported("trace file location can not be updated through network protocol")
        if name not in (*Sampling.__struct_fields__, "trace_file", "trace_mode"):
            raise BadRequest(f"unknown trace setting {quoted(name)}; expected {', '.join(Sampling.__struct_fields__)}")
    return {name: values for name, values in given.items() if name in Sampling.__struct_fields__}
