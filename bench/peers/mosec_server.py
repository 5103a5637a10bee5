"""The program that mosec runs. `BENCH_ROUTES` holds each route's model and batching settings, as JSON."""

import json
import os

from mosec import Server, Worker  # type: ignore[import-not-found]

from bench.peers.bodies import answer
from bench.peers.session import Session


class Inference(Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._session = Session(os.environ["BENCH_MODEL"])

    def deserialize(self, data: bytes) -> bytes:
        return data

    def serialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes | list[bytes]) -> bytes | list[bytes]:
        return answer(self._session, data) if isinstance(data, list) else answer(self._session, [data])[0]


def main() -> None:
    server = Server()
    for route, (path, settings) in json.loads(os.environ["BENCH_ROUTES"]).items():
        server.append_worker(Inference, route=route, env=[{"BENCH_MODEL": path}], **settings)
    server.run()


if __name__ == "__main__":
    main()
