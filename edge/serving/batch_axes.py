"""`batchAxis` in the front: moves each batch axis first on the way to the model, and back on the way out."""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from edge._native.account import Account, Charge
from edge._native.batcher import Job
from edge.core.axes import moved, moved_back, moved_shape
from edge.core.errors import EdgeError, Unavailable
from edge.core.inference import ModelFacts
from edge.core.tensors import Tensor
from edge.serving.outcomes import Outcomes
from edge.serving.servable import ModelSnapshot, Servable
from edge.serving.wrapper import Wrapper
from edge.wire.validate import check_request

#: More than this is transposed on a thread. One row needs no copy at all.
_ON_THE_LOOP_BYTES = 64 * 1024


class BatchAxes(Wrapper):
    """Shows clients the shapes of the graph's file. The worker has rewritten the graph to take its rows first."""

    def __init__(self, inner: Servable, outcomes: Outcomes, account: Account) -> None:
        super().__init__(inner, outcomes)
        self._account = account
        self._axes = inner.spec.settings.moved_axes
        #: The inner facts, and what has been made of them.
        self._facts: tuple[ModelFacts | None, ModelFacts | None] = (None, None)
        self._parts: dict[Job, Job] = {}
        self._moving: set[asyncio.Future[list[Tensor]]] = set()
        self._closed_reason = ""

    @property
    def facts(self) -> ModelFacts | None:
        if (inner := self.inner.facts) is not self._facts[0] and inner:
            self._facts = inner, replace(inner, signature=moved_back(inner.signature, self._axes))
        return self._facts[1]

    def admit(self, job: Job) -> None:
        job.owner, job.version, job.facts = self, self.spec.version, self.facts
        if job.facts:
            check_request(job.request, job.facts.signature)
        self._move(job, job.request.inputs, True, partial(self._run, job))

    def cancel(self, job: Job, error: EdgeError) -> None:
        if part := self._parts.get(job):
            self.inner.cancel(part, error)
        else:
            self.outcomes.fail(job, error, self.counters)

    def withdraw(self, job: Job) -> bool:
        if job not in self._parts or not self.inner.withdraw(self._parts[job]):
            return False
        del self._parts[job]
        job.done, job.on_done = True, None
        return True

    def status(self) -> ModelSnapshot:
        snapshot, workers = self.inner.status(), []
        for worker in snapshot.workers:
            if report := worker.report:
                sample = tuple(
                    (name, moved_shape(shape, 0, self._axes[name]), data if shape[0] == 1 else None)
                    if name in self._axes
                    else (name, shape, data)
                    for name, shape, data in report.sample
                )
                worker = replace(worker, report=replace(report, sample=sample))
            workers.append(worker)
        return replace(snapshot, facts=self.facts, workers=workers)

    async def close(self, reason: str, at_once: bool) -> None:
        while self._moving and not at_once:
            await asyncio.wait(self._moving)
        self._closed_reason = reason
        await self.inner.close(reason, at_once)

    def _run(self, job: Job, inputs: list[Tensor]) -> None:
        if self._closed_reason:
            self.cancel(job, Unavailable(self._closed_reason))
        elif not (part := self.pass_on(job, replace(job.request, inputs=inputs), self._on_done)).done:
            self._parts[job] = part

    def _on_done(self, part: Job) -> None:
        job = part.parent
        assert job is not None
        self._parts.pop(job, None)
        job.facts = self.facts
        if part.error is not None:
            self.end_like(job, part)
        else:
            self._move(job, part.outputs, False, partial(self._answer, job, part))

    def _answer(self, job: Job, part: Job, outputs: list[Tensor]) -> None:
        part.outputs = outputs
        self.end_like(job, part)

    def _move(self, job: Job, tensors: list[Tensor], to_front: bool, then: Callable[[list[Tensor]], None]) -> None:
        size_bytes = 0
        for tensor in tensors:
            if (axis := self._axes.get(tensor.name)) and tensor.shape[axis * to_front :][:1] != (1,):
                # Each string is an object while it is moved.
                size_bytes += len(tensor.data) * (16 if tensor.datatype == "BYTES" else 1)
        if size_bytes <= _ON_THE_LOOP_BYTES:
            then(moved(tensors, self._axes, to_front=to_front))
            return
        try:
            job.charge = Charge(self._account)
            job.charge.take(size_bytes * (1 if to_front else 2), "moving its batch axis")
        except EdgeError as error:
            self.cancel(job, error)
            return
        moving = asyncio.ensure_future(asyncio.to_thread(moved, tensors, self._axes, to_front=to_front))
        self._moving.add(moving)
        moving.add_done_callback(partial(self._on_moved, job, then))

    def _on_moved(self, job: Job, then: Callable[[list[Tensor]], None], moving: "asyncio.Future[list[Tensor]]") -> None:
        self._moving.discard(moving)
        if moving.exception():
            self.cancel(job, Unavailable("not enough memory for moving its batch axis"))
        elif not job.done:
            then(moving.result())
        if job.done:
            job.charge = None
