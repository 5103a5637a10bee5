from asyncio import Transport
from collections.abc import Callable, Iterable
from typing import Any, final

from edge._native.batcher import Job
from edge.core.inference import InferRequest

@final
class RequestStencil:
    def __init__(
        self,
        message: bytes,
        holes: Iterable[tuple[int, int, str, int]],
        request: InferRequest,
        min_body_bytes: int,
        max_body_bytes: int,
    ) -> None: ...
    def read(self, message: bytes, next_request_id: Callable[[], bytes]) -> InferRequest | None: ...

@final
class ReplyStencil:
    def __init__(
        self, head: bytes, body: bytes, holes: Iterable[tuple[int, int, str, int]], job: Job, keeps_id_length: bool
    ) -> None: ...
    def write(self, job: Job, date_line: bytes) -> bytes | None: ...

@final
class Lane:
    is_open: bool
    requests: RequestStencil | None
    replies: ReplyStencil | None
    has_replied: bool
    plain_fd: int
    def __init__(self, connection: Any, server: Any, transport: Transport) -> None: ...
    def data_received(self, data: bytes, /) -> None: ...
    def hand_over(self) -> None: ...
    def close(self) -> None: ...
