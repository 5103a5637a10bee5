"""The main loop of the exporter's process, where the SDK, the network and the disk cannot slow the front."""

import gc
import os
from time import monotonic
from typing import Protocol

from edge.host.priority import give_way
from edge.ipc.parent import Parent
from edge.telemetry.tracing import messages
from edge.telemetry.tracing.config import TraceConfig
from edge.telemetry.tracing.messages import Report, Trace

_REPORT_EVERY_S = 0.25


class Exporter(Protocol):
    def add(self, traces: list[Trace]) -> None: ...

    def settle(self) -> tuple[int, int, str]:
        """Since the last call: how many traces were exported, how many were dropped, and why."""

    def close(self) -> None: ...


def run(parent: Parent) -> None:
    if (first := parent.receive()) is None:
        return
    try:
        with give_way():
            exporter = _open(messages.decode_config(first))
    except Exception as error:
        parent.send(messages.encode(Report(problem=f"{type(error).__name__}: {error}")))
        parent.receive()
        return
    # Spans make no cycles, and garbage collection would walk each several times while it waits for its batch.
    gc.freeze()
    gc.set_threshold(20_000)
    parent.send(messages.encode(Report()))
    unsettled = 0
    while True:
        is_answer = not (unsettled and parent.stays_silent(monotonic() + _REPORT_EVERY_S))
        if is_answer:
            if (message := parent.receive()) is None:
                break
            traces = messages.decode_traces(message)
            exporter.add(traces)
            unsettled += len(traces)
        report = Report(is_answer, *exporter.settle())
        unsettled -= report.exported + report.dropped
        if report != Report():
            parent.send(messages.encode(report))
    exporter.close()
    os._exit(0)


def _open(config: TraceConfig) -> Exporter:
    if config.mode == "triton":
        from edge.telemetry.tracing.triton_file import TraceFiles

        return TraceFiles(config.file)
    from edge.telemetry.tracing.otlp import OtlpExporter

    return OtlpExporter(config)
