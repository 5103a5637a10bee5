"""Answers a request for some of a graph's outputs, when a part that only the others need has refused its input.

ONNX Runtime runs every node whichever outputs are asked for, so this takes a session of its own. Batches give all
outputs, since payload processors are promised them, and only a request that failed alone comes here.
"""

import re
from time import perf_counter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from edge.core.errors import LoadError
from edge.ipc.messages import Done, Placement, Start
from edge.runtime.building import Build, create
from edge.runtime.comparison import CPU_TOLERANCE
from edge.runtime.lanes import Lane, Layout, end_of
from edge.runtime.limits import Limits
from edge.runtime.load import weights
from edge.runtime.load.source import Source, open_source
from edge.runtime.load.traits import needed_nodes, read_traits
from edge.runtime.model import RunFailure
from edge.runtime.providers import choose_providers
from edge.runtime.session import Session

_FAILED_NODE = re.compile(r"(\w+) node(?: '(.*?)')?:")


class _Part(Struct):
    """The graph without what some outputs do not need."""

    names: frozenset[str]
    limits: Limits
    #: The kinds and the names of the nodes that it has, and the kinds of those that it lacks.
    kept: set[str]
    dropped: set[str]
    session: Session | None = None


class Heads:
    """Keeps the part that was last asked for, on the CPU, so it at most doubles the weights on the host."""

    def __init__(self, start: Start) -> None:
        """`start` has the model's facts, so that its files are found as a later worker finds them."""
        assert start.facts
        self._start = start
        self._layout = Layout(start.facts.signature.inputs)
        self._part: _Part | None = None

    def run(self, lane: Lane, placements: list[Placement], wanted: list[str], refusal: RunFailure) -> Done:
        """Raises `refusal` again, or another RunFailure, if these outputs are not free of the fault."""
        inputs = self._layout.view(lane.inputs.readable(end_of(placements)), placements)
        names = frozenset(wanted)
        try:
            if self._part is None or self._part.names != names:
                self._part = None
                self._part = self._describe(names)
            part = self._part
            part.limits.check_values(inputs)
            kind, name = match.groups() if (match := _FAILED_NODE.match(refusal.message)) else ("", None)
            if not part.dropped or name in part.kept or (kind in part.kept and kind not in part.dropped):
                raise refusal
            part.session = part.session or self._open(part)
        except (LoadError, OSError):
            raise refusal from None
        began = perf_counter()
        outputs = part.session.run(inputs)
        run_s = perf_counter() - began
        return Done(lane.write([(name, array.shape, array) for name, array in outputs.items()]), run_s)

    def forget(self) -> None:
        self._part = None

    def _describe(self, names: frozenset[str]) -> _Part:
        model, dropped = _pruned(open_source(self._start), names)
        kept = {label for node in model.graph.node for label in (node.op_type, node.name)} - {""}
        return _Part(names, Limits(read_traits(model).index_ranges), kept, dropped)

    def _open(self, part: _Part) -> Session:
        source = open_source(self._start)
        model = _pruned(source, part.names)[0].SerializeToString()
        build = Build(choose_providers("cpu", source.spec.settings), model)
        inner = create(replace(self._start, spec=source.spec), build)
        if source.snapshot is None:
            weights.detach(source.paths[1:])
        outputs = tuple(spec for spec in source.signature.outputs if spec.name in part.names)
        spec = replace(source.spec, outputs=tuple(each for each in source.spec.outputs if each.name in part.names))
        return Session(inner, spec, replace(source.signature, outputs=outputs), part.limits, CPU_TOLERANCE)


def _pruned(source: Source, names: frozenset[str]) -> tuple[Any, set[str]]:
    """The `ModelProto` for these outputs, and the kinds of node that it has lost."""
    model = source.read_model()
    graph, dropped = model.graph, set()
    for index in reversed(range(len(graph.output))):
        if graph.output[index].name not in names:
            del graph.output[index]
    needed = {name for node in needed_nodes(graph) for name in node.output} - {""}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            dropped.add(graph.node[index].op_type)
            del graph.node[index]
    return model, dropped
