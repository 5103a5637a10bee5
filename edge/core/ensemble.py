"""The steps of an ensemble: models that are joined by named tensors."""

from msgspec import Struct


class Step(Struct, frozen=True):
    """One call of a member. Both maps go from the member's name for a tensor to the ensemble's."""

    model: str
    #: Empty for the member's default version.
    version: str
    inputs: dict[str, str]
    outputs: dict[str, str]


class EnsembleSpec(Struct, frozen=True):
    #: Each comes after those whose outputs it reads.
    steps: tuple[Step, ...]
    #: Most open calls of each step, over all requests; 0 for no limit.
    max_open_calls: int = 0

    @property
    def members(self) -> list[str]:
        return list(dict.fromkeys(step.model for step in self.steps))
