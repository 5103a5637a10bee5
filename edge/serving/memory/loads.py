"""When a worker may load and with how much: an estimate before, a limit meanwhile, and a measurement after."""

import math

from edge.core.settings import MIB
from edge.ipc.messages import Loaded
from edge.serving.memory.ledger import Claim, Footprint, Ledger, resting_bytes
from edge.serving.memory.runs import Runs

#: A load that has waited this long for requests to end keeps new large ones out.
PATIENCE_S = 2.0
#: After this long it makes do with what is free, or fails.
LONGEST_WAIT_S = 15.0
# A load that had this part of the most that it can have would hardly do better with the rest.
_NEARLY_ALL = 0.9
#: How every reason starts.
NO_ROOM = "not enough memory"


class Loads:
    """Admits loads in the order in which they ask. Every reason that it returns is fit to be a load's error."""

    def __init__(self, ledger: Ledger, runs: Runs) -> None:
        self._ledger = ledger
        self._account = ledger.account
        self._runs = runs
        #: Those that wait for room, and since when.
        self._waiting: dict[Claim, float] = {}

    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def review(self, now: float) -> None:
        self._fit_limits(bool(self._waiting) or self._account.free_bytes() < self._account.spare_bytes // 2)
        overdue = next((claim for claim, since in self._waiting.items() if now - since >= PATIENCE_S), None)
        self._account.kept_bytes = self._ledger.reserve_bytes + (self._wanted_for(overdue) if overdue else 0)

    def may_begin(self, claim: Claim, now: float) -> bool:
        """Whether `begin` should be called now. That holds as well for a load that it would refuse."""
        if claim.footprint.least_bytes > self._most_for(claim):
            return True
        since, wanted_bytes = self._waiting.setdefault(claim, now), self._wanted_for(claim)
        # Room has been left for a restart, so it does not queue.
        if not claim.settled_bytes and claim is not next(iter(self._waiting)):
            return False
        if self._free_for(claim) < wanted_bytes:
            self._runs.squeeze()
        is_settled = not any(each.load_bytes or each.is_leaving for each in self._ledger.claims)
        return self._free_for(claim) >= wanted_bytes or (is_settled and now - since >= LONGEST_WAIT_S)

    def begin(self, claim: Claim) -> str:
        """Gives a load its room, or returns why there is none."""
        self._waiting.pop(claim, None)
        self._ledger.claims.add(claim)
        footprint, free_bytes = claim.footprint, min(self._free_for(claim), self._most_for(claim))
        if footprint.least_bytes >= free_bytes:
            return self._why_no_room(claim, max(free_bytes, 0))
        given_bytes = min(max(footprint.wanted_bytes, self._free_for(claim) // 2), free_bytes)
        claim.load_bytes = claim.row.load_limit_bytes = given_bytes
        self._ledger.recount()
        return ""

    def outgrew(self, claim: Claim) -> str:
        """A load was stopped at its limit. Returns why the model cannot fit, or nothing if it may with more."""
        footprint, most_bytes = claim.footprint, self._most_for(claim)
        footprint.wanted_bytes = max(footprint.wanted_bytes, 2 * claim.load_bytes)
        if claim.load_bytes < _NEARLY_ALL * most_bytes - MIB:
            footprint.least_bytes = max(footprint.least_bytes, claim.load_bytes + MIB)
            return ""
        # By a margin, or every small change in what is spare would start another try.
        footprint.least_bytes = int(1.05 * most_bytes) + MIB
        return self._why_no_room(claim, most_bytes)

    def end(self, claim: Claim, report: Loaded) -> str:
        """Puts what was measured in the estimate's place. Returns why the model cannot stay, if it cannot."""
        footprint, most_bytes = claim.footprint, self._most_for(claim)
        is_counted = any(each.settled_bytes for each in self._ledger.claims if each.footprint is footprint)
        footprint.least_bytes = report.private_bytes + (0 if is_counted else report.mapped_bytes)
        footprint.wanted_bytes = max(claim.row.load_peak_bytes, footprint.least_bytes) * 5 // 4 + 8 * MIB
        if footprint.least_bytes > most_bytes:
            return self._why_no_room(claim, most_bytes)
        if footprint.least_bytes + (restart_bytes := self._for_restarts(claim)) > self._room_for(claim):
            reason = self._why_no_room(claim, self._room_for(claim))
            footprint.least_bytes += restart_bytes
            return f"{reason}, one of which needs {restart_bytes // MIB} MiB more to load again after a crash"
        footprint.passing_bytes = max(0, claim.row.load_peak_bytes - report.private_bytes)
        footprint.least_bytes, footprint.mapped_bytes = report.private_bytes, report.mapped_bytes
        claim.settled_bytes, claim.load_bytes, claim.row.load_limit_bytes = max(report.private_bytes, 1), 0, 0
        self._ledger.recount()
        return ""

    def stopped(self, claim: Claim) -> None:
        """Its process has ended. The room for its model is kept for the next."""
        claim.slots, claim.load_bytes = None, 0
        self._runs.rest(claim)

    def forget(self, claim: Claim) -> None:
        """Its worker is gone for good."""
        self._waiting.pop(claim, None)
        self._ledger.claims.discard(claim)
        self._ledger.recount()

    def missing_bytes(self) -> int:
        """How much must be unloaded for the load whose turn it is."""
        if not self._waiting:
            return 0
        claim, claims = next(iter(self._waiting)), self._ledger.claims
        coming_bytes = claim.settled_bytes + resting_bytes(each for each in claims if each.is_leaving)
        return self._wanted_for(claim) - self._account.spare_bytes - coming_bytes

    def has_room_for_another(self, footprint: Footprint) -> bool:
        """For a worker that would only add speed, and so may take no more than half of what is spare."""
        return footprint.wanted_bytes <= self._account.spare_bytes // 2

    def fits(self, footprint: Footprint) -> bool:
        """With no other model unloaded for it."""
        return footprint.wanted_bytes <= self._account.spare_bytes

    def _fit_limits(self, is_short: bool) -> None:
        """Keeps each running load's limit at twice what it has taken, and at no more while others need the room."""
        for claim in [each for each in self._ledger.claims if each.load_bytes > each.row.load_peak_bytes]:
            fitting_bytes = max(claim.footprint.wanted_bytes, 2 * claim.row.load_peak_bytes)
            if fitting_bytes > claim.load_bytes:
                most_bytes = min(claim.load_bytes + self._account.free_bytes() // 2, self._most_for(claim))
                fitting_bytes = max(claim.load_bytes, min(fitting_bytes, most_bytes))
            if is_short or fitting_bytes > claim.load_bytes:
                claim.load_bytes = claim.row.load_limit_bytes = fitting_bytes
                self._ledger.charge(claim)

    def _for_restarts(self, claim: Claim) -> int:
        """What a worker that is to stay must leave, so that every other model can still recover."""
        if claim.settled_bytes or claim.footprint.is_on_demand:
            return 0
        others = [each.footprint for each in self._ledger.claims if each.settled_bytes and not each.is_leaving]
        staying = [each for each in others if not each.is_on_demand and each.name != claim.footprint.name]
        return max((each.passing_bytes for each in staying), default=0)

    def _most_for(self, claim: Claim) -> int:
        return int(min(self._room_for(claim), claim.footprint.cap_bytes))

    def _room_for(self, claim: Claim) -> int:
        """Once every other model that can be unloaded is gone."""
        yielding = (
            each
            for each in self._ledger.claims
            if each.is_leaving or (each.footprint.is_on_demand and each.footprint is not claim.footprint)
        )
        return self._account.spare_bytes + claim.settled_bytes + resting_bytes(yielding)

    def _wanted_for(self, claim: Claim) -> int:
        footprint = claim.footprint
        return max(min(footprint.wanted_bytes, int(_NEARLY_ALL * self._most_for(claim))), footprint.least_bytes + 1)

    def _free_for(self, claim: Claim) -> int:
        return self._account.free_bytes(False) - self._ledger.reserve_bytes + claim.settled_bytes

    def _why_no_room(self, claim: Claim, room_bytes: int) -> str:
        footprint, ledger = claim.footprint, self._ledger
        need = f"{NO_ROOM}: it needs about {math.ceil(footprint.least_bytes / MIB)} MiB or more"
        if footprint.least_bytes >= footprint.cap_bytes:
            return f"{need}, which is over memoryLimitMB ({footprint.cap_bytes // MIB:.0f})"
        others = f"the server takes {ledger.resting_server_bytes // MIB} MiB and models {ledger.model_bytes // MIB} MiB"
        return f"{need}, and {room_bytes // MIB} MiB of {ledger.limit_name} is left; {others}"
