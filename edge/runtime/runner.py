"""Takes one batch from a lane's input slot, through the model, to the lane's output slot."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from time import perf_counter
from typing import Protocol

from edge.core.tensors import Tensor
from edge.ipc.messages import Done, Placement, RowFailure
from edge.runtime.binding import Binder, Completion, Plan, Unbindable
from edge.runtime.failures import describe
from edge.runtime.filling import FilledModel
from edge.runtime.lanes import Lane, Layout, end_of
from edge.runtime.session import Session

MOST_PLANS = 512


class TensorRunner:
    """Runs a shape plainly the first time, which shows the shapes of its outputs, and by a plan from then on."""

    def __init__(self, session: Session, model: FilledModel, binder: Binder | None) -> None:
        self._session = session
        self._model = model
        self._binder = binder
        self._layout = Layout(session.signature.inputs)
        self._check_values = session.limits.check_values if session.limits.index_ranges else None
        #: The least recently used comes first.
        self._plans: OrderedDict[tuple[object, ...], Plan] = OrderedDict()
        self._last_finished = 0.0

    def start(self, lane: Lane, placements: list[Placement]) -> "Done | Pending":
        """Raises RunFailure. The lane must be left alone until a pending batch is finished."""
        key = (lane, *placements)
        if (plan := self._plans.get(key)) is not None:
            self._plans.move_to_end(key)
        elif (plan := self._keep_plan(lane, placements, None)) is None:
            return self._run_plainly(lane, placements)
        if self._check_values:
            self._check_values(plan.inputs)
        began = perf_counter()
        try:
            completion = plan.start()
        except Exception as error:
            return self._recover(error, lane, placements)
        if completion is None:
            return Done(plan.outputs, perf_counter() - began, (), plan.path)
        return Pending(self, plan, completion, began)

    def finish(self, pending: "Pending") -> Done:
        try:
            pending.completion.wait()
        except Exception as error:
            raise self._session.diagnose(error) from None
        # Until the batch before it was done, it only waited.
        began, self._last_finished = max(pending.began, self._last_finished), perf_counter()
        return Done(pending.plan.outputs, self._last_finished - began, (), pending.plan.path)

    def forget(self) -> None:
        """Drops every plan, so that each shape has its room checked again."""
        self._plans.clear()

    def _run_plainly(self, lane: Lane, placements: list[Placement]) -> Done:
        inputs = self._layout.view(lane.inputs.readable(end_of(placements)), placements)
        began = perf_counter()
        outputs = self._model.run(inputs)
        run_s = perf_counter() - began
        placed = lane.write([(name, array.shape, array) for name, array in outputs.items()])
        if not self._model.filled_size(inputs):
            self._keep_plan(lane, placements, placed)
        return Done(placed, run_s)

    def _keep_plan(self, lane: Lane, inputs: list[Placement], outputs: list[Placement] | None) -> Plan | None:
        try:
            plan = self._binder.plan(lane, inputs, outputs) if self._binder else None
        except Unbindable as error:
            self._stop_binding(str(error))
            return None
        if plan is not None:
            self._plans[(lane, *inputs)] = plan
            if len(self._plans) > MOST_PLANS:
                self._plans.popitem(last=False)
        return plan

    def _recover(self, error: Exception, lane: Lane, placements: list[Placement]) -> Done:
        """A refusal may be the binding's fault, as where a graph declares a wrong shape, so a plain run decides."""
        if not isinstance(error, Unbindable) and (failure := self._session.diagnose(error)).kind != "rejected":
            raise failure from None
        done = self._run_plainly(lane, placements)
        self._stop_binding(describe(error))
        return done

    def _stop_binding(self, reason: str) -> None:
        print(f"binding is now off: {reason}", file=sys.stderr)
        self._binder = None
        self._plans.clear()


class Pending:
    """A batch that the device is still at work on."""

    def __init__(self, runner: TensorRunner, plan: Plan, completion: Completion, began: float) -> None:
        self.plan = plan
        self.completion = completion
        self.began = began
        self._runner = runner

    def finish(self) -> Done:
        """Waits for it. Raises RunFailure, since a device's errors show only now."""
        return self._runner.finish(self)


class Handled(Protocol):
    """A model that takes rows of files or texts, and makes its tensors itself."""

    #: To be called after each run of the model.
    on_run: Callable[[], None]
    #: Of the latest `answer`: its time before the model, and after it.
    preprocess_s: float
    postprocess_s: float

    def answer(self, inputs: list[Tensor]) -> tuple[list[Tensor], tuple[RowFailure, ...]]: ...


class FileRunner:
    """For a model with a handler, and for a model's task."""

    def __init__(self, handled: Handled) -> None:
        self._handled = handled

    def report_runs(self, on_run: Callable[[], None]) -> None:
        """Files of several shapes take several runs of the model. `on_run` is called after each."""
        self._handled.on_run = on_run

    def start(self, lane: Lane, placements: list[Placement]) -> Done:
        memory = lane.inputs.readable(end_of(placements))
        inputs = [Tensor(name, "BYTES", shape, memory[at : at + size]) for name, shape, at, size in placements]
        began = perf_counter()
        outputs, row_failures = self._handled.answer(inputs)
        run_s = perf_counter() - began
        placed, handled = lane.write([(each.name, each.shape, each.data) for each in outputs]), self._handled
        return Done(placed, run_s, row_failures, preprocess_s=handled.preprocess_s, postprocess_s=handled.postprocess_s)
