"""Shares one model's requests out among its versions, and marks some to be copied to its shadow. Compiled."""

from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

from edge._native.batcher import Job
from edge.core.inference import BACKGROUND
from edge.serving.servable import Servable

if TYPE_CHECKING:
    from edge.serving.traffic.shadow import Shadow

#: Steps of the golden ratio fill the unit interval evenly, and so does every second or tenth of them. Shares thus hold
#: over a short run, and for each of several callers that take turns.
_STEP = 0.6180339887498949
_REVIEW_EVERY_S = 0.01
#: Each copy costs the front a comparison. This is also how many may come at once.
_COPIES_PER_S = 100.0


class Split:
    """One model's traffic under one set of versions and weights. A change makes another."""

    def __init__(
        self, versions: dict[str, Servable], default: Servable, weights: dict[str, float], shadow: "Shadow | None"
    ) -> None:
        self.shadow = shadow
        #: By version, its part of the requests as of the latest `review`.
        self.shares: dict[str, float] = {}
        self._versions, self._default = versions, default
        self._weights = {version: weight for version, weight in weights.items() if weight and version in versions}
        self._takes_sequences = any(each.spec.sequencing or each.spec.ensemble for each in versions.values())
        self._ready: list[Servable] = []
        self._bounds: list[float] = []
        self._phase = self._review_at = self._copies_at = 0.0
        self._copies = _COPIES_PER_S

    def review(self, now: float) -> None:
        """Gives the share of a version that is not ready to the others, or to the default if there are none."""
        weights = {key: weight for key, weight in self._weights.items() if not self._versions[key].status().reason}
        if not weights:
            waits = self._weights and self._default.status().reason
            weights = self._weights if waits else {self._default.spec.version: 1.0}
        total = sum(weights.values())
        self.shares = {version: weight / total for version, weight in weights.items()}
        self._ready = [self._versions[version] for version in weights]
        self._bounds = list(accumulate(self.shares.values()))[:-1]
        self._review_at = now + _REVIEW_EVERY_S

    def pick(self, now: float) -> Servable:
        if now >= self._review_at:
            self.review(now)
        self._phase = (self._phase + _STEP) % 1.0
        index = 0
        while index < len(self._bounds) and self._phase >= self._bounds[index]:
            index += 1
        return self._ready[index]

    def route(self, job: Job, chosen: Servable | None) -> Servable:
        request = job.request
        step = request.sequence if self._takes_sequences else None
        if step is not None and not step.is_start:
            # The version that holds its sequence takes it from there.
            return self._default
        servable = self.pick(job.arrived) if chosen is None else chosen
        if job.parent is not None and not _fit_alike(servable, self._default):
            # The model that asks was checked against the default.
            servable = self._default
        shadow = self.shadow
        # A copy of some steps would run on another state, and so differ for no fault of the shadow's.
        if shadow is not None and step is None and servable is not shadow.servable and request.priority != BACKGROUND:
            if self._may_copy(job.arrived):
                job.on_done = partial(shadow.follow, job.on_done)
            else:
                shadow.dropped += 1
        return servable

    def _may_copy(self, now: float) -> bool:
        self._copies = min(_COPIES_PER_S, self._copies + (now - self._copies_at) * _COPIES_PER_S)
        self._copies_at = now
        if self._copies < 1:
            return False
        self._copies -= 1
        return True


def _fit_alike(one: Servable, other: Servable) -> bool:
    if one is other:
        return True
    facts, other_facts = one.facts, other.facts
    return facts is not None and other_facts is not None and facts.signature == other_facts.signature
