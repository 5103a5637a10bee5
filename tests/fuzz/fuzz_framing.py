"""Fuzzes whole HTTP bodies, binary tensors included: only EdgeError may come out, and what decodes must be sound."""

import math

import atheris

with atheris.instrument_imports(include=["edge.wire"]):
    from edge.wire.client import decode_response, encode_request
    from edge.wire.oip import decode_request, encode_response
    from edge.wire.validate import check_request

from harness import exact, fuzz

from edge.core.errors import EdgeError
from edge.core.tensors import ITEM_BYTES, Signature, Tensor, TensorSpec, pack_strings, unpack_strings

#: Stands between the JSON and the bytes, so that the header's length follows the fuzzer's edits.
SEPARATOR = b"\xff\xfe"


def check_sound(tensor):
    elements = math.prod(tensor.shape)
    assert min(tensor.shape, default=0) >= 0
    if tensor.datatype == "BYTES":
        strings = unpack_strings(tensor.data)
        assert len(strings) == elements and pack_strings(strings) == tensor.data
    else:
        assert len(tensor.data) == elements * ITEM_BYTES[tensor.datatype]
        assert tensor.datatype != "BOOL" or set(tensor.data) <= {0, 1}


def one_input(data):
    text, separator, rest = data.partition(SEPARATOR)
    binary, has_header, header = rest.partition(SEPARATOR)
    header_length = header if has_header else b"%d" % len(text) if separator else None
    try:
        request = decode_request(exact(text + binary), header_length, "m", "")
        for tensor in request.inputs:
            check_sound(tensor)
        # A model that echoes whatever it is given.
        specs = tuple(TensorSpec(tensor.name, tensor.datatype, None) for tensor in request.inputs)
        signature = Signature(specs, specs, shares_rows=len(data) % 2 == 0, text_only=len(data) % 3 == 0)
        chunks, length = encode_response(request, "1", check_request(request, signature), signature)
    except EdgeError as error:
        assert str(error).isprintable()
        return
    outputs = decode_response(b"".join(chunks), length)
    for tensor in outputs:
        check_sound(tensor)
    if not request.outputs:
        for sent, echoed in zip(request.inputs, outputs, strict=True):
            # JSON keeps no NaN's payload.
            assert sent == echoed or (b"NaN" in chunks[0] and sent.shape == echoed.shape)


def seeds():
    for datatype, size in ITEM_BYTES.items():
        tensor = Tensor("x", datatype, (1, 2), bytes(2 * size) or pack_strings([b"ab", b""]))
        yield encode_request([tensor], binary=False, id="a")[0]
        body, length = encode_request([tensor, Tensor("y", "INT8", (1,), b"\x01")], binary=True)
        yield body[:length] + SEPARATOR + body[length:]
        yield body + SEPARATOR + SEPARATOR + b"%d" % length
    yield (
        b'{"inputs":[{"name":"y","datatype":"FP32","shape":[1,2],"data":[[1,2]]}],"parameters":{"timeout":5},'
        b'"outputs":[{"name":"y","parameters":{"classification":1,"binary_data":true}}]}'
    )


if __name__ == "__main__":
    fuzz(one_input, seeds())
