"""What the exchange asks of tracing: whether to record a request, and what to do with its times. Compiled."""

import math
import re
from collections.abc import Mapping, Sequence
from random import getrandbits
from typing import Any

from edge._native.batcher import Job
from edge.core.errors import EdgeError
from edge.core.inference import Headers
from edge.host.logs import log
from edge.processes.supervisor import Supervisor
from edge.telemetry.tracing.buffer import TraceBuffer
from edge.telemetry.tracing.config import TraceConfig
from edge.telemetry.tracing.recording import Recording
from edge.telemetry.tracing.rules import Rule, Rules
from edge.telemetry.tracing.slow_requests import SlowRequests

# W3C Trace Context. A later version may have more fields.
_TRACEPARENT = re.compile(
    rb"(?!ff|00.{54})[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-|$)"
)
_USUAL_BYTES, _MAX_STATE_BYTES = 55, 512


class Tracer:
    """Chooses the requests to trace, and passes on finished ones: to the exporter, and to the list of slow ones."""

    def __init__(self, config: TraceConfig, slow_request_ms: float, supervisor: Supervisor) -> None:
        self.rules = Rules(config)
        self.slow = SlowRequests()
        self.slow_s = slow_request_ms / 1000 or math.inf
        #: A TraceFeed, from when any rule is first on. Until then it is None, and its module is not imported.
        self.feed: Any = None
        self._buffer: TraceBuffer
        self._config, self._supervisor = config, supervisor
        self._has_contexts, self._follows_parent = config.mode == "opentelemetry", config.follows_parent
        for warning in config.warnings:
            log.warning("%s", warning)
        self._feed_if_on()

    def begin(self, model: str, headers: Headers) -> Recording | None:
        """Asked once for each request, while `rules.is_on`."""
        rule = self.rules.of(model)
        if not rule.is_on:
            return None
        header = headers.get(b"traceparent") if self._has_contexts else None
        if header is not None:
            # Behind a mesh nearly every request says that it is not sampled.
            if self._follows_parent and len(header) == _USUAL_BYTES and header.endswith(b"-00"):
                return None
            if parent := _TRACEPARENT.match(header):
                return self._continue(rule, parent, headers)
        return self._take(rule) if rule.is_due() else None

    def end(self, recording: Recording | None, job: Job, error: EdgeError | None, began: float, ended: float) -> None:
        """For a request that was recorded, or took over `slow_s`. `error` is what its caller got."""
        try:
            if recording is not None:
                self._buffer.add(recording.finish(job, error, began, ended), recording.tensor_bytes)
            if ended - began > self.slow_s:
                self.slow.add(job, error, began, ended, "" if recording is None else recording.trace_id)
        except Exception:
            log.exception("a request could not be traced")

    def change(self, model: str, changes: Mapping[str, Sequence[str]]) -> None:
        """As `Rules.change`."""
        self.rules.change(model, changes)
        self._feed_if_on()

    async def close(self, deadline: float) -> None:
        if self.feed is not None:
            await self.feed.close(deadline)

    def _continue(self, rule: Rule, parent: re.Match[bytes], headers: Headers) -> Recording | None:
        if self._follows_parent:
            is_sampled = bool(int(parent[3], 16) & 1)
        else:
            # The SDK's rule, so that services with one ratio keep the same traces.
            rate = rule.sampling.trace_rate
            is_sampled = bool(rate) and int(parent[1][16:], 16) < round((1 << 64) / rate)
        if not is_sampled or not self._buffer.admits():
            return None
        state = headers.get(b"tracestate", b"")
        state = state if len(state) <= _MAX_STATE_BYTES else state[: _MAX_STATE_BYTES + 1].rpartition(b",")[0]
        return Recording(parent[1].decode(), parent[2].decode(), state.decode("latin-1"), rule.sampling, False)

    def _take(self, rule: Rule) -> Recording | None:
        allowance = rule.allowance
        if allowance.left == 0 or not self._buffer.admits():
            return None
        allowance.left -= allowance.left > 0
        trace_id = getrandbits(128).to_bytes(16).hex() if self._has_contexts else ""
        return Recording(trace_id, "", "", rule.sampling, allowance.left == 0)

    def _feed_if_on(self) -> None:
        if self.feed is None and self.rules.is_on:
            from edge.telemetry.tracing import feed

            self.feed = feed.TraceFeed(self._supervisor, self._config)
            self._buffer = self.feed.buffer
