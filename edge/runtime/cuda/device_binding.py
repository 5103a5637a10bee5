"""Binds a model to buffers on the GPU that Edge fills itself, which is what overlap and CUDA graphs both need.

One batch is three steps: copy in, compute, copy out. With overlap each step has a stream of its own and waits for the
step before it, and each lane has its own buffers, so one lane's copies run while the other's batch is computed. A lane
is used again only after its copy out was waited for, so nothing else needs ordering.
"""

from itertools import count
from typing import Any

from msgspec import Struct

from edge.core.tensors import Shape
from edge.ipc.messages import Placement
from edge.runtime.binding import Addresses, Binder, Plan, SlotBinder
from edge.runtime.cuda.driver import Driver, Event
from edge.runtime.lanes import Lane, address_of, end_of
from edge.runtime.model import Arrays
from edge.runtime.session import Session

#: What CUDA's own allocations have. Some kernels are faster for it.
DEVICE_ALIGNMENT_BYTES = 256
#: ONNX Runtime frees the locked memory in which kernels stage their arguments only after a run that it waits for.
_RUNS_BETWEEN_WAITS = 256

_Shapes = tuple[tuple[str, Shape], ...]
#: The target, the source and the size in bytes.
_Copy = tuple[int, int, int]


class _Buffers(Struct, frozen=True, eq=False):
    """The device's side of a lane."""

    inputs: int
    outputs: int
    copied_in: Event
    computed: Event
    copied_out: Event


class _Computation(Struct, frozen=True):
    """A run of one shape on one set of buffers. A graph replays at the addresses that it was captured with."""

    inputs: list[Placement]
    outputs: list[Placement]
    binding: Any
    options: Any


class DeviceBinder:
    """A `Binder` for lanes that are page-locked, and a session that computes on `stream`.

    A batch that is larger than the locked memory, or has an optional input, is bound to its slots instead.
    """

    def __init__(self, session: Session, driver: Driver, stream: int, lanes: list[Lane], *, overlaps: bool) -> None:
        self.overlaps = overlaps
        self._session = session
        self._driver = driver
        self._addresses = Addresses(session, "cuda", driver.device_id)
        self._slot_binder: Binder = SlotBinder(session)
        self._required = [spec.name for spec in session.signature.inputs if not spec.optional]
        #: For the copy in, the computation and the copy out.
        self._streams = (driver.new_stream(), stream, driver.new_stream()) if overlaps else (stream, stream, stream)
        self._options = session.run_options(waits=False)
        self._runs = count(1)
        assert lanes[0].locked
        self._sizes = len(lanes[0].locked[0]), len(lanes[0].locked[1])
        self._buffers = {lanes[0]: self._new_buffers()}
        self._buffers |= {lane: self._new_buffers() if overlaps else self._buffers[lanes[0]] for lane in lanes[1:]}
        self._graphs: dict[tuple[_Buffers, _Shapes], _Computation] = {}
        #: The row counts that a smaller batch may be filled up to.
        self._filled_sizes: list[int] = []

    def capture(self, lane: Lane, inputs: list[Placement], answer: Arrays, *, may_fill: bool) -> bool:
        """Makes a graph for the batch that is in the lane, whose plain run gave `answer`. False if it is too large."""
        buffers, shapes = self._buffers[lane], _shapes(inputs)
        outputs = self._addresses.outputs.place((name, array.shape) for name, array in answer.items())
        if (buffers, shapes) in self._graphs:
            return True
        options = self._session.run_options(len(self._graphs) + 1, waits=False)
        if (computation := self._computation(lane, inputs, outputs, options)) is None:
            return False
        # ONNX Runtime runs an id twice, then captures it and replays it, all in its first call.
        if completion := self._plan(lane, inputs, outputs, computation, "graph").start():
            completion.wait()
        self._graphs[buffers, shapes] = computation
        if may_fill and all(array.shape[:1] == shapes[0][1][:1] for array in answer.values()):
            self._filled_sizes = sorted({*self._filled_sizes, shapes[0][1][0]})
        return True

    def plan(self, lane: Lane, inputs: list[Placement], outputs: list[Placement] | None) -> Plan | None:
        if [name for name, *_ in inputs] == self._required:
            if plan := self._graph_plan(lane, inputs):
                return plan
            if self.overlaps and outputs and (computation := self._computation(lane, inputs, outputs, self._options)):
                return self._plan(lane, inputs, outputs, computation, "overlapped")
        return self._slot_binder.plan(lane, inputs, outputs)

    def _graph_plan(self, lane: Lane, inputs: list[Placement]) -> Plan | None:
        buffers, shapes = self._buffers[lane], _shapes(inputs)
        if graph := self._graphs.get((buffers, shapes)):
            return self._plan(lane, inputs, self._addresses.outputs.place(_shapes(graph.outputs)), graph, "graph")
        if not self._filled_sizes or len({shape[:1] for _, shape in shapes}) > 1 or not (rows := shapes[0][1][0]):
            return None
        for size in self._filled_sizes:
            graph = self._graphs.get((buffers, _with_rows(shapes, size))) if size > rows else None
            if graph and all(shape[:1] == (size,) for _, shape in _shapes(graph.outputs)):
                outputs = self._addresses.outputs.place(_with_rows(_shapes(graph.outputs), rows))
                return self._plan(lane, inputs, outputs, graph, "graph")
        return None

    def _computation(
        self, lane: Lane, inputs: list[Placement], outputs: list[Placement], options: Any
    ) -> _Computation | None:
        inputs = self._addresses.inputs.place(_shapes(inputs), DEVICE_ALIGNMENT_BYTES)
        outputs = self._addresses.outputs.place(_shapes(outputs), DEVICE_ALIGNMENT_BYTES)
        is_empty = not all(size_bytes for *_, size_bytes in (*inputs, *outputs))
        if is_empty or end_of(inputs) > self._sizes[0] or end_of(outputs) > self._sizes[1]:
            return None
        buffers = self._buffers[lane]
        binding = self._addresses.bind(inputs, buffers.inputs, outputs, buffers.outputs)
        return _Computation(inputs, outputs, binding, options)

    def _plan(
        self, lane: Lane, inputs: list[Placement], outputs: list[Placement], computation: _Computation, path: str
    ) -> "_DevicePlan":
        buffers, memory = self._buffers[lane], lane.memory_for(inputs, outputs)
        source, target = map(address_of, memory)
        copies_in, fills, copies_out = [], [], []
        for (_, _, offset, size_bytes), (_, _, at, room_bytes) in zip(inputs, computation.inputs, strict=True):
            start = buffers.inputs + at
            copies_in.append((start, source + offset, size_bytes))
            # Rows that fill the batch are copies of real ones. What was there before need not be legal input.
            while size_bytes < room_bytes:
                fills.append((start + size_bytes, start, min(size_bytes, room_bytes - size_bytes)))
                size_bytes *= 2
        for (_, _, offset, size_bytes), (_, _, at, _) in zip(outputs, computation.outputs, strict=True):
            copies_out.append((target + offset, buffers.outputs + at, size_bytes))
        views = self._addresses.inputs.view(memory[0], inputs)
        return _DevicePlan(path, outputs, views, self, buffers, computation, copies_in, fills, copies_out)

    def _new_buffers(self) -> _Buffers:
        driver = self._driver
        inputs, outputs = map(driver.allocate, self._sizes)
        return _Buffers(inputs, outputs, driver.new_event(), driver.new_event(), driver.new_event())

    def enqueue(self, plan: "_DevicePlan") -> None:
        driver, buffers = self._driver, plan.buffers
        in_stream, compute_stream, out_stream = self._streams
        try:
            for copy in plan.copies_in:
                driver.copy_in(*copy, in_stream)
            for copy in plan.fills:
                driver.copy_on_device(*copy, in_stream)
            buffers.copied_in.link(in_stream, compute_stream)
            waits = plan.path != "graph" and next(self._runs) % _RUNS_BETWEEN_WAITS == 0
            options = self._session.options if waits else plan.computation.options
            self._session.native.run_with_iobinding(plan.computation.binding, options)
            buffers.computed.link(compute_stream, out_stream)
            for copy in plan.copies_out:
                driver.copy_out(*copy, out_stream)
            buffers.copied_out.record(out_stream)
        except Exception:
            # The lane is given its next batch as soon as this one has failed.
            driver.settle()
            raise


class _DevicePlan(Struct):
    path: str
    outputs: list[Placement]
    inputs: Arrays
    binder: DeviceBinder
    buffers: _Buffers
    computation: _Computation
    copies_in: list[_Copy]
    fills: list[_Copy]
    copies_out: list[_Copy]

    def start(self) -> Event | None:
        self.binder.enqueue(self)
        if self.binder.overlaps:
            return self.buffers.copied_out
        self.buffers.copied_out.wait()
        return None


def _shapes(placements: list[Placement]) -> _Shapes:
    return tuple((name, shape) for name, shape, _, _ in placements)


def _with_rows(shapes: _Shapes, rows: int) -> _Shapes:
    return tuple((name, (rows, *shape[1:])) for name, shape in shapes)
