"""Signatures, weight files and ZipMaps, from the graph and from what a config declares."""

import hashlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from edge.core.errors import LoadError
from edge.core.spec import DeclaredTensor
from edge.core.tensors import TensorSpec
from edge.runtime.load.graph import read_graph
from tests.support import graphs
from tests.support.worker import load_file, load_here

ROW = np.array([[1, 2, 3, 4]], np.float32)


def signature_of(model, folder):
    return read_graph(graphs.save(model, folder / "model.onnx")).signature


@pytest.mark.parametrize(("declared", "shape"), [((), ()), (None, None), (("n", None, 3), (-1, -1, 3))])
def test_a_scalar_is_told_from_an_unknown_rank(tmp_path, declared, shape):
    assert signature_of(graphs.identity(shape=declared), tmp_path).inputs == (TensorSpec("x", "FP32", shape),)


@pytest.mark.parametrize(("first_axis", "shared"), [("n", True), (None, False), (2, False)])
def test_rows_are_shared_only_where_the_graph_names_one_axis(tmp_path, first_axis, shared):
    assert signature_of(graphs.sum_and_difference((first_axis, 4)), tmp_path).shares_rows is shared


def test_an_input_with_a_default_is_optional(tmp_path):
    model = load_here(graphs.optional_shift(), tmp_path).model
    assert [spec.optional for spec in model.signature.inputs] == [False, True]
    np.testing.assert_array_equal(model.run({"x": ROW})["y"], ROW + 1)
    np.testing.assert_array_equal(model.run({"x": ROW, "shift": ROW[0]})["y"], ROW * 2)


def test_the_weights_of_an_old_model_are_not_inputs(tmp_path):
    model = graphs.optional_shift()
    model.ir_version = 3
    assert [spec.name for spec in signature_of(model, tmp_path).inputs] == ["x"]


def test_a_datatype_that_cannot_be_carried_is_named(tmp_path):
    model = graphs.identity()
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.COMPLEX64
    with pytest.raises(LoadError, match="input 'x' has the datatype COMPLEX64"):
        load_here(model, tmp_path)


def test_a_sequence_output_of_any_length_fails_the_load_unless_the_config_leaves_it_out(tmp_path):
    model = graphs.affine()
    model.graph.node.append(graphs.node("SplitToSequence", ["x"], ["parts"]))
    model.graph.output.append(helper.make_tensor_sequence_value_info("parts", TensorProto.FLOAT, None))
    with pytest.raises(LoadError, match="output 'parts' is of type sequence"):
        load_here(model, tmp_path)
    ready = load_here(model, tmp_path, outputs=(DeclaredTensor("y", "FP32", (-1, 4)),))
    assert list(ready.model.run({"x": ROW})) == ["y"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes", [("pine", "ash", "oak"), (30, -7, 12)])
def test_a_zipmap_becomes_a_tensor_with_classes_at_every_start(tmp_path, classes, dtype):
    model, estimator = graphs.sklearn_classifier(classes, dtype)
    facts = load_here(model, tmp_path).report.facts
    assert facts.signature.outputs[1].classes == tuple(sorted(classes))
    assert facts.batching.size == 32
    rows = np.array([[5.1, 3.5, 1.4, 0.2], [6.5, 3.0, 5.5, 1.8]], dtype)
    outputs = load_here(model, tmp_path, facts=facts).model.run({"X": rows})
    assert outputs["output_probability"].dtype == dtype
    np.testing.assert_allclose(outputs["output_probability"], estimator.predict_proba(rows), atol=1e-5)
    assert outputs["output_label"].tolist() == estimator.predict(rows).tolist()


def test_a_zipmap_is_undone_beside_external_weights(tmp_path):
    model, estimator = graphs.sklearn_classifier(dtype=np.float64)
    for tensor in model.graph.initializer:
        if tensor.name == "coef":
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name))
    ready = load_file(graphs.save(model, tmp_path / "model.onnx", external=True))
    assert ready.report.facts.files == ("model.onnx", "weights.bin")
    rows = ROW.astype(np.float64)
    np.testing.assert_allclose(ready.model.run({"X": rows})["output_probability"], estimator.predict_proba(rows))


def test_a_list_of_tensors_becomes_an_output_for_each_at_every_start(tmp_path):
    model, estimator = graphs.multi_output_classifier()
    facts = load_here(model, tmp_path).report.facts
    outputs = load_here(model, tmp_path, facts=facts).model.run({"X": ROW})
    assert list(outputs) == ["label", "probabilities_0", "probabilities_1"]
    np.testing.assert_allclose(outputs["probabilities_1"], estimator.predict_proba(ROW)[1], atol=1e-5)


def test_a_map_that_two_vectorizers_read_has_the_columns_of_both_at_every_start(tmp_path):
    nodes = [
        graphs.node("DictVectorizer", ["x"], [name], domain="ai.onnx.ml", int64_vocabulary=keys)
        for name, keys in (("y", [7, 3]), ("z", [9, 7]))
    ]
    entries = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    outputs = [graphs.value("y", [1, 2]), graphs.value("z", [1, 2])]
    model = graphs.build(nodes, [helper.make_value_info("x", entries)], outputs)
    del model.opset_import[:]
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    facts = load_here(model, tmp_path).report.facts
    assert (facts.signature.inputs, facts.batching.size) == ((TensorSpec("x", "FP32", (-1, 3), False, (7, 3, 9)),), 32)
    answers = load_here(model, tmp_path, facts=facts).model.run({"x": np.float32([[70, 30, 90]])})
    assert {name: each.tolist() for name, each in answers.items()} == {"y": [[70, 30]], "z": [[90, 70]]}


@pytest.mark.parametrize(
    ("declared", "served"),
    [
        (None, (-1, -1, 4)),
        ([1], (-1, -1, 4)),
        ([1, 7, 5], (-1, -1, 4)),
        (["n", "length", "width"], (-1, -1, -1)),
    ],
)
def test_an_output_has_the_shape_that_the_graph_gives_it(tmp_path, declared, served):
    inputs, outputs = [graphs.value("x", ["n", "length", 4])], [graphs.value("y", declared)]
    assert signature_of(graphs.build([graphs.node("Relu", ["x"], ["y"])], inputs, outputs), tmp_path).outputs == (
        TensorSpec("y", "FP32", served),
    )


def test_external_weights_load_from_a_cache_of_symbolic_links_and_count_in_the_hash(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    graphs.save(graphs.mlp(), blobs / "model.onnx", external=True)
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "a1"), ("weights.bin", "b2")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    facts = load_file(snapshot / "model.onnx").report.facts
    assert facts.content_hash == hashlib.sha256((blobs / "a1").read_bytes() + (blobs / "b2").read_bytes()).hexdigest()

    (blobs / "b2").write_bytes(bytes((blobs / "b2").stat().st_size))
    changed = load_file(snapshot / "model.onnx").report.facts
    assert changed.content_hash != facts.content_hash
    assert (facts.batching.size, changed.batching.size) == (32, 0)

    (blobs / "b2").unlink()
    with pytest.raises(LoadError, match=r"'weights\.bin' is missing"):
        load_file(snapshot / "model.onnx")


def test_weights_outside_the_folder_are_refused(tmp_path):
    path = graphs.save(graphs.mlp(), tmp_path / "model.onnx", external=True)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "model.onnx").write_bytes(path.read_bytes().replace(b"weights.bin", b"../ghts.bin"))
    with pytest.raises(LoadError, match="outside the model's folder"):
        load_file(tmp_path / "inner" / "model.onnx")


def test_a_load_error_holds_no_server_path(tmp_path):
    model = graphs.build([graphs.node("Nonesuch", ["x"], ["y"])], [graphs.value("x")], [graphs.value("y")])
    with pytest.raises(LoadError, match="Nonesuch") as caught:
        load_here(model, tmp_path)
    assert "/" not in str(caught.value)


def test_declared_reshapes_and_labels_are_what_clients_see(tmp_path):
    ready = load_here(
        graphs.gather(),
        tmp_path,
        inputs=(DeclaredTensor("x", "INT64", (-1, 1), reshape=(-1,)),),
        outputs=(DeclaredTensor("y", "FP32", (-1, 2, 2), reshape=(-1, 4), labels=("a", "b")),),
        declared_batch_size=8,
    )
    assert ready.model.signature.outputs == (TensorSpec("y", "FP32", (-1, 2, 2), classes=("a", "b")),)
    assert ready.model.signature.shares_rows
    assert ready.model.batching.size == 32
    assert ready.model.run({"x": np.array([[1], [0]])})["y"].tolist() == [[[4, 5], [6, 7]], [[0, 1], [2, 3]]]
    assert ready.model.run({"x": np.zeros((0, 1), np.int64)})["y"].shape == (0, 2, 2)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (DeclaredTensor("z", "FP32", (-1, 4)), "'z' is not in the model, whose inputs are 'x'"),
        (DeclaredTensor("x", "FP16", (-1, 4)), "declared as FP16, but the model has FP32"),
        (DeclaredTensor("x", "FP32", (-1, 5)), r"shape \[-1, 5\], but the model has \[-1, 4\]"),
        (DeclaredTensor("x", "FP32", (4,)), r"shape \[4\], but the model has \[-1, 4\]"),
        (DeclaredTensor("x", "FP32", (-1, 3), reshape=(-1, 4)), "cannot be reshaped"),
        (DeclaredTensor("x", "FP32", (-1, 4), optional=True), "no default"),
    ],
)
def test_a_declaration_that_contradicts_the_graph_fails_the_load(tmp_path, declared, message):
    with pytest.raises(LoadError, match=message):
        load_here(graphs.affine(), tmp_path, inputs=(declared,))


def test_labels_must_fit_an_axis_that_only_the_graph_fixes(tmp_path):
    def load(labels):
        return load_here(graphs.affine(), tmp_path, outputs=(DeclaredTensor("y", "FP32", (-1, -1), labels=labels),))

    load(tuple("abcd"))
    with pytest.raises(LoadError, match=r"has 5 labels for the model's shape \[-1, 4\]"):
        load(tuple("_abcd"))
