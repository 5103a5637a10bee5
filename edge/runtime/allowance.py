"""Holds a worker to the memory that the front allows it, so that a run that needs more fails and kills nothing.

The cap is RLIMIT_DATA, which needs no privileges. It counts private memory that can be written, and so leaves out the
address ranges that CUDA only reserves. It leaves out shared memory too, so the output slots are taken off it by hand.
"""

import contextlib
import ctypes
import gc
import os
import resource
import sys
from collections.abc import Callable

from edge._native.data_limit import limit_data
from edge._native.state_table import Row
from edge.core.settings import MIB
from edge.host.proc import OwnMemory
from edge.ipc.messages import ALLOWANCE_MARGIN_BYTES
from edge.ipc.slot import Slot
from edge.runtime.model import RunFailure

# Less is not worth faulting in again.
_SURPLUS_BYTES = 32 * MIB


class Allowance:
    """It counts from the end of the load. `release` frees what the model keeps between runs."""

    def __init__(self, row: Row, slots: list[Slot], release: Callable[[], None]) -> None:
        #: It holds enough that `give_back` is worth calling once it is idle.
        self.has_surplus = False
        self._row = row
        self._release = release
        self._memory = OwnMemory()
        self._base_bytes, self._resident_base_bytes = self._memory.data_bytes(), self._memory.anonymous_bytes()
        outer_bytes = resource.getrlimit(resource.RLIMIT_DATA)[0]
        self._outer_bytes = sys.maxsize if outer_bytes == resource.RLIM_INFINITY else outer_bytes
        #: How far each output slot has been written.
        self._slot_bytes = dict.fromkeys(slots, 0)
        self._applied_bytes = self._taken_bytes = self._kept_bytes = 0

    def follow(self) -> None:
        """Before each batch: applies what the front now allows."""
        allowed_bytes = self._row.allowance_bytes
        if allowed_bytes != self._applied_bytes and allowed_bytes:
            self._applied_bytes = self._row.applied_bytes = allowed_bytes
            if self._total_bytes() > allowed_bytes + ALLOWANCE_MARGIN_BYTES // 2:
                self.give_back()
            self._set_cap()

    def after_shortage(self, needed_bytes: int) -> int:
        """Frees what the run took. Returns the size that was refused if the cap explains that, and else 0."""
        self.measure()
        is_explained = self._total_bytes() + needed_bytes >= 0.9 * self._applied_bytes
        self.give_back()
        return needed_bytes if is_explained else 0

    def is_recalled(self) -> bool:
        """While it is idle: whether the front wants back what it holds."""
        return 0 < self._row.allowance_bytes < self._total_bytes() - ALLOWANCE_MARGIN_BYTES

    def make_room_for_copy(self, output_bytes: int) -> None:
        """The front is about to copy these outputs. Where memory is tight, the model's own copy goes first."""
        if output_bytes > _SURPLUS_BYTES and self._total_bytes() + output_bytes > self._applied_bytes > 0:
            self.give_back()

    def fill_slot(self, slot: Slot, size_bytes: int) -> None:
        """Before an output slot is written as far as this. Raises RunFailure."""
        if size_bytes > (had_bytes := self._slot_bytes[slot]) + MIB and self._applied_bytes:
            self.measure()
            if self._total_bytes() + size_bytes - had_bytes > self._applied_bytes + ALLOWANCE_MARGIN_BYTES // 2:
                # The model's own copy of them comes first.
                raise RunFailure("out_of_memory", f"its outputs take {size_bytes // MIB} MiB", 2 * size_bytes)
            self._slot_bytes[slot] = size_bytes
            self._set_cap()

    def measure(self) -> None:
        mapped_bytes = self._memory.data_bytes() - self._base_bytes
        self._taken_bytes = self._row.taken_bytes = max(mapped_bytes, self._resident_bytes())
        self.has_surplus = self._total_bytes() > self._kept_bytes + _SURPLUS_BYTES

    def give_back(self) -> None:
        """Frees all that runs have left behind. The slots are the front's to empty, since it knows which are in use."""
        with contextlib.suppress(MemoryError):
            self._release()
        gc.collect()
        trim_heap()
        self._slot_bytes = {slot: slot.filled_bytes() for slot in self._slot_bytes}
        # What is still mapped and was never touched, such as the stacks of new threads, is not held against it.
        self._base_bytes = self._memory.data_bytes() - self._resident_bytes()
        self.measure()
        self._kept_bytes, self.has_surplus = self._taken_bytes, False
        self._set_cap()

    def _resident_bytes(self) -> int:
        return max(0, self._memory.anonymous_bytes() - self._resident_base_bytes)

    def _total_bytes(self) -> int:
        return self._taken_bytes + sum(self._slot_bytes.values())

    def _set_cap(self) -> None:
        if self._base_bytes and self._applied_bytes:
            room_bytes = max(self._applied_bytes - sum(self._slot_bytes.values()), self._kept_bytes)
            cap_bytes = min(self._base_bytes + room_bytes + ALLOWANCE_MARGIN_BYTES, self._outer_bytes)
            # The arena's table for a region takes a 32nd of its size.
            overdraft_bytes = max(0, room_bytes - self._taken_bytes) // 20 + MIB
            limit_data(cap_bytes - overdraft_bytes, cap_bytes)


def trim_heap() -> None:
    # Only glibc has it.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def go_first_when_memory_ends() -> None:
    """Has the kernel kill this process before the front. Raising the score needs no privileges."""
    with contextlib.suppress(OSError):
        score = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
        try:
            os.write(score, b"1000")
        finally:
            os.close(score)
