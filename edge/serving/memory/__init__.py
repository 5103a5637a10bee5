"""The memory budget: shares `--memory-limit` out among the server, its models, their runs and the requests.

What the server and the loaded models leave is spare. Workers that are at work share half of that, and one that runs out
may borrow most of the rest. Requests hold charges against whatever is not given out. There is no clock and no timer.
"""

from edge.serving.memory.ledger import Ledger
from edge.serving.memory.loads import Loads
from edge.serving.memory.runs import Runs


class MemoryBudget:
    """The ledger, and the two policies that draw on it."""

    def __init__(self, limit_bytes: int) -> None:
        self.ledger = Ledger(limit_bytes)
        self.account = self.ledger.account
        self.runs = Runs(self.ledger)
        self.loads = Loads(self.ledger, self.runs)

    def review(self, front_bytes: int, other_bytes: int, now: float) -> None:
        """Called a few times a second, with the front's own memory and that of the children that are not workers."""
        self.ledger.measure_server(front_bytes, other_bytes)
        self.runs.review(now, self.loads.is_waiting())
        self.loads.review(now)
