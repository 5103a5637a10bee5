import pytest

from edge._native.account import Account
from edge.core.errors import Unavailable
from edge.core.spec import ModelSpec
from edge.serving.sequences.budget import SequenceBudget
from edge.serving.sequences.table import Table


def test_state_leaves_room_for_steps_and_is_given_back_when_it_expires():
    account = Account(1 << 20)
    table = Table(ModelSpec(name="m", version="1", path=""), SequenceBudget(account), None, print)

    def start(number):
        sequence = table.open(number)
        sequence.charge.take(50_000, "its state")
        sequence.state = []
        table.rest(sequence, now=number)

    for number in range(10):
        start(number)
    with pytest.raises(Unavailable, match="not enough memory for its state"):
        start(10)
    table.rest(table.by_id[10], now=10)
    assert account.has_room(500_000)
    # An open sequence goes on, since its state does not grow.
    table.by_id[0].charge.take(50_000, "its state")
    table.expire(64.5)
    assert list(table.by_id) == [5, 6, 7, 8, 9]
    table.expire(70)
    assert account.held_bytes == 0
