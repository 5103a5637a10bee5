"""The handler that TorchServe runs."""

import logging
from typing import Any

from bench.peers.bodies import answer
from bench.peers.session import Session


class Handler:
    def initialize(self, context: Any) -> None:
        self._session = Session(context.model_yaml_config["onnxPath"])
        # The worker would otherwise print several lines a batch, for the Java side to parse.
        logging.disable(logging.INFO)

    def handle(self, requests: list[dict[str, bytes]], context: Any) -> list[bytes]:
        return answer(self._session, [request["body"] for request in requests])
