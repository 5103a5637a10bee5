"""Random ModelInferRequests, and the check that Edge reads their bytes as it would through the protobuf library."""

import math

from edge._native.infer_message import read_names
from edge.core.errors import EdgeError
from edge.core.tensors import ITEM_BYTES, pack_strings
from edge.wire.protobuf import decode_message, decode_request, parse_message
from edge.wire.triton_messages import service_pb2


def random_request(rng):
    message = service_pb2.ModelInferRequest(
        model_name=rng.choice(["m", "", "模型"]), model_version=rng.choice(["", "1"]), id=rng.choice(["", "i" * 200])
    )
    for index in range(rng.randrange(4)):
        datatype = rng.choice(list(ITEM_BYTES))
        shape = rng.choice([[], [0], [1, 3], [2, 300], [1] * 32] * 5 + [[-1], [1] * 33, [2**62, 4]])
        entry = message.inputs.add(name=f"x{index}", datatype=datatype, shape=shape)
        elements = min(abs(math.prod(shape)), 600)
        if rng.random() < 0.03:
            entry.contents.fp32_contents.extend([1.5] * elements)
            continue
        if rng.random() < 0.03:
            entry.parameters[rng.choice(["shared_memory_region", "other"])].string_param = "r"
        data = pack_strings([b"ab"] * elements) if datatype == "BYTES" else b"\1" * (elements * ITEM_BYTES[datatype])
        message.raw_input_contents.append(data)
    for index in range(rng.randrange(3)):
        output = message.outputs.add(name=rng.choice([f"y{index}"] * 9 + [""]))
        if rng.random() < 0.2:
            output.parameters["classification"].int64_param = rng.choice([2, -1])
    if rng.random() < 0.3:
        message.parameters[rng.choice(["timeout", "sequence_id", "priority"])].int64_param = 5
    if rng.random() < 0.1:
        message.parameters["binary_data_output"].bool_param = True
    return message


def mutated(data, rng):
    at = rng.randrange(min(len(data), rng.choice([60, 10_000])) + 1)
    return data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.choice([0, 1, 2, 10_000]) :]


def check_against_library(data):
    """Returns whether it is a valid request."""

    def outcome(decode):
        try:
            return decode()
        except EdgeError as error:
            return type(error), str(error)

    expected = outcome(lambda: decode_message(parse_message(service_pb2.ModelInferRequest, data), []))
    assert outcome(lambda: decode_request(data)) == expected, data
    assert len(read_names(data)) == 3
    return not isinstance(expected, tuple)
