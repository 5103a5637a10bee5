"""Sets up the ways of running a batch from its slots, and keeps each only if it answers as a plain run does."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np

from edge.core.spec import ModelSettings
from edge.ipc.messages import Done, Placement
from edge.runtime.binding import Binder, SlotBinder, Unbindable
from edge.runtime.comparison import first_difference
from edge.runtime.cuda.device_binding import DEVICE_ALIGNMENT_BYTES, DeviceBinder
from edge.runtime.cuda.driver import CudaError, Driver
from edge.runtime.failures import describe
from edge.runtime.filling import row_counts
from edge.runtime.lanes import Lane, Layout, end_of
from edge.runtime.load.fast_paths import BINDING, GRAPHS, OVERLAP, PAGE_LOCKING, FastPaths, Unfit
from edge.runtime.load.opening import Opened
from edge.runtime.load.padding_probe import in_bucket
from edge.runtime.load.proving import Proof, most_rows
from edge.runtime.model import Arrays, RunFailure
from edge.runtime.runner import Pending, TensorRunner
from edge.runtime.samples import varied_inputs

#: Of each slot. Locked pages cannot be swapped out, and a worker has four slots.
MOST_LOCKED_BYTES = 128 << 20
#: Where only the batch axis is known at load, since requests are likely to be larger than the made-up one.
_LEAST_LOCKED_BYTES = 16 << 20
_PAGE_BYTES = 1 << 16


class PathChecks:
    """Builds up one session's paths in order, so that a difference is blamed on the one that was added last."""

    def __init__(
        self, opened: Opened, proof: Proof, settings: ModelSettings, lanes: list[Lane], paths: FastPaths
    ) -> None:
        self._opened = opened
        self._session = opened.session
        self._proof = proof
        self._settings = settings
        self._lanes = lanes
        self._paths = paths
        self._inputs, self._outputs = Layout(self._session.signature.inputs), Layout(self._session.signature.outputs)

    def best_binder(self, held: contextlib.ExitStack, warnings: list[str]) -> Binder | None:
        """Raises Unfit. What it takes on the device is given back when `held` is closed."""
        paths, session = self._paths, self._session
        if BINDING not in paths:
            return None
        binder: Binder = SlotBinder(session)
        # The CPU provider works on the slots themselves. It makes no copy that could be stale.
        if not session.copies_inputs:
            return binder
        if not (samples := varied_inputs(session)):
            paths.turn_off(BINDING, "the model accepts no made-up input to check it with; add a warmup.json")
            return None
        batches = self._batches(samples, min(self._settings.pad_batch_to, default=2))
        if problem := self._problem(binder, [batches], "bound"):
            paths.turn_off(BINDING, problem)
            return None
        if PAGE_LOCKING in paths:
            with contextlib.ExitStack() as locks:
                if problem := self._lock_slots(locks) or self._problem(binder, [batches], "bound"):
                    paths.turn_off(PAGE_LOCKING, problem)
                else:
                    held.enter_context(locks.pop_all())
        if OVERLAP in paths or GRAPHS in paths:
            binder = self._device_binder(samples, batches)
            answers = [session.run(inputs) for inputs in samples]
            if not any(first_difference(answers[0], other, 0) for other in answers):
                warnings.append("every input that was tried gave one answer, so checking the fast paths showed little")
        return binder

    def _lock_slots(self, locks: contextlib.ExitStack) -> str:
        signature = self._session.signature
        first_axis = 1 if self._proof.model.batching.size else 0
        is_open = any(spec.shape is None or -1 in spec.shape[first_axis:] for spec in signature.inputs)
        sizes = []
        for size_bytes, specs in zip(self._proof.largest_bytes, (signature.inputs, signature.outputs), strict=True):
            size_bytes = max(size_bytes + len(specs) * DEVICE_ALIGNMENT_BYTES, _LEAST_LOCKED_BYTES * is_open, 1)
            sizes.append(min(size_bytes + -size_bytes % _PAGE_BYTES, MOST_LOCKED_BYTES))
        try:
            driver = Driver(int(self._opened.device.rpartition(":")[2]), locks)
            for lane in self._lanes:
                memory = lane.map_again(*sizes)
                for each in memory:
                    driver.lock(each)
                lane.locked = memory
                locks.callback(setattr, lane, "locked", None)
        except (CudaError, OSError) as error:
            return str(error)
        return ""

    def _device_binder(self, samples: list[Arrays], batches: list[Arrays]) -> DeviceBinder:
        assert self._opened.own_stream
        overlaps = OVERLAP in self._paths
        blamed = OVERLAP if overlaps else GRAPHS
        try:
            binder = DeviceBinder(self._session, *self._opened.own_stream, self._lanes, overlaps=overlaps)
            problem = self._problem(binder, [batches], "overlapped") if overlaps else ""
            if GRAPHS in self._paths and not problem:
                blamed = GRAPHS
                problem = self._capture_graphs(binder, samples)
        except (CudaError, RuntimeError, RunFailure, Unbindable) as error:
            problem = describe(error)
        if problem:
            raise Unfit(blamed, problem)
        return binder

    def _capture_graphs(self, binder: DeviceBinder, samples: list[Arrays]) -> str:
        captured = [each for each in self._graph_shapes(samples) if self._capture(binder, *each)]
        if not captured:
            return "its smallest batch is larger than the page-locked memory"
        # Only now, since capturing one graph could spoil another. A row fewer shows the filling too.
        first_rows, largest = captured[0]
        trials = [*captured, *[(first_rows, largest - 1)] * (largest > 1)]
        return self._problem(binder, (self._batches(*each) for each in trials), "graph")

    def _graph_shapes(self, samples: list[Arrays]) -> Iterator[tuple[list[Arrays], int]]:
        """Samples of each length that gets graphs, with each row count. The largest come first."""
        settings, batching = self._settings, self._proof.model.batching
        lengths, signature = [samples], self._session.signature
        if batching.pads and (padding := settings.padding):
            lengths = [[in_bucket(row, signature, padding, size) for row in samples] for size in padding.buckets[::-1]]
        for rows in lengths:
            most = most_rows(rows[0], settings, batching) if batching.size else 1
            sizes = settings.pad_batch_to if batching.size else ()
            for size in sorted(sizes or {most, *(1 << bit for bit in range(most.bit_length()))}, reverse=True):
                yield rows, size

    def _capture(self, binder: DeviceBinder, samples: list[Arrays], size: int) -> bool:
        inputs = self._batches(samples, size)[0]
        answer, may_fill = self._session.run(inputs), bool(self._proof.model.batching.size)
        return all(binder.capture(lane, self._write(lane, inputs), answer, may_fill=may_fill) for lane in self._lanes)

    def _batches(self, samples: list[Arrays], size: int) -> list[Arrays]:
        """One for each sample, and all different. Without batching, they are the samples as they are."""
        if not self._proof.model.batching.size or not all(row_counts(samples[0])):
            return samples
        scalars = {name: array for name, array in samples[0].items() if not array.ndim}
        rows = {
            name: np.concatenate([each[name][:1] for each in samples]) for name in samples[0] if name not in scalars
        }
        orders = [(np.arange(size) + first) % len(samples) for first in range(len(samples))]
        return [samples[0] | {name: array[order] for name, array in rows.items()} for order in orders]

    def _problem(self, binder: Binder, trials: Iterable[list[Arrays]], path: str) -> str:
        """Sends each trial's batches through the lanes in turn, two at a time, as the front would."""
        runner, paths_taken = TensorRunner(self._session, self._proof.model, binder), set()
        try:
            for batches in trials:
                expected = [self._proof.model.run(inputs) for inputs in batches]
                # A lane's first run only shows the shapes, so each needs two more to have different inputs in a row.
                turns = [(self._lanes[turn % len(self._lanes)], turn % len(batches)) for turn in range(6)]
                for pair in zip(*[iter(turns)] * len(self._lanes), strict=True):
                    started = [self._start(runner, lane, batches[index], expected[index]) for lane, index in pair]
                    for (lane, index), result in zip(pair, started, strict=True):
                        done = result.finish() if isinstance(result, Pending) else result
                        got = self._outputs.view(lane.outputs.readable(end_of(done.outputs)), done.outputs)
                        if change := first_difference(expected[index], got, self._session.tolerance):
                            return f"{change} with it, against a plain run"
                        paths_taken.add(done.path)
        except RunFailure as failure:
            if failure.kind == "fatal":
                raise
            return f"the model fails with it: {failure.message}"
        return "" if path in paths_taken else "the model's input cannot be run that way"

    def _start(self, runner: TensorRunner, lane: Lane, inputs: Arrays, expected: Arrays) -> Done | Pending:
        # So that an answer which is never written cannot pass for the last one.
        size_bytes = end_of(self._outputs.place((name, array.shape) for name, array in expected.items()))
        np.frombuffer(lane.room_for(size_bytes), np.uint8, size_bytes).fill(0xA5)
        return runner.start(lane, self._write(lane, inputs))

    def _write(self, lane: Lane, inputs: Arrays) -> list[Placement]:
        placements = self._inputs.place((name, array.shape) for name, array in inputs.items())
        for name, view in self._inputs.view(lane.inputs.writable(end_of(placements)), placements).items():
            view[...] = inputs[name]
        return placements
