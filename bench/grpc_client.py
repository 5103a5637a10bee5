"""Checks a server's gRPC answers, and writes the body that h2load is to send.

`python -m bench.grpc_client PORT METHOD NAME MODEL MESSAGES BODY_FILE` prints the bytes of one call's replies.
It is a process of its own so that the harness does not map gRPC's library, and so lower Edge's PSS.
"""

import sys
from array import array
from pathlib import Path

import grpc
from tritonclient.grpc import service_pb2

from bench.samples import Sample, check_answer, load_model

FRAME_HEADER_BYTES = 5


def _request(sample: Sample, name: str) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=name)
    for tensor in sample.inputs:
        request.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        request.raw_input_contents.append(tensor.raw)
    return bytes(request.SerializeToString())


def _check(sample: Sample, reply: bytes, streamed: bool) -> None:
    if streamed:
        wrapper = service_pb2.ModelStreamInferResponse.FromString(reply)
        if wrapper.error_message:
            sys.exit(wrapper.error_message)
        response = wrapper.infer_response
    else:
        response = service_pb2.ModelInferResponse.FromString(reply)
    check_answer(sample, tuple(response.outputs[0].shape), list(array("f", response.raw_output_contents[0])))


def main(port: str, method: str, name: str, model: str, messages: int, body: Path) -> None:
    sample = load_model(model).samples[0]
    request = _request(sample, name)
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        # A unary call is a stream of one message each way on the wire.
        call = channel.stream_stream(method)(iter([request] * messages), timeout=20, wait_for_ready=True)
        try:
            replies = list(call)
        except grpc.RpcError:
            sys.exit(f"{method}: {call.code().name}, {call.details()}")
    if len(replies) != messages:
        sys.exit(f"{len(replies)} replies to {messages} requests")
    for reply in replies:
        _check(sample, reply, method.endswith("StreamInfer"))
    body.write_bytes((b"\0" + len(request).to_bytes(4) + request) * messages)
    print(sum(FRAME_HEADER_BYTES + len(reply) for reply in replies))


if __name__ == "__main__":
    port, method, name, model, messages, body = sys.argv[1:]
    main(port, method, name, model, int(messages), Path(body))
