"""Admits request bodies against `--max-body-bytes` and the account of memory."""

from edge._native.account import Account, Charge
from edge.core.call import Call
from edge.core.errors import Unavailable
from edge.front.codec_threads import LARGE_BYTES

_NO_ROOM = "the server holds too many large requests (--max-body-bytes)"


class BodyBudget:
    """Bounds the bodies that are held at once, over all transports, from their first byte to their reply.

    Small bodies never wait behind large ones. Codec threads may call `charge`.
    """

    def __init__(self, account: Account, limit_bytes: int) -> None:
        self._account = account
        self._limit_bytes = limit_bytes
        self._reserved_bytes = 0

    def hold(self, call: Call) -> None:
        """Counts a body as far as it has come, until `release`. Raises TooLarge or Unavailable."""
        if call.charge is None:
            call.charge = Charge(self._account, is_body=True)
        self.charge(call.charge, call.size_bytes, 0)

    def release(self, call: Call) -> None:
        call.charge = None

    def charge(self, charge: Charge, size_bytes: int, own_bytes: int) -> None:
        """Sets a charge for a body, or raises and leaves it. `own_bytes` are its call's other charges for one."""
        account, growth_bytes = self._account, size_bytes - charge.size_bytes
        others_bytes = account.body_bytes - charge.size_bytes - own_bytes
        # One body by itself always fits this bound.
        if size_bytes > LARGE_BYTES and growth_bytes > 0 and others_bytes > LARGE_BYTES:
            if account.body_bytes + growth_bytes > self._limit_bytes:
                account.refusals += 1
                raise Unavailable(_NO_ROOM)
            # Bodies leave as much as they take, or none of them would have room to be answered.
            if account.body_bytes + 2 * growth_bytes > account.free_bytes():
                raise account.refusal("this request", size_bytes)
        charge.take(size_bytes, "this request")

    def reserve(self, size_bytes: int) -> bool:
        """Whether a body may have all of its memory before it has come.

        This has a small budget of its own, so that a caller who only announces a body takes nothing from the others.
        """
        if self._reserved_bytes + size_bytes > min(self._limit_bytes, self._account.free_bytes()) // 4:
            return False
        self._reserved_bytes += size_bytes
        return True

    def unreserve(self, size_bytes: int) -> None:
        self._reserved_bytes -= size_bytes
