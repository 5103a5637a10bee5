"""A flow behind a gate that stays shut."""

import weakref

from edge._native.account import Account
from edge._native.batcher import Job
from edge.core.errors import Cancelled
from edge.core.inference import InferRequest
from edge.serving.ensemble.flow import Flows, Gate
from edge.serving.ensemble.wiring import Call, Plan
from edge.serving.outcomes import Counters
from edge.serving.router import Router


class Headers(dict):
    """Something of a request's that can be watched."""


def test_a_request_that_ends_while_it_waits_at_a_gate_is_let_go():
    flows = Flows("pipeline", Router(), Counters(), Account(1 << 30), [Gate(0)], False)
    job = Job(InferRequest("pipeline", "", [], headers=Headers()), None, 0.0)
    kept = weakref.ref(job.request.headers)
    flows.start(job, [], Plan([Call(0, "member", "", [], {}, (), [])], [0], [0], [], {}, {}))
    flows.fail(job, Cancelled("the caller left"))
    assert kept() is not None
    del job
    assert kept() is None
