"""Small ONNX models with known behaviour. Unless it says otherwise, each takes FP32 `x` [n, 4] and gives `y`."""

import gzip
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ELEMENT_TYPES = {
    "BOOL": TensorProto.BOOL, "UINT8": TensorProto.UINT8, "UINT16": TensorProto.UINT16, "UINT32": TensorProto.UINT32,
    "UINT64": TensorProto.UINT64, "INT8": TensorProto.INT8, "INT16": TensorProto.INT16, "INT32": TensorProto.INT32,
    "INT64": TensorProto.INT64, "FP16": TensorProto.FLOAT16, "BF16": TensorProto.BFLOAT16, "FP32": TensorProto.FLOAT,
    "FP64": TensorProto.DOUBLE, "BYTES": TensorProto.STRING,
}  # fmt: skip
#: A value that made-up input never holds, which sets off the models that misbehave on demand.
TRIGGER = 777_777.0
#: Row i of the table that `gather` looks up is [4i, 4i + 1, 4i + 2, 4i + 3].
TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
EXPORTS = Path(__file__).parents[1] / "fixtures" / "exports"

node = helper.make_node


def value(name, shape=("n", 4), datatype="FP32"):
    """A shape of None is an unknown rank."""
    return helper.make_tensor_value_info(name, ELEMENT_TYPES[datatype], shape)


def build(nodes, inputs, outputs, **constants):
    """Python floats become FP32 constants, and Python ints INT64."""
    initializers = []
    for name, constant in constants.items():
        array = np.asarray(constant)
        if array.dtype == np.float64 and not isinstance(constant, np.ndarray):
            array = array.astype(np.float32)
        initializers.append(numpy_helper.from_array(array, name))
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def save(model, path, *, external=False):
    """Makes the folders too. With `external`, the weights go to `weights.bin` beside it."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if external:
        (path.parent / "weights.bin").unlink(missing_ok=True)
        model = onnx.load_from_string(model.SerializeToString())
        onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    else:
        path.write_bytes(model.SerializeToString())
    return path


# Models whose rows are independent.


def identity(datatype="FP32", shape=("n", "m")):
    return build([node("Identity", ["x"], ["y"])], [value("x", shape, datatype)], [value("y", shape, datatype)])


def affine(scale=2.0, shift=1.0, shape=("n", 4)):
    """y = scale * x + shift."""
    nodes = [node("Mul", ["x", "scale"], ["scaled"]), node("Add", ["scaled", "shift"], ["y"])]
    return build(nodes, [value("x", shape)], [value("y", shape)], scale=float(scale), shift=float(shift))


def sum_and_difference(shape=("n", 4)):
    """`a`, `b` to `sum`, `difference`."""
    nodes = [node("Add", ["a", "b"], ["sum"]), node("Sub", ["a", "b"], ["difference"])]
    return build(nodes, [value("a", shape), value("b", shape)], [value("sum", shape), value("difference", shape)])


def optional_shift():
    """y = x + shift, where `shift` [4] is an input that defaults to ones."""
    inputs = [value("x"), value("shift", [4])]
    return build([node("Add", ["x", "shift"], ["y"])], inputs, [value("y")], shift=[1.0] * 4)


def mlp(widths=(16, 32, 4), seed=0):
    random = np.random.default_rng(seed)
    nodes, weights, previous = [], {}, "x"
    for layer, shape in enumerate(pairwise(widths)):
        weights[f"w{layer}"] = (random.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float32)
        nodes += [node("MatMul", [previous, f"w{layer}"], [f"m{layer}"]), node("Relu", [f"m{layer}"], [f"r{layer}"])]
        previous = f"r{layer}"
    nodes[-1] = node("Identity", nodes[-1].input, ["y"])
    return build(nodes, [value("x", ["n", widths[0]])], [value("y", ["n", widths[-1]])], **weights)


def cnn(shape=("n", 3, "height", "width"), kernel=3, classes=5):
    """An unpadded convolution and a pooling, so an image must be at least `kernel` wide."""
    weights = np.random.default_rng(0).standard_normal((classes, 3, kernel, kernel)).astype(np.float32) / kernel
    nodes = [
        node("Conv", ["x", "w"], ["conv"]),
        node("Relu", ["conv"], ["relu"]),
        node("GlobalAveragePool", ["relu"], ["pooled"]),
        node("Flatten", ["pooled"], ["y"]),
    ]
    return build(nodes, [value("x", shape)], [value("y", ["n", classes])], w=weights)


def gather():
    """INT64 `x` [n] to rows of TABLE. On the CPU, an index past 9 fails the run."""
    return build([node("Gather", ["table", "x"], ["y"])], [value("x", ["n"], "INT64")], [value("y")], table=TABLE)


def two_heads(lookup):
    """INT64 `x` to `negated`, and to `row`, which only 0 to 9 have."""
    nodes = [
        node("Neg", ["x"], ["negated"]),
        node("Abs", ["x"], ["positive"]),
        node("Gather", ["table", lookup], ["row"]),
    ]
    outputs = [value("row"), value("negated", ["n"], "INT64")]
    return build(nodes, [value("x", ["n"], "INT64")], outputs, table=TABLE)


def text_encoder(masked=True):
    """INT64 `ids` (0 to 9) and `mask` [n, length] to `tokens` [n, length, 4] and their sum, `pooled` [n, 4].

    Unless it is `masked`, the sum ignores the mask, so padding changes it.
    """
    nodes = [
        node("Gather", ["table", "ids"], ["tokens"]),
        node("Cast", ["mask"], ["weights"], to=TensorProto.FLOAT),
        node("Unsqueeze", ["weights", "last"], ["column"]),
        node("Mul", ["tokens", "column"], ["kept"]),
        node("ReduceSum", ["kept" if masked else "tokens", "second"], ["pooled"], keepdims=0),
    ]
    inputs = [value("ids", ["n", "length"], "INT64"), value("mask", ["n", "length"], "INT64")]
    outputs = [value("tokens", ["n", "length", 4]), value("pooled")]
    return build(nodes, inputs, outputs, table=TABLE, last=[2], second=[1])


def slow():
    """y = x, after a loop of max(x) - 100,000 steps of a microsecond or two. With 1e15 in x it never ends.

    All rows set the length of the loop together, so it is batched only with a batch size.
    """
    body = helper.make_graph(
        [node("Identity", ["go"], ["again"]), node("Identity", ["carried"], ["next"])],
        "step",
        [value("step", [], "INT64"), value("go", [], "BOOL"), value("carried")],
        [value("again", [], "BOOL"), value("next")],
    )
    nodes = [
        node("ReduceMax", ["x"], ["largest"], keepdims=0),
        node("Sub", ["largest", "free"], ["excess"]),
        node("Relu", ["excess"], ["count"]),
        node("Cast", ["count"], ["steps"], to=TensorProto.INT64),
        node("Loop", ["steps", "true", "x"], ["y"], body=body),
    ]
    return build(nodes, [value("x")], [value("y")], free=100_000.0, true=True)


def sklearn_classifier(classes=("setosa", "versicolor", "virginica"), dtype=np.float32, zipmap=True):
    """A logistic regression on the iris data as skl2onnx exports it, and the estimator itself. It takes `X` [n, 4]."""
    from skl2onnx import to_onnx
    from sklearn.datasets import load_iris
    from sklearn.linear_model import LogisticRegression

    features, targets = load_iris(return_X_y=True)
    estimator = LogisticRegression(max_iter=500).fit(features, np.array(classes)[targets])
    return to_onnx(estimator, features[:1].astype(dtype), options=None if zipmap else {"zipmap": False}), estimator


def multi_output_classifier():
    """Predicts an iris's species and whether it is wide, from `X` [n, 4]. Also gives the estimator."""
    from skl2onnx import to_onnx
    from sklearn.datasets import load_iris
    from sklearn.linear_model import LogisticRegression
    from sklearn.multioutput import MultiOutputClassifier

    features, species = load_iris(return_X_y=True)
    targets = np.column_stack([species, features[:, 1] > 3])
    estimator = MultiOutputClassifier(LogisticRegression(max_iter=500)).fit(features, targets)
    return to_onnx(estimator, features[:1].astype(np.float32), options={"zipmap": False}), estimator


def dict_classifier():
    """A pipeline whose input, `features`, is a map with the keys `age`, `load` and `wear`. Also gives the estimator."""
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    rows = [{"wear": 1.0, "age": 2.0}, {"load": 3.0}, {"wear": 5.0}, {"load": 1.0, "age": 1.0}]
    estimator = make_pipeline(DictVectorizer(), LogisticRegression()).fit(rows, ["keep", "swap", "keep", "swap"])
    features = DictionaryType(StringTensorType([1]), FloatTensorType([1]))
    return to_onnx(estimator, initial_types=[("features", features)]), estimator


def exported(name):
    """A tiny model as its real exporter wrote it. `fixtures/exports/make.py` names them."""
    return onnx.load_from_string(gzip.decompress((EXPORTS / f"{name}.onnx.gz").read_bytes()))


# Models that must not be batched.


def mean_over_rows():
    """y is [1, 4], however many rows come."""
    return build([node("ReduceMean", ["x"], ["y"], axes=[0])], [value("x")], [value("y", ["one", 4])])


def centred():
    """y = x - the mean of the rows: the right shape, but each row depends on the others."""
    nodes = [node("ReduceMean", ["x"], ["mean"], axes=[0]), node("Sub", ["x", "mean"], ["y"])]
    return build(nodes, [value("x")], [value("y")])


def mean_for_nan():
    """y = x with each NaN replaced by the mean of its column, in which a NaN counts as 0. It passes the probe."""
    nodes = [
        node("IsNaN", ["x"], ["missing"]),
        node("Where", ["missing", "zero", "x"], ["known"]),
        node("ReduceMean", ["known"], ["mean"], axes=[0]),
        node("Where", ["missing", "mean", "x"], ["y"]),
    ]
    return build(nodes, [value("x", ["n", 2])], [value("y", ["n", 2])], zero=0.0)


def cumsum():
    return build([node("CumSum", ["x", "axis"], ["y"])], [value("x")], [value("y")], axis=0)


def voice():
    """`x` [n, length] times the sum of `scales` [3]."""
    nodes = [node("ReduceSum", ["scales"], ["gain"], keepdims=0), node("Mul", ["x", "gain"], ["y"])]
    return build(nodes, [value("x", ["n", "length"]), value("scales", [3])], [value("y", ["n", "length"])])


def state_on_axis_one(layers=2):
    """`x` [n, 4] and `state` [2, n, 4] to `y` and `next_state`."""
    nodes = [
        node("Add", ["state", "x"], ["next_state"]),
        node("ReduceMax", ["next_state"], ["y"], axes=[0], keepdims=0),
    ]
    state = [layers, "n", 4]
    return build(nodes, [value("x"), value("state", state)], [value("y"), value("next_state", state)])


def scalar_input():
    """y = x * `gain`, a scalar."""
    return build([node("Mul", ["x", "gain"], ["y"])], [value("x"), value("gain", [])], [value("y")])


def fixed_batch():
    return affine(shape=(1, 4))


def _rows_where(comparison):
    nodes = [
        node("ReduceMax", ["x"], ["largest"], axes=[1], keepdims=0),
        node(comparison, ["largest", "trigger"], ["keep"]),
        node("Compress", ["x", "keep"], ["y"], axis=0),
    ]
    return build(nodes, [value("x")], [value("y", ["found", 4])], trigger=TRIGGER)


def empty_detector():
    """Gives the rows that hold TRIGGER or more, so it finds nothing in noise."""
    return _rows_where("GreaterOrEqual")


def drops_triggered_rows():
    """y = x without the rows that hold TRIGGER or more. It passes the probe, but not the row analysis."""
    return _rows_where("Less")


def constant_output():
    return affine(scale=0.0)


def noisy():
    nodes = [node("RandomNormalLike", ["x"], ["noise"]), node("Add", ["x", "noise"], ["y"])]
    return build(nodes, [value("x")], [value("y")])


def dynamically_quantized():
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["quantized", "scale", "zero"]),
        node("DequantizeLinear", ["quantized", "scale", "zero"], ["y"]),
    ]
    return build(nodes, [value("x")], [value("y")])


def picky():
    """INT64 `x` [n] to row x - 5000 of TABLE. It is healthy, and rejects all made-up input."""
    nodes = [node("Sub", ["x", "offset"], ["index"]), node("Gather", ["table", "index"], ["y"])]
    return build(nodes, [value("x", ["n"], "INT64")], [value("y")], table=TABLE, offset=5000)
