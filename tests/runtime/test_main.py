"""A real worker process, spoken to as the front does."""

import hashlib
import os

import numpy as np
import pytest

from edge.core.inference import Batching, ModelFacts
from edge.core.tensors import numpy_dtype
from edge.ipc.messages import Failed, Loaded, LoadFailed
from tests.support import graphs
from tests.support.worker import Worker, start_message

NUMERIC = [datatype for datatype in graphs.ELEMENT_TYPES if datatype != "BYTES"]


def echo_of(datatypes, shape=None):
    return graphs.build(
        [graphs.node("Identity", [name], [f"{name}_out"]) for name in datatypes],
        [graphs.value(name, shape, name) for name in datatypes],
        [graphs.value(f"{name}_out", shape, name) for name in datatypes],
    )


def started(model, folder, **options):
    return Worker(start_message(graphs.save(model, folder / "model.onnx"), **options))


@pytest.fixture(scope="module", params=[NUMERIC, [name for name in NUMERIC if name != "BF16"]], ids=["bf16", "plain"])
def echo(request, tmp_path_factory):
    with started(echo_of(request.param), tmp_path_factory.mktemp("echo")) as worker:
        yield worker


@pytest.mark.parametrize("shape", [(0, 3), (10, 3), (2, 3), (), (3, 0), (300, 301), (1,)])
def test_every_numeric_datatype_comes_back_bit_for_bit(echo, shape):
    random = np.random.default_rng(0)
    inputs = {
        spec.name: np.asarray(random.integers(0, 120, shape)).astype(numpy_dtype(spec.datatype))
        for spec in echo.report.facts.signature.inputs
    }
    outputs = echo.run(**inputs)
    for name, array in inputs.items():
        assert (outputs[f"{name}_out"].shape, outputs[f"{name}_out"].tobytes()) == (shape, array.tobytes())


def test_strings_come_back_exactly(tmp_path):
    with started(graphs.identity("BYTES"), tmp_path) as worker:
        texts = np.array([["", "é", "a\0b"], ["ab", "cd", "e"]], dtype=object)
        assert worker.run(x=texts)["y"].tolist() == [[text.encode() for text in row] for row in texts]
        assert worker.run(x=texts[:0])["y"].shape == (0, 3)


def test_a_rejected_batch_is_quiet_and_leaves_the_worker_serving_until_the_front_hangs_up(tmp_path, capfd):
    with started(graphs.gather(), tmp_path) as worker:
        failed = worker.run(x=np.array([1, 55]))
        assert isinstance(failed, Failed)
        assert failed.kind == "rejected"
        assert "idx=55" in failed.message
        np.testing.assert_array_equal(worker.run(x=np.array([3, 1]))["y"], graphs.TABLE[[3, 1]])
        assert (worker.row.runs_begun, worker.row.busy_since) == (2, 0)
        worker.hang_up()
        assert worker.process.wait() == 0
    assert "Gather" not in capfd.readouterr().err


def test_batches_and_answers_too_long_for_the_channel_keep_their_turns(tmp_path):
    name = "x" * 9000
    model = graphs.build(
        [graphs.node("Identity", [name], [f"{name}_out"])],
        [graphs.value(name, ["rows"], "FP32")],
        [graphs.value(f"{name}_out", ["rows"], "FP32")],
    )
    with started(model, tmp_path) as worker:
        for rows in (1, 2):
            worker.submit(**{name: np.ones(rows, np.float32)})
        worker.channel.wait(-1)
        assert worker.channel.take() == b""
        assert [worker.collect()[f"{name}_out"].tolist() for _ in range(2)] == [[1], [1, 1]]


def test_a_corrupt_file_fails_the_load_and_ends_the_worker(tmp_path):
    path = graphs.save(graphs.mlp(), tmp_path / "model.onnx")
    path.write_bytes(path.read_bytes()[:500])
    with Worker(start_message(path)) as worker:
        assert isinstance(worker.report, LoadFailed)
        assert worker.report.message.startswith("model.onnx is not a whole ONNX model")
        assert worker.process.wait() == 1


def test_a_restart_trusts_matching_facts_and_imports_no_graph_reader(tmp_path, capfd):
    with started(graphs.affine(), tmp_path) as first:
        facts = first.report.facts
    assert facts.content_hash == hashlib.sha256((tmp_path / "model.onnx").read_bytes()).hexdigest()
    told = ModelFacts(facts.signature, facts.content_hash, Batching(0, "as the front says"), facts.files)
    start = start_message(tmp_path / "model.onnx", facts=told)
    with Worker(start, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as second:
        assert second.report.facts == told
    imports = capfd.readouterr().err
    assert "onnxruntime" in imports
    assert "protobuf" not in imports


HANDLER = """
import numpy as np
from edge.handler import Handler

class Doubler(Handler):
    def preprocess(self, data):
        if data == b"break":
            raise RuntimeError("CUDA failure 700: an illegal memory access was encountered ; GPU=0 ; hostname=box7 ;")
        return {"x": np.full((1, 4), float(data), np.float32)}

    def postprocess(self, outputs):
        return float(outputs["y"][0, 0])
"""


def test_a_handler_answers_files_after_a_restart_and_a_sticky_error_ends_its_worker(tmp_path):
    (tmp_path / "handler.py").write_text(HANDLER)
    settings = {"handler": "handler.py", "batch_size": 8}
    with started(graphs.fixed_batch(), tmp_path, settings=settings) as first:
        assert isinstance(first.report, Loaded)
    with started(graphs.fixed_batch(), tmp_path, settings=settings, facts=first.report.facts) as worker:
        assert worker.report.facts == first.report.facts
        assert worker.run(data=np.array([b"1", b"2"], dtype=object))["result"].tolist() == [b"3.0", b"5.0"]
        failed = worker.run(data=np.array([b"break"], dtype=object))
        assert failed == Failed("fatal", "CUDA failure 700: an illegal memory access was encountered")
        assert worker.process.wait() == 1
