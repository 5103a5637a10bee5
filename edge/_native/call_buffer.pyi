from collections.abc import Callable, Sequence
from typing import Any, final

from edge.core.inference import Headers, Outcome

@final
class CallBuffer:
    def __init__(
        self,
        call_type: Callable[..., Any],
        spec: Any,
        most_calls: int,
        most_bytes: int,
        id_prefix: str,
        allowed_headers: Callable[[Headers], dict[str, str]] | None,
        is_replay: Callable[[Headers], bool],
        on_half_full: Callable[[], None],
    ) -> None: ...
    @property
    def size_bytes(self) -> int: ...
    @property
    def dropped(self) -> int: ...
    def __len__(self) -> int: ...
    def observe(self, outcomes: Sequence[Outcome], /) -> None: ...
    def oldest(self, most_calls: int, most_bytes: int, /) -> tuple[list[Any], int]: ...
    def release(self, count: int, /) -> None: ...
