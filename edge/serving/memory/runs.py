"""How much each worker may take for its runs: a share while it is at work, and a loan when that is too little."""

import math

from edge.core.errors import EdgeError, TooLarge, Unavailable
from edge.core.settings import MIB
from edge.ipc.messages import ALLOWANCE_MARGIN_BYTES
from edge.serving.memory.ledger import Claim, Ledger

#: A worker's share and its slots go back after this long without work. It frees its own memory a little later.
IDLE_S = 0.5
#: A loan is not cut down sooner, so that the request that needed it gets to run.
LOAN_S = 1.0
# Slots that hold less are not worth faulting in again.
_TRIMMED_SLOT_BYTES = 16 * MIB
# A worker frees no less than this.
_RECALLED_BYTES = 32 * MIB
# A worker that had this part of the most that it can have would hardly do better with the rest.
_NEARLY_ALL = 0.9


class Runs:
    """The one writer of each worker's allowance."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._account = ledger.account
        self._awake: set[Claim] = set()
        self._refusals = 0

    def review(self, now: float, is_awaited: bool) -> None:
        """`is_awaited` says that a load waits for room."""
        is_contended, self._refusals = self._account.refusals > self._refusals, self._account.refusals
        for claim in list(self._awake):
            if not claim.slots or (not claim.slots.held and now - claim.used_at >= IDLE_S):
                self.rest(claim)
            elif now - claim.lent_at >= LOAN_S:
                claim.lent_at = -math.inf
                self._rebalance(claim, is_contended or is_awaited)

    def wake(self, claim: Claim) -> None:
        """An idle worker is about to get a batch."""
        claim.is_awake = True
        self._awake.add(claim)
        self._rebalance(claim, False)

    def rest(self, claim: Claim) -> None:
        claim.is_awake, claim.lent_at, claim.row.allowance_bytes = False, -math.inf, 0
        self._awake.discard(claim)
        if claim.slots and claim.slots.input_bytes + claim.slots.output_bytes() > _TRIMMED_SLOT_BYTES:
            claim.slots.trim()
        self._ledger.charge(claim)

    def make_room(self, claim: Claim, size_bytes: int) -> bool:
        """For a request that has come as far as this worker, and so goes before what workers may use and do not."""
        self._ledger.charge(claim)
        if not self._account.has_room(size_bytes):
            self._ledger.recount()
            self.squeeze()
        return self._account.has_room(size_bytes)

    def squeeze(self) -> None:
        """Takes back what workers may use and do not. One that is in a run keeps it until that ends."""
        for claim in self._awake:
            if claim.lent_at == -math.inf or claim.row.runs_begun >= claim.lent_for_run:
                self._allow(claim, min(claim.row.allowance_bytes, claim.taken_bytes()))

    def recall(self, asker: Claim) -> bool:
        """Has the other workers that are between batches free what they hold. Returns whether that is worth a wait."""
        idle = [each for each in self._ledger.claims if each is not asker and each.slots and not each.slots.held]
        holding = [each for each in idle if each.run_bytes > _RECALLED_BYTES]
        for claim in holding:
            self.rest(claim)
            claim.row.allowance_bytes = 1
        return bool(holding)

    def lend(self, claim: Claim, needed_bytes: int, input_bytes: int, now: float) -> bool:
        """A worker has run out on a batch of `input_bytes`. Returns whether it now has more, and `needed_bytes`."""
        most_bytes = self._most_for(claim)
        if needed_bytes > most_bytes or not claim.slots:
            return False
        self._ledger.recount()
        self._ledger.charge(claim)
        self.squeeze()
        own_bytes = claim.run_bytes - claim.slots.input_bytes - input_bytes
        # In steps, so that two runs that fit together can both have a loan. Outputs are held twice, and rounded up.
        step_bytes = max(2 * claim.row.applied_bytes, 3 * needed_bytes, self._account.spare_bytes // 3)
        given_bytes = min(most_bytes, step_bytes, own_bytes + self._account.free_bytes() * 15 // 16)
        if given_bytes < max(needed_bytes, claim.row.applied_bytes + ALLOWANCE_MARGIN_BYTES):
            self._rebalance(claim, False)
            return False
        claim.lent_at, claim.lent_for_run = now, claim.row.runs_begun + len(claim.slots.held) + 1
        self._allow(claim, given_bytes)
        return True

    def could_fit(self, claim: Claim, needed_bytes: int) -> bool:
        most_bytes = self._most_for(claim)
        return needed_bytes <= most_bytes and claim.row.applied_bytes < _NEARLY_ALL * most_bytes

    def is_clogged(self, claim: Claim) -> bool:
        """After it ran out and freed what it could: whether it keeps so much that only a new process would help."""
        return claim.row.taken_bytes > max(self._most_for(claim) // 2, 2 * ALLOWANCE_MARGIN_BYTES)

    def refusal(self, claim: Claim, needed_bytes: int, detail: str) -> EdgeError:
        """For a request that ran out of memory alone, and cannot be given more."""
        most_bytes, limit = self._most_for(claim), self._ledger.limit_name
        claim.lent_at = -math.inf
        self._rebalance(claim, False)
        if self.could_fit(claim, needed_bytes):
            self._account.refusals += 1
            return Unavailable(f"not enough memory to run this request: other work holds too much of {limit}: {detail}")
        if most_bytes < self._most_for_any():
            limit = f"memoryLimitMB ({claim.footprint.cap_bytes // MIB:.0f})"
        # With no size, something other than this request may have been at fault.
        return (TooLarge if needed_bytes else Unavailable)(
            f"not enough memory to run this request, even alone: {limit} leaves {most_bytes // MIB} MiB for a run: "
            + detail
        )

    def _rebalance(self, claim: Claim, recalls_loan: bool) -> None:
        # One that works alone leaves a share for the next to wake.
        sharers = max(len(self._awake), min(len(self._ledger.claims), 2), 1)
        share_bytes, kept_bytes = self._account.spare_bytes // 2 // sharers, claim.taken_bytes()
        if recalls_loan and kept_bytes > share_bytes + ALLOWANCE_MARGIN_BYTES and claim.slots:
            # The worker frees its own memory when it finds its allowance below what it has.
            claim.slots.trim()
            kept_bytes = 0
        affordable_bytes = claim.run_bytes + self._account.free_bytes() // 2
        self._allow(claim, max(kept_bytes, min(share_bytes, affordable_bytes)))

    def _allow(self, claim: Claim, size_bytes: int) -> None:
        # To a worker, 0 means no change.
        claim.row.allowance_bytes = max(min(size_bytes, self._most_for(claim)), 1)
        self._ledger.charge(claim)

    def _most_for_any(self) -> int:
        return max(self._account.spare_bytes * 7 // 8, 0)

    def _most_for(self, claim: Claim) -> int:
        resting_bytes = claim.settled_bytes + claim.footprint.mapped_bytes + ALLOWANCE_MARGIN_BYTES
        return int(max(0, min(self._most_for_any(), claim.footprint.cap_bytes - resting_bytes)))
