"""Priority levels and their policies, from a config.pbtxt to the order in which a real worker is given requests."""

import pytest
import tritonclient.grpc as grpcclient

from tests.support.puppets import Puppet
from tests.support.server import Server

CONFIG = """
max_batch_size: 1
dynamic_batching {
  priority_levels: 4
  default_priority_level: 2
  default_queue_policy {max_queue_size: 2}
  priority_queue_policy {
    key: 3
    value {timeout_action: DELAY allow_timeout_override: true}
  }
  priority_queue_policy {key: 4 value {default_timeout_microseconds: 1000}}
}
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    puppet = Puppet(repository)
    (puppet.path.parent / "config.pbtxt").write_text(CONFIG)
    with Server(repository) as puppet.server:
        yield puppet


def order_of(model, **parameters):
    """Queues one request for each name, with these parameters, and returns the order in which they ran."""
    running = model.occupy()
    calls = [model.send(name, parameters=given) for name, given in parameters.items()]
    model.server.wait_until(lambda: model.ask("expires", parameters={"priority": 4}).status == 503)
    model.release(running)
    assert [call.reply()[:2] for call in calls] == [(200, [name]) for name in parameters]
    return "".join(model.history()[-len(calls) :])


def test_levels_are_served_in_order_and_an_unknown_one_is_the_default(model):
    assert (
        order_of(model, a={"priority": 3}, b={}, c={"priority": 1}, d={"priority": 2**63}, e={"priority": 1}) == "cebda"
    )


def test_a_late_request_goes_behind_its_level_under_delay_and_still_runs(model):
    assert order_of(model, a={"priority": 3, "timeout": 1}, b={"priority": 3}) == "ba"


def test_a_timeout_counts_only_where_the_policy_allows_it(model):
    assert order_of(model, a={"timeout": 1}, b={}) == "ab"


def test_each_level_has_its_own_size_and_timeout(model):
    running = model.occupy()
    queued = [model.send("usual") for _ in range(2)]
    full, late = model.ask("excess"), model.ask("late", parameters={"priority": 4})
    queued.append(model.send("urgent", parameters={"priority": 1}))
    model.release(running)
    assert (full.status, late.status) == (503, 503) and [call.reply().status for call in queued] == [200] * 3
    assert "Exceeds maximum queue size" in full.content and "Request timeout expired" in late.content


def test_grpc_shows_the_levels(model):
    with grpcclient.InferenceServerClient(model.server.grpc_address) as client:
        batching = client.get_model_config(model.name).config.dynamic_batching
    assert (batching.priority_levels, batching.default_priority_level) == (4, 2)
    assert batching.priority_queue_policy[4].default_timeout_microseconds == 1000
