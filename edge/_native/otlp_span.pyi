from typing import final

@final
class SpanWriter:
    def __init__(self, trace_id: bytes, state: str, epoch_ns: int) -> None: ...
    def write(
        self,
        name: str,
        span_id: int,
        parent_id: int,
        began: float,
        ended: float,
        attributes: dict[str, str | int] | None = None,
        error: str = "",
        is_root: bool = False,
    ) -> bytes: ...
