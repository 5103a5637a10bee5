"""What each process has or has been promised, summed into the account that requests are charged against."""

import math
from collections.abc import Iterable, Sized
from typing import Protocol

from msgspec import Struct

from edge._native.account import Account
from edge._native.state_table import Row
from edge.core.settings import MIB
from edge.core.spec import ModelSpec

# The fork server, and the libraries that all processes map.
_RUNTIME_BYTES = 96 * MIB


class Slots(Protocol):
    """A worker's shared memory, as its Link has it."""

    input_bytes: int

    @property
    def held(self) -> Sized: ...

    def output_bytes(self) -> int: ...

    def trim(self) -> None: ...


class MemorySnapshot(Struct, frozen=True):
    """Where the budget has gone. What the five parts leave of the limit is free."""

    limit_bytes: int
    margin_bytes: int
    #: The front, the fork server and payload processors.
    server_bytes: int
    #: Loaded models at rest.
    model_bytes: int
    #: What workers hold or may take for their runs and loads.
    run_bytes: int
    #: Bodies, outputs and replies in the front.
    request_bytes: int


class Footprint:
    """What one deployment is known to need."""

    def __init__(self, spec: ModelSpec, has_gpu: bool = False) -> None:
        self.name = spec.name
        self.cap_bytes = (spec.settings.memory_limit_mb or math.inf) * MIB
        #: It may be unloaded to make room. Its pool keeps this up to date.
        self.is_on_demand = False
        #: No load succeeds with less than the first. The second is what a load waits for, if there can be that much.
        self.least_bytes = 0 if has_gpu and spec.settings.device_type != "cpu" else spec.size_bytes
        self.wanted_bytes = 2 * spec.size_bytes + 32 * MIB
        self._estimates = self.least_bytes, self.wanted_bytes
        #: What its latest load took for a while, beyond what it kept. A restart needs that again.
        self.passing_bytes = 0
        #: Weights that its workers map together.
        self.mapped_bytes = 0

    def forget_loads(self) -> None:
        """For when the next load will do less than those that were measured."""
        self.least_bytes, self.wanted_bytes = self._estimates


class Claim:
    """One worker's part of the budget, which it keeps from one process to the next."""

    def __init__(self, footprint: Footprint, row: Row) -> None:
        self.footprint = footprint
        self.row = row
        #: None unless it has a process that has loaded.
        self.slots: Slots | None = None
        #: What that had to itself once it had loaded.
        self.settled_bytes = 0
        #: What its load may take, while it loads.
        self.load_bytes = 0
        #: What it holds or may take beyond `settled_bytes`, as the account has it.
        self.run_bytes = 0
        self.is_awake = self.is_leaving = False
        self.used_at = self.lent_at = -math.inf
        #: The number of the run that a new loan is for.
        self.lent_for_run = 0

    def taken_bytes(self) -> int:
        """Of its allowance: what its runs have left it with, and its output slots."""
        return self.row.taken_bytes + self.slots.output_bytes() if self.slots else 0


class Ledger:
    """The one writer of the account's figures for processes."""

    def __init__(self, limit_bytes: int) -> None:
        self.account = Account(limit_bytes)
        self.claims: set[Claim] = set()
        #: For small requests, so that large ones cannot shut them out.
        self.reserve_bytes = min(limit_bytes // 32, 256 * MIB)
        self.resting_server_bytes = self.model_bytes = 0
        self.limit_name = f"--memory-limit ({limit_bytes // MIB} MiB)"
        # For the kernel's part, and for what is measured late.
        self._margin_bytes = min(limit_bytes // 20, 1024 * MIB)
        self._resting_front_bytes = self._server_bytes = 0

    def snapshot(self) -> MemorySnapshot:
        account = self.account
        run_bytes = account.process_bytes - self._server_bytes - self.model_bytes
        parts = (self._margin_bytes, self._server_bytes - self._margin_bytes, self.model_bytes, run_bytes)
        return MemorySnapshot(account.limit_bytes, *parts, account.held_bytes)

    def measure_server(self, front_bytes: int, other_bytes: int) -> None:
        held_bytes = self.account.held_bytes
        if held_bytes < MIB or front_bytes < self._resting_front_bytes:
            self._resting_front_bytes = front_bytes
        fixed_bytes = self._margin_bytes + _RUNTIME_BYTES + other_bytes
        self.resting_server_bytes = fixed_bytes + self._resting_front_bytes
        # A small request that is answered at once holds no charge, and shows here.
        self._server_bytes = max(self.resting_server_bytes, fixed_bytes + front_bytes - held_bytes)
        self.recount()

    def charge(self, claim: Claim) -> None:
        """Brings the account up to date with one worker's runs."""
        row, run_bytes = claim.row, max(0, claim.load_bytes - claim.settled_bytes)
        if claim.slots:
            # A new allowance applies from the worker's next batch.
            running_bytes = row.applied_bytes if row.busy_since else 0
            run_bytes = max(row.allowance_bytes, running_bytes, claim.taken_bytes()) + claim.slots.input_bytes
        self.account.process_bytes += run_bytes - claim.run_bytes
        claim.run_bytes = run_bytes

    def recount(self) -> None:
        account, claims = self.account, self.claims
        for claim in claims:
            # An idle worker that holds next to nothing stays so.
            if claim.run_bytes > MIB or not claim.slots:
                self.charge(claim)
        self.model_bytes = resting_bytes(claims)
        account.process_bytes = self._server_bytes + self.model_bytes + sum(each.run_bytes for each in claims)
        account.spare_bytes = account.limit_bytes - self.resting_server_bytes - self.model_bytes - self.reserve_bytes


def resting_bytes(claims: Iterable[Claim]) -> int:
    """What these workers take when idle, with the weights that they share counted once."""
    loaded = [claim for claim in claims if claim.settled_bytes]
    footprints = {claim.footprint for claim in loaded}
    return sum(claim.settled_bytes for claim in loaded) + sum(each.mapped_bytes for each in footprints)
