"""Fits an ensemble's steps to the members that are served now. Pure. Messages hold the words of Triton's."""

import hashlib
from collections.abc import Collection, Sequence

from msgspec import Struct

from edge.core.ensemble import Step
from edge.core.errors import LoadError, quoted
from edge.core.inference import Batching, ModelFacts, RequestedOutput
from edge.core.spec import DeclaredTensor, ModelSpec
from edge.core.tensors import Shape, Signature, Tensor, TensorSpec, reshaped_to

Member = tuple[ModelSpec, ModelFacts]
#: By name, for each tensor that the ensemble's own config gives a `reshape`: the shape that it has, and then gets.
Reshapes = dict[str, tuple[Shape, Shape]]
_KEPT_PLANS = 64


class Edge(Struct, frozen=True, gc=False):
    """One reading of a tensor: by a member's input, or as an output of the ensemble."""

    #: The ensemble's name for it, and the reader's.
    tensor: str
    name: str
    #: That the reader takes; -1 for any.
    rank: int
    is_optional: bool
    #: One side has only a batch axis, `[-1]`, which Triton would have completed to `[-1, 1]`.
    has_bare_rows: bool


class Call(Struct, frozen=True, gc=False):
    """A step, as one choice of outputs needs it."""

    #: Its place among the ensemble's steps.
    step: int
    model: str
    version: str
    inputs: list[Edge]
    #: The ensemble's name for each output that is needed, by the member's.
    outputs: dict[str, str]
    #: Empty if all are needed.
    requested: Sequence[RequestedOutput]
    #: The calls that read its outputs, by their place in the plan.
    readers: list[int]


class Plan(Struct, frozen=True, gc=False):
    calls: list[Call]
    #: For each call, how many others it waits for.
    waits: list[int]
    #: The calls that wait for none.
    first: list[int]
    outputs: list[Edge]
    input_shapes: Reshapes
    output_shapes: Reshapes


class _End(Struct, frozen=True):
    """A tensor as one model declares it."""

    model: str
    spec: TensorSpec
    has_batch_axis: bool
    is_declared: bool

    @property
    def has_bare_rows(self) -> bool:
        return self.spec.shape == (-1,) and not self.is_declared

    def shapes(self) -> tuple[list[Shape], list[Shape]]:
        """What it may be taken for: with its batch axis, and without."""
        shape = self.spec.shape or ()
        whole = [shape, (-1, 1)] if self.has_bare_rows else [shape]
        return whole, [each[self.has_batch_axis :] for each in whole]


class Wiring:
    """An ensemble that has been checked against its members, one for each step. Making it raises LoadError."""

    def __init__(self, spec: ModelSpec, members: Sequence[Member]) -> None:
        assert spec.ensemble is not None
        self._name, self._steps, self._members = spec.name, spec.ensemble.steps, members
        self._most_rows = spec.declared_batch_size or 0
        batches = bool(spec.declared_batch_size)
        inputs = [TensorSpec(each.name, each.datatype, each.shape, each.optional) for each in spec.inputs]
        self._sources = {each.name: _own_end(spec, each) for each in spec.inputs}
        self._inputs = [self._join(step, *member) for step, member in zip(self._steps, members, strict=True)]
        outputs = [
            TensorSpec(it.name, it.datatype, it.shape, classes=it.labels or self._sources[it.name].spec.classes)
            for it in spec.outputs
        ]
        self._outputs = [self._edge(each.name, _own_end(spec, each)) for each in spec.outputs]
        self._reshapes = (
            {each.name: (each.shape, each.reshape) for each in spec.inputs if each.reshape is not None},
            {each.name: (each.reshape, each.shape) for each in spec.outputs if each.reshape is not None},
        )
        # Whether a string must be text is for the member that reads it to say.
        signature = Signature(
            tuple(inputs), tuple(outputs), shares_rows=batches, text_only=False, denies_batch_axis=not batches
        )
        reason = f"an ensemble; its steps are batched by {', '.join(spec.ensemble.members)}"
        self.facts = ModelFacts(signature, _content_hash(spec, members), Batching(0, reason))
        self._whole_plan = self._plan({each.name for each in outputs})
        self._plans: dict[frozenset[str], Plan] = {}

    def plan(self, requested: Sequence[RequestedOutput]) -> Plan:
        """Leaves out the steps that feed only outputs that were not asked for."""
        if len(requested) in (0, len(self._outputs)):
            return self._whole_plan
        names = frozenset([each.name for each in requested])
        if names not in self._plans:
            if len(self._plans) >= _KEPT_PLANS:
                self._plans.clear()
            self._plans[names] = self._plan(names)
        return self._plans[names]

    def _join(self, step: Step, spec: ModelSpec, facts: ModelFacts) -> list[Edge]:
        if facts.traits.is_decoupled:
            raise self._error(f"model {step.model} is decoupled, which a step cannot be; call it from a Python model")
        signature, python = facts.signature, facts.traits.python
        # Only a Python model refuses more rows than it declares.
        if python and 0 < python.max_batch_size < self._most_rows:
            raise LoadError(
                f"ensemble {self._name} allows maximum batch size {self._most_rows}, but it contains model "
                f"{step.model} which only allows maximum batch size to be {python.max_batch_size}"
            )
        declared = python.max_batch_size if python else spec.declared_batch_size
        batches = facts.batching.size > 0 if declared is None or spec.settings.handler else declared > 0
        inputs, outputs = (
            {
                each.name: _End(step.model, each, batches, bool(python) or each.name in {it.name for it in given})
                for each in specs
            }
            for specs, given in ((signature.inputs, spec.inputs), (signature.outputs, spec.outputs))
        )
        for role, mapped, ends in (("input", step.inputs, inputs), ("output", step.outputs, outputs)):
            for name in mapped.keys() - ends.keys():
                link = "mapping to" if role == "input" else "mapped from"
                raise self._error(
                    f"ensemble tensor {quoted(mapped[name])} is {link} non-existing {role} {quoted(name)} in model "
                    f"{step.model}, whose {role}s are {', '.join(map(quoted, list(ends)[:20]))}"
                )
        for name, end in inputs.items():
            if name not in step.inputs and not end.spec.optional:
                raise self._error(f"input {quoted(name)} in model {step.model} is not mapped to any ensemble tensors")
        self._sources |= {tensor: outputs[name] for name, tensor in step.outputs.items()}
        return [self._edge(step.inputs[name], end) for name, end in inputs.items() if name in step.inputs]

    def _edge(self, tensor: str, reader: _End) -> Edge:
        source = self._sources[tensor]
        given, taken = source.spec, reader.spec

        def clash(what: str, first: object, second: object) -> LoadError:
            return self._error(
                f"ensemble tensor {quoted(tensor)}: inconsistent {what}: {first} is inferred from model {source.model} "
                f"while {second} is inferred from model {reader.model}"
            )

        if given.datatype != taken.datatype:
            raise clash("data type", given.datatype, taken.datatype)
        if given.shape is not None and taken.shape is not None and not _are_consistent(source, reader):
            raise clash("shape", list(given.shape), list(taken.shape))
        rank = -1 if taken.shape is None else len(taken.shape)
        # A member that needs an input which the caller left out says so itself.
        return Edge(
            tensor, taken.name, rank, taken.optional or given.optional, source.has_bare_rows or reader.has_bare_rows
        )

    def _plan(self, wanted: Collection[str]) -> Plan:
        needed, chosen = set(wanted), []
        for number, step in reversed(list(enumerate(self._steps))):
            if not needed.isdisjoint(step.outputs.values()):
                chosen.append(number)
                needed.update(step.inputs.values())
        calls, waits = [], []
        writers: dict[str, Call] = {}
        for place, number in enumerate(reversed(chosen)):
            step, signature = self._steps[number], self._members[number][1].signature
            outputs = {name: tensor for name, tensor in step.outputs.items() if tensor in needed}
            requested = [RequestedOutput(name) for name in outputs] if len(outputs) < len(signature.outputs) else ()
            calls.append(Call(number, step.model, step.version, self._inputs[number], outputs, requested, []))
            before = {writers[each].step: writers[each] for each in step.inputs.values() if each in writers}
            for call in before.values():
                call.readers.append(place)
            waits.append(len(before))
            writers |= dict.fromkeys(outputs.values(), calls[-1])
        first = [place for place, count in enumerate(waits) if not count]
        return Plan(calls, waits, first, [edge for edge in self._outputs if edge.name in wanted], *self._reshapes)

    def _error(self, problem: str) -> LoadError:
        return LoadError(f"in ensemble {self._name}, {problem}")


def _own_end(spec: ModelSpec, tensor: DeclaredTensor) -> _End:
    """One of the ensemble's inputs or outputs, as its steps see it."""
    shape = tensor.shape if tensor.reshape is None else tensor.reshape
    seen = TensorSpec(tensor.name, tensor.datatype, shape, tensor.optional)
    return _End(spec.name, seen, bool(spec.declared_batch_size), tensor.reshape is None)


def reshaped(tensors: list[Tensor], shapes: Reshapes) -> list[Tensor]:
    """One that a Python model gave in another shape than it declares is left as it is."""
    result = []
    for tensor in tensors:
        if (pair := shapes.get(tensor.name)) and _match(tensor.shape, pair[0]):
            tensor = Tensor(tensor.name, tensor.datatype, reshaped_to(tensor.shape, *pair), tensor.data)
        result.append(tensor)
    return result


def fitted(shape: Shape, edge: Edge) -> Shape:
    """For a tensor whose rank is not its reader's: adds or drops an axis of 1 that only one of the two sides has."""
    if len(shape) + 1 == edge.rank:
        return (*shape, 1) if edge.has_bare_rows and edge.rank == 2 else (1, *shape)
    if len(shape) - 1 == edge.rank >= 0:
        if edge.has_bare_rows and shape[1:] == (1,):
            return shape[:1]
        if shape[0] == 1:
            return shape[1:]
    return shape


def _are_consistent(source: _End, reader: _End) -> bool:
    """Triton's rule: the shapes agree with both batch axes, or with neither. It writes a scalar as `[1]`."""
    forms = zip(source.shapes(), reader.shapes(), strict=True)
    return any(_match(one or (1,), other or (1,)) for given, taken in forms for one in given for other in taken)


def _match(one: Shape, other: Shape) -> bool:
    return len(one) == len(other) and all(-1 in pair or pair[0] == pair[1] for pair in zip(one, other, strict=True))


def _content_hash(spec: ModelSpec, members: Sequence[Member]) -> str:
    """Changes with anything that could change an answer: the steps, and each member's files and settings."""
    digest = hashlib.sha256(spec.triton_config)
    for member, facts in members:
        digest.update(repr((member.version, member.settings, member.triton_config, facts.content_hash)).encode())
        digest.update(repr(sorted(facts.sidecar_hashes.items())).encode())
    return digest.hexdigest()
