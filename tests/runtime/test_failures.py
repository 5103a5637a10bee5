"""Errors are told apart by their texts, and lose what a caller should not see."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import EPFail, Fail, InvalidArgument, RuntimeException

from edge.runtime.failures import classify, classify_on_cpu, describe
from edge.runtime.model import RunFailure
from tests.support import graphs
from tests.support.worker import load_here

WHERE = " ; GPU=0 ; hostname=box7 ; file=/onnxruntime_src/core/gpu_data_transfer.cc ; line=65 ; expr=cudaMemcpy(a, b); "
UNKNOWN = "CUBLAS failure 13: CUBLAS_STATUS_EXECUTION_FAILED" + WHERE


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        *((Fail(f"CUDA failure {code}: trouble{WHERE}"), "fatal") for code in (226, 700, 702, 710, 714, 719, 911)),
        (Fail("CUDA error cudaErrorIllegalAddress:an illegal memory access was encountered"), "fatal"),
        (RuntimeError("CUDA error: device-side assert triggered"), "fatal"),
        (Fail(f"CUDA failure 2: out of memory{WHERE}"), "out_of_memory"),
        (RuntimeException("Failed to allocate memory for requested buffer of size 99"), "out_of_memory"),
        (Fail("Available memory of 10 is smaller than requested bytes of 99"), "out_of_memory"),
        (MemoryError(), "out_of_memory"),
        (InvalidArgument("indices element out of data bounds, idx=700"), "rejected"),
        (Fail("The input tensor cannot be reshaped"), "rejected"),
        (Fail(f"CUDA failure 701: too many resources requested for launch{WHERE}"), "internal"),
        (Fail(UNKNOWN), "internal"),
        (EPFail("no plan"), "internal"),
        (KeyError("x"), "internal"),
    ],
)
def test_the_kind_follows_from_the_text(error, kind):
    failure = classify(error)
    assert failure.kind == kind
    assert "box7" not in failure.message
    assert "onnxruntime_src" not in failure.message


def test_a_callers_text_cannot_end_a_cpu_worker():
    assert classify_on_cpu(InvalidArgument("cannot parse 'CUDA failure 700'")).kind == "rejected"


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ('resolved path: "/srv/my models/a/w.bin" is wrong', 'resolved path: "w.bin" is wrong'),
        ("No such file: '/srv/models/w.bin'", "No such file: 'w.bin'"),
        ("cannot open /srv/models/w.bin\nat all", "cannot open w.bin at all"),
        (
            "Non-zero status code returned while running Add node. Name:'/layer.0/Add' Status Message: no",
            "Add node '/layer.0/Add': no",
        ),
    ],
)
def test_folders_are_dropped_and_node_names_kept(text, told):
    assert describe(Fail(text)) == told


def test_a_real_refusal_keeps_its_cause_and_loses_its_source_position(tmp_path):
    model = load_here(graphs.sum_and_difference(("n", "m")), tmp_path).model
    with pytest.raises(RunFailure, match=r"^(Add|Sub) node: .*3 by 4$") as caught:
        model.run({"a": np.ones((2, 3), np.float32), "b": np.ones((2, 4), np.float32)})
    assert caught.value.kind == "rejected"
    assert "onnxruntime" not in caught.value.message


@pytest.mark.parametrize(("failing_runs", "kind"), [(1, "internal"), (2, "fatal")])
def test_an_unknown_gpu_error_is_fatal_only_if_known_good_input_fails_too(tmp_path, failing_runs, kind):
    session = load_here(graphs.affine(), tmp_path).model._session
    errors, run = [Fail(UNKNOWN)] * failing_runs, session._run

    def faulty_device(*arguments):
        if errors:
            raise errors.pop()
        return run(*arguments)

    session.on_gpu, session._run = True, faulty_device
    with pytest.raises(RunFailure) as caught:
        session.run({"x": np.ones((1, 4), np.float32)})
    assert caught.value.kind == kind
