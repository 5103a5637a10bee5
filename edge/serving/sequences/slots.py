"""Room for sequences in a model that keeps their state in its own processes. It has no clock."""

from collections import OrderedDict
from heapq import heappop, heappush

from edge.serving.sequences.steps import Sequence


class Slots:
    """Each instance holds a fixed number of sequences. Others wait in the backlog, first come, first served."""

    def __init__(self, instances: int, per_instance: int) -> None:
        self.backlog: OrderedDict[Sequence, None] = OrderedDict()
        self._free = [per_instance] * instances
        #: By instance: the rows that were used and are free again, as a heap. The lowest goes first, as in Triton.
        self._gaps: list[list[int]] = [[] for _ in range(instances)]
        self._per_instance = per_instance

    def take(self, sequence: Sequence) -> bool:
        """Whether it has a slot, on the emptiest instance if it had none. If not, it is in the backlog."""
        if sequence.instance is None and (most := max(self._free)):
            sequence.instance = self._free.index(most)
            gaps = self._gaps[sequence.instance]
            sequence.row = heappop(gaps) if gaps else self._per_instance - most
            self._free[sequence.instance] -= 1
        elif sequence.instance is None:
            self.backlog[sequence] = None
        return sequence.instance is not None

    def give_back(self, sequence: Sequence) -> Sequence | None:
        """Frees its slot or its place in the backlog. Returns the sequence that now has the slot, if one waited."""
        self.backlog.pop(sequence, None)
        instance, sequence.instance = sequence.instance, None
        if instance is None:
            return None
        if not self.backlog:
            self._free[instance] += 1
            heappush(self._gaps[instance], sequence.row)
            return None
        successor, _ = self.backlog.popitem(last=False)
        successor.instance, successor.row = instance, sequence.row
        return successor
