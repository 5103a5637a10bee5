"""Requests against signatures."""

import pytest
from msgspec.structs import replace

from edge.core.errors import BadRequest
from edge.core.inference import InferRequest, RequestedOutput
from edge.core.tensors import Signature, Tensor, TensorSpec, pack_strings
from edge.wire.validate import check_request

A = Tensor("a", "INT8", (2, 3), bytes(6))
EXTRA = Tensor("extra", "INT8", (1,), bytes(1))
B = Tensor("b", "BYTES", (2,), pack_strings(["é".encode(), b""]))
NOT_TEXT = replace(B, data=pack_strings([b"", b"a\xff"]))
ONE_ROW = replace(A, shape=(1, 3), data=bytes(3))
SIGNATURE = Signature(
    (
        TensorSpec("a", "INT8", (-1, 3)),
        TensorSpec("extra", "INT8", None, optional=True),
        TensorSpec("b", "BYTES", (-1,)),
    ),
    (TensorSpec("y", "FP32", (-1,)), TensorSpec("label", "BYTES", (-1,))),
    shares_rows=True,
)


def check(tensors, outputs=(), **changes):
    return check_request(InferRequest("m", "", tensors, outputs=outputs), replace(SIGNATURE, **changes))


def test_inputs_come_back_in_signature_order():
    assert check([A, EXTRA, B]) == check([B, A, EXTRA]) == [A, EXTRA, B]
    assert check([B, A], [RequestedOutput("label"), RequestedOutput("y", classification=1)]) == [A, B]


@pytest.mark.parametrize("others", [[], [EXTRA]], ids=["without optional", "in signature order"])
@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (replace(A, name="A"), B, "unexpected inference input 'A' for model 'm'; the inputs are 'a', 'extra', 'b'"),
        (A, A, "input 'a' already exists in request; the inputs are 'a', 'extra', 'b'"),
        (replace(A, datatype="UINT8"), B, "inference input 'a' data-type is 'UINT8', but model 'm' expects 'INT8'"),
        (replace(A, shape=(3, 2)), B, "unexpected shape for input 'a' for model 'm'. Expected [-1,3], got [3,2]. "),
        (replace(A, shape=(6,)), B, "unexpected shape for input 'a' for model 'm'. Expected [-1,3], got [6]. "),
        (ONE_ROW, B, "input 'b' batch size does not match other inputs for 'm'"),
        (A, NOT_TEXT, "input 'b' takes text, but element 1 is not UTF-8 at byte 1"),
    ],
)
def test_a_mismatched_input_gets_tritons_message(a, b, others, message):
    with pytest.raises(BadRequest) as caught:
        check([a, *others, b])
    assert str(caught.value).startswith(message)


def test_missing_inputs_are_named():
    with pytest.raises(BadRequest, match="between 2 and 3 but got 2 inputs for model 'm': missing 'b'"):
        check([A, EXTRA])
    with pytest.raises(BadRequest, match=r"^expected 2 inputs but got 0 inputs for model 'm': missing 'a', 'b'"):
        check([], inputs=SIGNATURE.inputs[::2])


def test_rows_and_text_are_checked_only_where_the_signature_asks():
    assert check([ONE_ROW, NOT_TEXT], shares_rows=False, text_only=False) == [ONE_ROW, NOT_TEXT]


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([RequestedOutput("z")], "unexpected inference output 'z' for model 'm'; the outputs are 'y', 'label'"),
        ([RequestedOutput("y"), RequestedOutput("y", True)], "output 'y' already exists"),
        ([RequestedOutput("label", classification=1)], "classification needs a numeric output"),
    ],
)
def test_an_output_that_the_model_cannot_give_is_refused(outputs, message):
    with pytest.raises(BadRequest, match=message):
        check([A, B], outputs)
