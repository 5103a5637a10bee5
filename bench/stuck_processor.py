"""A payload processor that never finishes its first payload."""

import threading

from edge.payloads import Payload, PayloadProcessor


class Stuck(PayloadProcessor):
    def process(self, payload: Payload) -> None:
        threading.Event().wait()
