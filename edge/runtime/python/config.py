"""`pb_utils.ModelConfig`, through which a model's `auto_complete_config` adds to its configuration."""

import json
from typing import Any

_TENSOR_KEYS = {"input": {"name", "data_type", "dims", "optional"}, "output": {"name", "data_type", "dims"}}


class ModelConfig:
    """What `config.pbtxt` says stands: a different value from the model is a ValueError."""

    def __init__(self, model_config_json: str) -> None:
        self._config: dict[str, Any] = json.loads(model_config_json)

    def __str__(self) -> str:
        return str(self._config)

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (given := self._config["max_batch_size"]) > max_batch_size:
            raise ValueError(
                f"configuration specified max_batch_size {given}, but in auto-complete-config function for model "
                f"'{self._config['name']}' specified max_batch_size {max_batch_size}"
            )
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._config:
            raise ValueError("the configuration has sequence_batching, so it cannot have dynamic_batching too")
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, Any]) -> None:
        if unknown := set(transaction_policy_dict) - {"decoupled"}:
            raise ValueError(f"model transaction policy has {sorted(unknown)}; it takes only 'decoupled'")
        policy = self._config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if policy.setdefault(key, value) != value:
                raise ValueError(f"the configuration has {key}: {policy[key]}, but the model says {value}")

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input)

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output)

    def _add(self, kind: str, tensor: dict[str, Any]) -> None:
        subject = f"{kind} {tensor.get('name')!r} in auto-complete-config function"
        if unknown := set(tensor) - _TENSOR_KEYS[kind]:
            raise ValueError(f"{subject} has {sorted(unknown)}; it takes only {sorted(_TENSOR_KEYS[kind])}")
        if missing := _TENSOR_KEYS["output"] - set(tensor):
            raise ValueError(f"{subject} is missing {sorted(missing)}")
        tensor = tensor | {"dims": list(tensor["dims"])}
        given = next((each for each in self._config[kind] if each["name"] == tensor["name"]), None)
        if given is None:
            self._config[kind].append(tensor)
            return
        for key, value in tensor.items():
            if given.get(key) not in (value, None, False, [], "TYPE_INVALID"):
                raise ValueError(f"{subject} has a conflicting {key} property: {value}, and not {given[key]}")
        given.update(tensor)
