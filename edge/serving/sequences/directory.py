"""Which version holds which sequence, so that an open one outlasts a reload or a new default version."""

from collections.abc import Callable
from contextlib import suppress

from edge._native.account import Account
from edge.core.errors import EdgeError
from edge.core.inference import GRPC_STREAM_INFER, InferRequest
from edge.core.spec import ModelSettings
from edge.host.logs import log
from edge.serving.router import Router
from edge.serving.sequences.budget import SequenceBudget
from edge.serving.sequences.sequencer import Sequencer
from edge.serving.servable import Servable


class Directory:
    """The Sequencers of each model: those that are routed to, and replaced ones that still have open sequences."""

    def __init__(self, router: Router, account: Account) -> None:
        self.budget = SequenceBudget(account)
        self._router = router
        #: By name, newest first.
        self._sequencers: dict[str, list[Sequencer]] = {}
        #: By ensemble: the one that its steps go through. It keeps no state, but sees the gaps that a member cannot.
        self._gates: dict[Servable, Sequencer] = {}

    def add(self, name: str, sequencer: Sequencer) -> None:
        self._sequencers.setdefault(name, []).insert(0, sequencer)

    def choose(self, request: InferRequest, routed: Servable | None) -> Servable | None:
        """The version for a step: the one that holds its sequence. A start goes where it was routed, and ends that."""
        flags = request.sequence
        assert flags is not None
        if routed is not None and routed.spec.ensemble and (members := self._with_sequences(routed, set())):
            if (gate := self._gates.get(routed)) is None:
                gate = self._gates[routed] = Sequencer(routed, self._router.outcomes, self.budget)
                self.add(request.model, gate)
            # It must not refuse a step that a member would take.
            gate.table.idle_timeout_s = max([each.sequence_idle_timeout_s for each in members])
            routed, gate.table.most = gate, max([each.max_sequences for each in members])
        for sequencer in list(self._sequencers.get(request.model, ())):
            sequence = sequencer.table.by_id.get(flags.id)
            if sequence is None or sequence.address is None:
                continue
            if request.version in (sequence.address, sequencer.spec.version):
                if not flags.is_start or sequence.is_closed_to(request):
                    return sequencer
                if sequencer is not routed and routed is not None:
                    sequencer.release(sequence)
        return routed

    def note_refusal(self, request: InferRequest, error: EdgeError) -> None:
        """For a call that failed before it was decoded."""
        if request.method == GRPC_STREAM_INFER:
            for sequencer in list(self._sequencers.get(request.model, ())):
                sequencer.end_streamed(request.headers, error)

    def retire(self, name: str, servable: Servable, close: Callable[[], None]) -> None:
        """Calls `close` for a version that is no longer routed to: now, or when its last sequence has ended."""
        servable = self._gates.pop(servable, servable)
        if not isinstance(servable, Sequencer):
            close()
            return

        def finish() -> None:
            servable.table.on_empty = None
            self._sequencers[name].remove(servable)
            if not self._sequencers[name]:
                del self._sequencers[name]
            close()

        servable.table.on_empty = finish
        if count := len(servable.table.by_id):
            log.info(
                "%s/%s is replaced, and stays loaded for its open sequences: %d", name, servable.spec.version, count
            )
        else:
            finish()

    def end_all(self, name: str) -> None:
        """For a model that is unloaded: its retired versions wait for no more steps."""
        for sequencer in list(self._sequencers.get(name, ())):
            if sequencer.table.on_empty:
                sequencer.table.on_empty()

    def count_retired(self) -> dict[str, int]:
        """By model: the open sequences on versions that are no longer routed to."""
        return {
            name: sum(len(each.table.by_id) for each in sequencers if each.table.on_empty)
            for name, sequencers in self._sequencers.items()
        }

    def _with_sequences(self, servable: Servable, seen: set[Servable]) -> list[ModelSettings]:
        """The settings of those that have sequences, among it and all of its members."""
        spec = servable.spec
        found = [spec.settings] if spec.sequencing else []
        seen.add(servable)
        for step in spec.ensemble.steps if spec.ensemble else ():
            with suppress(EdgeError):
                if (member := self._router.find(step.model, step.version)) not in seen:
                    found += self._with_sequences(member, seen)
        return found
