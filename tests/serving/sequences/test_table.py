import pytest

from edge._native.account import Account
from edge.core.errors import Unavailable
from edge.core.spec import ModelSpec
from edge.serving.sequences.table import Table


def test_state_leaves_the_room_of_small_requests_and_is_given_back_when_it_expires():
    account = Account(1 << 20)
    account.kept_bytes = 1 << 19
    table = Table(ModelSpec(name="m", version="1", path=""), account, None, print)
    with pytest.raises(Unavailable, match="not enough memory for its state"):
        for number in range(20):
            sequence = table.open(number)
            table.charge(sequence.charge, 50_000, "its state")
            sequence.state = []
            table.rest(sequence, now=number)
    assert number == 10
    assert account.has_room(60_000)
    table.rest(sequence, now=10)
    table.expire(64.5)
    assert list(table.by_id) == [5, 6, 7, 8, 9]
    table.expire(70)
    assert account.held_bytes == 0
