"""Picks a server's fastest settings for a workload by trying each briefly, and remembers the choice."""

import hashlib

import msgspec

from bench.h2load import load_for
from bench.host import BUILD, describe_machine, say
from bench.process import serving
from bench.samples import Model
from bench.servers.base import Deployment, Server, Settings
from bench.workloads import Workload

TRIAL_S = 1


class Trial(msgspec.Struct, frozen=True):
    settings: Settings
    #: None where there was nothing to choose between.
    rate: float | None = None


def sweep(server: Server, workload: Workload, model: Model, *, again: bool) -> list[Trial]:
    """The trials, fastest first. They are kept until the machine, the versions or the candidates change."""
    candidates = server.candidates(workload)
    if len(candidates) == 1:
        return [Trial(candidates[0])]
    key = msgspec.json.encode([describe_machine(), server.install(), workload, model.samples[0], candidates])
    kept = BUILD / "sweeps" / f"{server.name}-{workload.name}-{hashlib.sha256(key).hexdigest()[:12]}.json"
    if kept.exists() and not again:
        return msgspec.json.decode(kept.read_bytes(), type=list[Trial])
    say(f"Trying {len(candidates)} settings of {server.name} on {workload.name}")
    deployments = [Deployment(f"trial{index}", model, settings) for index, settings in enumerate(candidates)]
    trials: list[Trial] = []
    with serving(server, deployments) as running:
        for deployment in deployments:
            load = load_for(running, deployment, workload)
            load.warm_up(0.3 if trials else min(server.warmup_s, 5))
            trials.append(Trial(deployment.settings, load.measure(TRIAL_S).rate))
    trials.sort(key=lambda trial: trial.rate or 0, reverse=True)
    kept.parent.mkdir(parents=True, exist_ok=True)
    kept.write_bytes(msgspec.json.encode(trials))
    return trials
