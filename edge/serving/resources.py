"""What all deployments share: the machine, the bounds on waiting requests, and where requests end."""

import os

from msgspec import Struct

from edge._native.batcher import Budget
from edge.core.spec import ModelSpec
from edge.processes.supervisor import Supervisor
from edge.serving.copies import CopyFolders
from edge.serving.memory import MemoryBudget
from edge.serving.outcomes import Outcomes
from edge.serving.residency import Residency, Resident
from edge.serving.router import Router


class Machine:
    """The supervisor, the cores, the memory and the folders that workers use."""

    def __init__(self, supervisor: Supervisor, cores: int, memory_bytes: int, state_dir: str) -> None:
        self.supervisor = supervisor
        self.cores = cores
        self.memory = MemoryBudget(memory_bytes)
        #: It may have one: the first is a card's, the second a Jetson's and the third that of WSL.
        self.has_gpu = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/nvmap", "/dev/dxg")))
        self.cache_dir = os.path.join(state_dir, "engines")
        # Hidden, so that a state folder inside a model's does not look like a change to the model.
        self.copies = CopyFolders(os.path.join(os.path.abspath(state_dir), ".snapshots"))
        self.pools: set[Resident] = set()

    def share_cores(self, spec: ModelSpec) -> tuple[int, bool]:
        """Threads for one of this model's workers, and whether they may spin: only if the front keeps a core."""
        # The two sides of a reload count once.
        specs = {(pool.spec.name, pool.spec.version): pool.spec.settings for pool in self.pools if pool.workers}
        share = max(1, self.cores // max(1, sum(settings.worker_limit for settings in specs.values())))
        in_all = sum(settings.worker_limit * (settings.intra_op_threads or share) for settings in specs.values())
        return spec.settings.intra_op_threads or share, in_all < self.cores


class SharedResources(Struct, frozen=True):
    machine: Machine
    outcomes: Outcomes
    #: For the requests that one model makes of another.
    router: Router
    residency: Residency
    budget: Budget
    max_model_queue_bytes: int
