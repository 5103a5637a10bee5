"""Takes what is known of a graph's inputs through its nodes, subgraphs and functions to its outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from edge.core.errors import quoted
from edge.runtime.load.row_analysis import control_flow, kernels, operators
from edge.runtime.load.row_analysis.nodes import Node, read_tensor
from edge.runtime.load.row_analysis.values import UNKNOWN_FORM, Unproved, Value
from edge.runtime.model_file import UNKNOWN

#: Loops within loops and functions within functions multiply the work. This is some seconds of it.
_MOST_STEPS = 500_000
_DEEPEST_CALL = 50


class Blamed(Unproved):
    """An `Unproved` whose message is the whole reason, with the node that it began at."""


class _NotYetKnown(Exception):
    """A node came before one that it takes input from, which ONNX Runtime allows."""


class _Scope(Struct):
    #: A tensor that is unproved holds the reason.
    known: dict[str, Value | Blamed]
    datatypes: dict[str, int]
    opset: int
    arguments: Mapping[str, Any] = {}
    depth: int = 0
    is_in_function: bool = False


class Walk:
    """One analysis of one model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._steps = 0
        #: The first node that broke its rule. It runs even if no output needs it, and may fail only when alone.
        self.first_failure: Blamed | None = None
        self.repairs: list[kernels.Repair] = []

    def outputs(self, inputs: Mapping[str, Value]) -> dict[str, Value | Blamed]:
        """`inputs` take the place of any weights of the same name."""
        graph = self._model.graph
        scope = _Scope({**_weights(graph), **inputs}, _datatypes(graph), _default_opset(self._model, 1))
        try:
            self._visit_all(graph.node, scope)
            return {output.name: scope.known[output.name] for output in graph.output}
        except (_NotYetKnown, KeyError):
            reason = "its graph uses a tensor that no node makes"
        except RecursionError:
            reason = "its graph is too large or too deeply nested for the row analysis"
        return {output.name: Blamed(reason) for output in graph.output}

    def _visit_all(self, protos: Sequence[Any], scope: _Scope) -> None:
        while protos:
            waiting = []
            for proto in protos:
                try:
                    self._visit(proto, scope)
                except _NotYetKnown:
                    waiting.append(proto)
            if len(waiting) == len(protos):
                raise _NotYetKnown
            protos = waiting[::-1]

    def _visit(self, proto: Any, scope: _Scope) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS or scope.depth > _DEEPEST_CALL:
            raise RecursionError
        known, operands = scope.known, []
        failure: Blamed | None = None
        for name in proto.input:
            value = known.get(name) if name else None
            if isinstance(value, Blamed):
                failure = failure or value
            elif value is None and name and name not in known:
                raise _NotYetKnown
            else:
                operands.append(value)
        results: Sequence[Value | Blamed] = ()
        if failure is None:
            domain = proto.domain
            operator = proto.op_type if domain in ("", "ai.onnx") else f"{domain}.{proto.op_type}"
            try:
                results = self._apply(Node(proto, operator, operands, scope.opset, scope.arguments), scope)
            except Blamed as inner:
                # A copy, since a kept traceback would hold the whole model in memory.
                failure = Blamed(*inner.args)
            except Unproved as problem:
                failure = _blame(proto, str(problem))
            except operators.MALFORMED:
                failure = _blame(proto, UNKNOWN_FORM)
            self.first_failure = self.first_failure or failure
        for index, name in enumerate(proto.output):
            if index < len(results):
                known[name] = results[index]
            else:
                known[name] = failure or _blame(proto, "has an output that may depend on the rest of a batch")

    def _apply(self, node: Node, scope: _Scope) -> Sequence[Value | Blamed]:
        proto = node.proto
        given = [scope.datatypes.get(name, UNKNOWN) for name in proto.input]
        if node.operator in operators.RULES:
            results = operators.apply(node)
        elif rule := control_flow.RULES.get(node.operator):
            results = rule(node, lambda graph, inputs: self._run_subgraph(graph, inputs, scope))
        else:
            return self._call(node, given, scope)
        datatypes = kernels.output_datatypes(node, given)
        scope.datatypes.update(zip(proto.output, datatypes, strict=False))
        is_doubtful = node.operator in kernels.OPERATORS and results[0].batch_axis is not None
        if is_doubtful and (repair := kernels.needed_repair(node, results[0], given, datatypes)):
            # Another call may pass it other datatypes or ranks.
            if scope.is_in_function:
                raise Unproved("is inside a function, where it cannot be kept from depending on a row's position")
            self.repairs.append(repair)
        return results

    def _call(self, node: Node, given: Sequence[int], scope: _Scope) -> Sequence[Value | Blamed]:
        proto = node.proto
        if (function := self._functions.get((proto.domain, proto.op_type, proto.overload))) is None:
            raise Blamed(f"the row analysis does not know its operator {quoted(node.operator)}")
        arguments = {each.name: each for each in function.attribute_proto} | node.attributes()
        # An operand that the call leaves out is None under its name.
        known: dict[str, Any] = {name: node.optional(index) for index, name in enumerate(function.input)}
        datatypes = dict(zip(function.input, given, strict=False))
        inner = _Scope(known, datatypes, _default_opset(function, scope.opset), arguments, scope.depth + 1, True)
        self._visit_all(function.node, inner)
        for name, own in zip(proto.output, function.output, strict=False):
            scope.datatypes[name] = datatypes.get(own, UNKNOWN)
        return [known[name] or _blame(proto, UNKNOWN_FORM) for name in function.output]

    def _run_subgraph(self, graph: Any, inputs: Sequence[Value], outer: _Scope) -> list[Value]:
        given = {declared.name: value for declared, value in zip(graph.input, inputs, strict=True)}
        known, datatypes = {**outer.known, **_weights(graph), **given}, outer.datatypes | _datatypes(graph)
        scope = replace(outer, known=known, datatypes=datatypes, depth=outer.depth + 1)
        self._visit_all(graph.node, scope)
        outputs = []
        for declared in graph.output:
            if (value := scope.known.get(declared.name)) is None:
                raise _NotYetKnown
            if isinstance(value, Blamed):
                raise Blamed(*value.args)
            outputs.append(value)
        return outputs


def _weights(graph: Any) -> dict[str, Value]:
    sparse = {each.values.name: Value(tuple(each.dims)) for each in graph.sparse_initializer}
    return {each.name: read_tensor(each) for each in graph.initializer} | sparse


def _datatypes(graph: Any) -> dict[str, int]:
    inputs = {each.name: each.type.tensor_type.elem_type for each in graph.input}
    return inputs | {each.name: each.data_type for each in graph.initializer}


def _default_opset(owner: Any, fallback: int) -> int:
    return next((each.version for each in owner.opset_import if each.domain in ("", "ai.onnx")), fallback)


def _blame(proto: Any, problem: str) -> Blamed:
    name = f" {quoted(proto.name)}" if proto.name else ""
    operator = proto.op_type if str(proto.op_type).isidentifier() else quoted(proto.op_type)
    return Blamed(f"its {operator} node{name} {problem}")
