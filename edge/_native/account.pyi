from typing import Final, final

from edge.core.errors import EdgeError

@final
class Account:
    limit_bytes: Final[int]
    #: The sum of all charges, and of those that are for bodies.
    held_bytes: Final[int]
    body_bytes: Final[int]
    #: What the processes themselves have, or may take without asking.
    process_bytes: int
    #: What only small requests, of up to 64 KiB, may use.
    kept_bytes: int
    #: What one request could have if nothing else ran.
    spare_bytes: int
    #: How often work was refused that would have fitted alone.
    refusals: int
    def __init__(self, limit_bytes: int) -> None: ...
    def free_bytes(self, is_large: bool = True) -> int: ...
    def has_room(self, size_bytes: int) -> bool: ...
    def refusal(self, what: str, size_bytes: int) -> EdgeError: ...

@final
class Charge:
    size_bytes: Final[int]
    def __init__(self, account: Account, is_body: bool = False) -> None: ...
    def set(self, size_bytes: int) -> None: ...
    def take(self, size_bytes: int, what: str) -> None: ...
