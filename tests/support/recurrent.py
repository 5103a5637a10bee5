"""Small models with state, and calls that are steps of a sequence."""

import numpy as np
import onnx

from tests.support import grpc_calls
from tests.support.graphs import TRIGGER
from tests.support.server import tensor


def parse(text):
    return onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)


def voice_like():
    """As Silero VAD is made: a scalar that picks a branch, and state that is batched on axis 1."""
    return parse("""
    voice (float[n, 4] x, float[2, n, 4] h, int64 rate) => (float[n, 4] y, float[2, n, 4] hn)
    <int64 high = {16000}, float[2, 1, 1] decay = {0.9, -0.7}> {
        is_high = Equal(rate, high)
        hn = If(is_high) <
            then_branch = fast() => (float[2, n, 4] a) { kept = Mul(h, decay) sum = Add(kept, x) a = Sin(sum) },
            else_branch = slow() => (float[2, n, 4] b) { difference = Sub(h, x) b = Sin(difference) }
        >
        y = ReduceMean<axes = [0], keepdims = 0>(hn)
    }""")


def total(scale=1.0):
    """y = scale * the sum of `x` [n, m] so far. It rejects TRIGGER, and is slow for x far below -1000."""
    return parse(f"""
    total (float[n, m] x, float[n, 1] sum) => (float[n, 1] y, float[n, 1] next)
    <int64[1] one = {{1}}, float scale = {{{scale}}}, float trigger = {{{TRIGGER}}}, float[1] zero = {{0.0}},
     float free = {{-1000.0}}, bool go = {{1}}> {{
        own = ReduceSum(x, one)
        is_bad = Equal(own, trigger)
        index = Cast<to = 7>(is_bad)
        nothing = Gather(zero, index)
        least = ReduceMin<keepdims = 0>(x)
        excess = Sub(free, least)
        count = Cast<to = 7>(excess)
        waited = Loop(count, go, nothing) <
            body = step(int64 i, bool c, float[n, 1] v) => (bool d, float[n, 1] w) {{ d = Identity(c) w = Identity(v) }}
        >
        next = Sum(sum, own, waited)
        y = Mul(next, scale)
    }}""")


def controlled():
    """`seen` holds the three flags and the id. `y` is the state after `x` has been added to it."""
    return parse("""
    controlled (float[n, 1] x, float[n, 2] sum, int32[n, 1] START, float[n, 1] END, bool[n, 1] READY, uint64[n, 1] ID)
        => (float[n, 2] y, float[n, 2] next, double[n, 4] seen) {
        next = Add(sum, x)
        y = Identity(next)
        a = Cast<to = 11>(START) b = Cast<to = 11>(END) c = Cast<to = 11>(READY) d = Cast<to = 11>(ID)
        seen = Concat<axis = 1>(a, b, c, d)
    }""")


def history():
    """`y` is every `x` [n, 1] so far."""
    return parse("""
    history (float[n, 1] x, float[n, past] past) => (float[n, now] y, float[n, now] present) {
        present = Concat<axis = 1>(past, x)
        y = Identity(present)
    }""")


def post_step(server, model, sequence_id, x, *, start=False, end=False, parameters=None, others=None, **options):
    """A number as `x` is sent as [[x]]."""
    inputs = {"x": np.float32(x).reshape(np.shape(x) or (1, 1))} | (others or {})
    step = {"sequence_id": sequence_id, "sequence_start": start, "sequence_end": end} | (parameters or {})
    body = {"parameters": step, "inputs": [tensor(name, array) for name, array in inputs.items()]}
    return server.client.post(f"/v2/models/{model}/infer", json=body, **options)


def step_message(model, sequence_id, x, *, start=False, end=False):
    message = grpc_calls.request(model, np.reshape(x, np.shape(x) or (1, 1)))
    setattr(
        message.parameters["sequence_id"], "string_param" if type(sequence_id) is str else "int64_param", sequence_id
    )
    message.parameters["sequence_start"].bool_param = start
    message.parameters["sequence_end"].bool_param = end
    return message
