from typing import Any, Literal, final

@final
class HeaderLines:
    made_up_id: bytes | None
    def get(self, name: bytes, default: Any = None) -> Any: ...
    def items(self) -> list[tuple[bytes, bytes]]: ...
    def __contains__(self, name: object, /) -> bool: ...

@final
class Parser:
    method: bytes
    url: bytes
    is_http_10: bool
    is_idle: bool
    remaining_bytes: int
    def feed(self, data: bytes) -> None: ...
    def next(self) -> HeaderLines | bytes | Literal[True] | None: ...
