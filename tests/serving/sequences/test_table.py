from types import SimpleNamespace

import pytest

from edge._native.account import Account
from edge.core.errors import Unavailable
from edge.core.spec import ModelSettings, ModelSpec
from edge.serving.sequences.budget import SequenceBudget
from edge.serving.sequences.slots import Slots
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


def test_sequences_that_have_failed_give_way_to_new_ones():
    spec = ModelSpec(name="m", version="1", path="", settings=ModelSettings(max_sequences=3))
    table = Table(spec, SequenceBudget(Account(1 << 20)), None, print)
    for number in range(20):
        sequence = table.open(number)
        sequence.state = []
        table.rest(sequence, now=0)
        if number not in (0, 18, 19):
            table.end(sequence, "its caller left")
    assert list(table.by_id) == [0, 18, 19]
    with pytest.raises(Unavailable, match="maxSequences"):
        table.open(20)


def test_a_row_is_not_given_away_while_a_step_for_it_is_with_the_model():
    slots, woken = Slots(1, 1), []
    table = Table(ModelSpec(name="m", version="1", path=""), SequenceBudget(Account(1 << 20)), slots, woken.append)
    first, second = table.open(1), table.open(2)
    assert (slots.take(first), slots.take(second)) == (True, False)
    first.steps.append(SimpleNamespace(part="queued"))
    table.end(first, "an earlier answer was lost")
    assert not woken
    first.steps.clear()
    table.rest(first, now=0)
    assert woken == [second]
