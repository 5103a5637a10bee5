"""The memory that the sequences of all models may hold."""

from edge._native.account import Account, Charge
from edge.core.errors import Unavailable

#: What a sequence's or a waiting step's own objects cost.
_OVERHEAD_BYTES = 2048


class SequenceBudget:
    """Part of the server's account. State lasts, so it gets only half of what is spare: its steps need the rest."""

    def __init__(self, account: Account) -> None:
        self.account = account
        #: Only counts.
        self.own = Account(0)


class SequenceCharge:
    """The bytes of one sequence's state, or of one waiting step. They count for as long as this object lives."""

    def __init__(self, budget: SequenceBudget) -> None:
        self._budget = budget
        self._charges = Charge(budget.account), Charge(budget.own)

    def take(self, size_bytes: int, what: str) -> None:
        """Raises EdgeError, and then changes nothing. It never takes the room that is kept for small requests."""
        account, size_bytes = self._budget.account, size_bytes + _OVERHEAD_BYTES
        if (growth_bytes := size_bytes - self._charges[0].size_bytes) > 0:
            if growth_bytes > account.free_bytes(True):
                raise account.refusal(what, size_bytes)
            if (held_bytes := self._budget.own.held_bytes) + growth_bytes > account.spare_bytes // 2:
                raise Unavailable(
                    f"not enough memory for {what}: it needs {-(-size_bytes >> 20)} MiB, and sequences hold "
                    f"{held_bytes >> 20} of the {account.spare_bytes >> 21} MiB that --memory-limit leaves them"
                )
        for charge in self._charges:
            charge.set(size_bytes)

    def release(self) -> None:
        for charge in self._charges:
            charge.set(0)
