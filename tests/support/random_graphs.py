"""Seeded random graphs from operators that do and do not mix rows, and input for them with every awkward value.

A graph is grown one step at a time. Each step is run on a batch of three rows to learn its shape, and is dropped if it
fails, so that nothing here shares the reasoning of the analysis that it tests. Axes are chosen blindly, the first too.
"""

from math import prod
from random import Random

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tests.support.graphs import node, value

#: Of the batch that graphs are grown on.
ROWS = 3
_ROW_SHAPES = [(), (1,), (4,), (3,), (5,), (17,), (2, 2), (2, 3), (4, 2), (2, 2, 2), (1, 3, 2)]
_AWKWARD = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 0, 1, 1, 2, 2, -1, -3, 0.5, 80], np.float32)
_END = 2**63 - 1
_FLOAT, _INT64 = TensorProto.FLOAT, TensorProto.INT64


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def awkward_rows(random, count, row_shape):
    """About half of the rows are finite, so that a NaN from a neighbour shows."""
    rows = [random.choices(_AWKWARD[random.choice([0, 3]) :], k=prod(row_shape)) for _ in range(count)]
    return np.array(rows, np.float32).reshape(count, *row_shape)


def random_graph(seed):
    """A model from FP32 `x` to `y`, and the shape of one row of `x`."""
    grower = _Grower(Random(seed))
    for _ in range(grower.random.randint(1, 5)):
        grower.grow()
    return grower.finish(), grower.row_shape


def _needed(nodes, names):
    """Adds to `names` all that these nodes read."""
    kept = []
    for each in reversed(nodes):
        if names & set(each.output):
            kept.insert(0, each)
            names.update(each.input)
            for attribute in each.attribute:
                names.update(name for inner in attribute.g.node for name in inner.input)
    return kept


class _Grower:
    def __init__(self, random):
        self.random = random
        self.row_shape = random.choice(_ROW_SHAPES)
        self.declared = ["n", *(size if random.random() < 0.8 else f"d{at}" for at, size in enumerate(self.row_shape))]
        self.nodes, self.constants, self.count = [], [], 0
        self.shapes = {"x": (ROWS, *self.row_shape)}
        self.last = "x"

    def grow(self):
        for _ in range(6):
            kept = len(self.nodes)
            source = self.last if self.random.random() < 0.85 else self.other()
            try:
                name = self.random.choice(_STEPS)(self, source)
                result = session_of(self.model(name)).run(None, {"x": np.ones(self.shapes["x"], np.float32)})[0]
            except Exception:
                result = None
            if result is not None and 0 < result.size <= 600 and result.ndim <= 5:
                self.shapes[name], self.last = result.shape, name
                return
            del self.nodes[kept:]

    def finish(self):
        """Gives most graphs a row for each input row, whatever has become of the batch axis."""
        name, shape = self.last, self.shapes[self.last]
        if shape[:1] != (ROWS,):
            if ROWS in shape and self.random.random() < 0.7:
                first = shape.index(ROWS)
                name = self.add("Transpose", name, perm=[first, *(at for at in range(len(shape)) if at != first)])
            elif prod(shape) % ROWS == 0:
                name = self.add("Reshape", name, self.add("Concat", self.size("x", 0), [-1], axis=0))
            else:
                name = self.add("Add", "x", self.add("ReduceSum", name, keepdims=0))
        if self.random.random() < 0.9:
            self.nodes = _needed(self.nodes, {name})
        return self.model(name)

    def model(self, name):
        nodes = [*self.nodes, node("Identity", [name], ["y"])]
        graph = helper.make_graph(nodes, "random", [value("x", self.declared)], [value("y", None)], self.constants)
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 3)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def add(self, operator, *operands, outputs=1, pick=0, **attributes):
        """Operands that are not names become constants."""
        names = [each if isinstance(each, str) else self.constant(each) for each in operands]
        results = [self.name() for _ in range(outputs)]
        self.nodes.append(node(operator, names, results, **attributes))
        return results[pick]

    def constant(self, content):
        array = np.asarray(content)
        self.constants.append(numpy_helper.from_array(array.astype("f") if array.dtype == "d" else array, self.name()))
        return self.constants[-1].name

    def weights(self, *shape):
        return np.array(self.random.choices([-1.0, 0.0, 0.5, 1.0, 2.0], k=prod(shape))).reshape(shape)

    def other(self):
        return self.random.choice(list(self.shapes))

    def axis(self, name):
        rank = len(self.shapes[name])
        return self.random.randrange(-rank, rank)

    def size(self, name, axis):
        """The length of an axis, as a list of one that is read at run time."""
        return self.add("Gather", self.add("Shape", name), [axis])

    def positions(self, name, axis):
        return self.add("Range", 0, self.add("Squeeze", self.size(name, axis)), 1)

    def choice(self, words):
        return self.random.choice(words.split())

    def subgraph(self, inputs, make):
        """`make` adds the nodes, and gives each output's name and datatype."""
        outer, self.nodes = self.nodes, []
        try:
            outputs = [value(self.add("Identity", name), None, datatype) for name, datatype in make()]
            return helper.make_graph(self.nodes, self.name(), inputs, outputs)
        finally:
            self.nodes = outer


def _unary(g, x):
    return g.add(g.choice("Neg Abs Relu Sigmoid Sign Floor Tanh Reciprocal Identity"), x)


def _cast(g, x):
    to = getattr(TensorProto, g.choice("UINT8 INT16 INT32 UINT32 INT64 UINT64 DOUBLE"))
    cast = g.add("Cast", g.add("Mul", x, g.random.choice([1.0, 3e9])), to=to)
    match g.choice("plain reduce compare sign"):
        case "reduce":
            cast = g.add(g.choice("ReduceMax ReduceMin"), cast, [g.axis(x)])
        case "compare":
            cast = g.add(g.choice("Max Min Clip"), cast, g.add("Cast", 2, to=to))
        case "sign":
            cast = g.add("Sign", cast)
    return g.add("Cast", cast, to=_FLOAT)


def _binary(g, x):
    shape = [size if g.random.random() < 0.6 else 1 for size in g.shapes[x]][g.random.randint(0, 2) :]
    return g.add(g.choice("Add Sub Mul Div Max Min"), x, g.other() if g.random.random() < 0.7 else g.weights(*shape))


def _replace_some(g, x):
    """Shows only for some values, as the mean that stands in for a NaN does."""
    test = g.add("Equal", x, 0.0) if g.random.random() < 0.3 else g.add(g.choice("IsNaN IsInf"), x)
    return g.add("Where", test, g.add("ReduceMean", g.add("Where", test, 0.0, x), [g.axis(x)]), x)


def _reduce(g, x):
    axes = [[g.axis(x)]] if g.random.random() < 0.9 else []
    operator = g.choice("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1")
    return g.add(operator, x, *axes, keepdims=g.random.randint(0, 1))


def _along(g, x):
    axis = g.axis(x)
    match g.choice("plain cumulative arg top norm"):
        case "plain":
            return g.add(g.choice("Softmax LogSoftmax Hardmax LpNormalization"), x, axis=axis)
        case "cumulative":
            return g.add("CumSum", x, axis, reverse=g.random.randint(0, 1))
        case "arg":
            return g.add("Cast", g.add(g.choice("ArgMax ArgMin"), x, axis=axis), to=_FLOAT)
        case "top":
            top = g.add("TopK", x, [g.random.randint(1, 2)], axis=axis, outputs=2, pick=g.random.randint(0, 1))
            return g.add("Cast", top, to=_FLOAT)
    return g.add("LayerNormalization", x, g.weights(*g.shapes[x][axis:]), axis=axis)


def _transpose(g, x):
    return g.add("Transpose", x, perm=g.random.sample(range(len(g.shapes[x])), len(g.shapes[x])))


def _reshape(g, x):
    """To a shape of literals, lengths read from any tensor, their products, zeros and a -1."""
    parts = []
    for _ in range(g.random.randint(0, 2)):
        source = g.random.choice([x, x, "x"])
        size = g.size(source, g.axis(source))
        parts.append(g.random.choice([size, size, g.add("Mul", size, 2), [0], [1], [2], [3], [4]]))
    parts.insert(g.random.randint(0, len(parts)), [-1])
    return g.add("Reshape", x, g.add("Concat", *parts, axis=0))


def _there_and_back(g, x):
    """Merges axes, works on the result, and splits them out again, as attention does."""
    merged = g.add("Flatten", x, axis=g.axis(x))
    if turned := g.random.random() < 0.3:
        merged = g.add("Transpose", merged)
    worked = g.add("CumSum", merged, g.random.randint(0, 1)) if g.random.random() < 0.7 else merged
    if turned and g.random.random() < 0.6:
        worked = g.add("Transpose", worked)
    return g.add("Reshape", worked, g.add("Shape", x))


def _change_rank(g, x):
    if g.random.random() < 0.3:
        return g.add("Flatten", x, axis=g.axis(x))
    return g.add(g.choice("Unsqueeze Unsqueeze Squeeze"), x, *([[g.axis(x)]] if g.random.random() < 0.9 else []))


def _slice(g, x):
    end = g.size(g.other(), 0)
    bounds = g.random.choice([(0, _END, 1), (-2, _END, 1), (0, 1, 1), (0, 3, 1), (-1, -_END, -1), (0, _END, 2), None])
    start, end, step = ([0], end, [1]) if bounds is None else ([each] for each in bounds)
    return g.add("Slice", x, start, end, [g.axis(x)], step)


def _grow(g, x):
    rank, axis = len(g.shapes[x]), g.axis(x)
    match g.choice("concat split pad tile expand"):
        case "concat":
            return g.add("Concat", x, g.other(), axis=axis)
        case "split":
            return g.add("Split", x, axis=axis, num_outputs=2, outputs=2, pick=g.random.randint(0, 1))
        case "pad":
            return g.add("Pad", x, g.random.choice([[1, 0], [1, -1], [0, 0]]), "", [axis], mode="constant")
    counts = [g.random.choice([[1], [1], [2], g.size("x", 0)]) for _ in range(rank + g.random.randint(0, 1))]
    return g.add("Tile" if len(counts) == rank else "Expand", x, g.add("Concat", *counts, axis=0))


def _gather(g, x):
    axis = g.axis(x)
    match g.choice("fixed own table elements scatter"):
        case "fixed":
            return g.add("Gather", x, g.random.choice([0, -1, [0], [0, 0], [1, 0, 0]]), axis=axis)
        case "own":
            return g.add("Gather", x, g.positions(g.other(), 0), axis=axis)
    indices = g.add("Cast", g.add("Greater", g.random.choice([x, g.other()]), 0.0), to=_INT64)
    if g.random.random() < 0.3:
        return g.add("Gather", g.weights(2, 2), indices, axis=g.random.randint(0, 1))
    if g.random.random() < 0.6:
        return g.add("GatherElements", x, indices, axis=axis)
    return g.add("ScatterElements", x, indices, g.add("Neg", x), axis=axis, reduction="add")


def _index_by_row(g, x):
    """x[arange(n), place], as each exporter writes it. A place may stray into another row."""
    rows, other = g.positions("x", 0), g.add("Flatten", g.other())
    place = g.add("ArgMax", g.add("Cast", g.add("Greater", other, 0.0), to=_FLOAT), axis=1, keepdims=0)
    if g.random.random() < 0.3:
        place = g.add("Sub", place, 1)
    if g.random.random() < 0.5:
        stride = g.random.choice([g.size(x, 1), g.size(x, 1), 1])
        return g.add("Gather", g.add("Flatten", x, axis=2), g.add("Add", g.add("Mul", rows, stride), place))
    columns = [g.add("Unsqueeze", each, [1]) for each in (rows, place)]
    coordinates = g.add("Concat", *columns[:: g.random.choice([1, 1, -1])], axis=1)
    picked = g.add("GatherND", x, coordinates)
    return picked if g.random.random() < 0.5 else g.add("ScatterND", x, coordinates, g.add("Neg", picked))


def _use_size(g, x):
    source = g.other()
    axis = g.axis(source)
    match g.choice("length count position filled"):
        case "length":
            number = g.add(g.choice("Add Mul Div Min"), g.size(source, axis), 2)
        case "count":
            number = g.add("Div", g.add("Size", source), g.random.choice([1, g.size("x", 0)]))
        case "position":
            number = g.add("Reshape", g.positions(source, axis), [-1, *[1] * g.random.randint(0, 2)])
        case _:
            number = g.add("ConstantOfShape", g.add("Shape", source), value=numpy_helper.from_array(np.ones(1, "f")))
    return g.add("Add", x, g.add("Cast", number, to=_FLOAT))


def _multiply(g, x):
    shape = g.shapes[x]
    match g.choice("right left other gemm einsum"):
        case "right":
            return g.add("MatMul", x, g.weights(shape[-1], 2))
        case "left":
            return g.add("MatMul", g.weights(g.random.randint(1, 3), shape[-2]), x)
        case "other":
            return g.add("MatMul", x, _transpose(g, g.other()))
        case "gemm":
            return g.add("Gemm", x, g.other(), transA=g.random.randint(0, 1), transB=g.random.randint(0, 1))
    letters = "abcde"[: len(shape)]
    result = "".join(g.random.sample(letters, g.random.randint(1, len(shape))))
    return g.add("Einsum", x, x, equation=f"{letters},{g.random.choice([letters, letters[::-1]])}->{result}")


def _layer(g, x):
    shape = g.shapes[x]
    match g.choice("convolution pool norm resize triangle recurrent"):
        case "convolution":
            sides = len(shape) - 2
            kernel = g.weights(shape[1], shape[1], *[2] * sides)
            settings = {"pads": [g.random.randint(0, 1)] * 2 * sides, "strides": [g.random.randint(1, 2)] * sides}
            return g.add(g.choice("Conv ConvTranspose"), x, kernel, **settings)
        case "pool":
            window = {"kernel_shape": [2] * (len(shape) - 2), "strides": [2] * (len(shape) - 2)}
            pooled = g.add("MaxPool", x, **window, ceil_mode=1, outputs=2, pick=g.random.randint(0, 1))
            return g.add("Cast", pooled, to=_FLOAT)
        case "norm":
            return g.add("InstanceNormalization", x, g.weights(shape[1]), g.weights(shape[1]))
        case "resize":
            return g.add(
                "Resize", x, "", g.random.choices([1.0, 1.0, 2.0], k=len(shape)), mode=g.choice("nearest linear")
            )
        case "triangle":
            return g.add("Trilu", x)
    return g.add("RNN", x, g.weights(1, 2, shape[-1]), g.weights(1, 2, 2), hidden_size=2)


def _classical(g, x):
    width, domain = g.shapes[x][-1], {"domain": "ai.onnx.ml"}
    numbers = (g.weights(width) + np.arange(width)).tolist()
    match g.choice("scale impute normalise linear pick quantise"):
        case "scale":
            return g.add("Scaler", x, scale=numbers, offset=numbers, **domain)
        case "impute":
            return g.add("Imputer", x, imputed_value_floats=numbers, replaced_value_float=np.nan, **domain)
        case "normalise":
            return g.add("Normalizer", x, norm="L1", **domain)
        case "linear":
            return g.add("LinearRegressor", x, coefficients=numbers, **domain)
        case "pick":
            return g.add("ArrayFeatureExtractor", x, [0], **domain)
    return g.add("Cast", g.add("DynamicQuantizeLinear", x, outputs=3), to=_FLOAT)


def _keeping_shape(g, x, like):
    return g.add("CumSum", x, g.axis(like)) if g.random.random() < 0.6 else g.add("Add", x, like)


def _control(g, x):
    """A small number from a constant, a length or the data."""
    of_data = g.add("Cast", g.add("ReduceMax", g.add("Cast", g.add("IsNaN", x), to=_FLOAT), keepdims=0), to=_INT64)
    return g.random.choice([2, g.add("Squeeze", g.size(x, g.axis(x))), g.add("Squeeze", g.size(x, -1)), of_data])


def _if(g, x):
    condition = g.add("Equal", _control(g, x), g.random.randint(1, 2))
    branches = [g.subgraph([], lambda: [(_keeping_shape(g, x, x), "FP32")]) for _ in range(2)]
    return g.add("If", condition, then_branch=branches[0], else_branch=branches[1])


def _loop(g, x):
    step, going, carried = g.name(), g.name(), g.name()

    def body():
        turned = g.add("Transpose", carried) if g.random.random() < 0.2 else carried
        return [(going, "BOOL"), (_keeping_shape(g, turned, x), "FP32"), (carried, "FP32")]

    inputs = [value(step, [], "INT64"), value(going, [], "BOOL"), value(carried, None)]
    count = g.add("Add", _control(g, x), 1)
    return g.add("Loop", count, True, x, body=g.subgraph(inputs, body), outputs=2, pick=g.random.randint(0, 1))


def _scan(g, x):
    # ONNX Runtime's Scan divides by zero on an empty tensor.
    if any(each.op_type in ("Slice", "Split") for each in g.nodes):
        return x
    state, item, axis = g.name(), g.name(), g.axis(x)
    body = g.subgraph([value(state, None), value(item, None)], lambda: [(g.add("Add", state, item), "FP32")] * 2)
    start = g.add("Gather", x, 0, axis=axis)
    axes = {"scan_input_axes": [axis], "scan_output_axes": [g.random.choice([0, axis])]}
    return g.add("Scan", start, x, body=body, num_scan_inputs=1, **axes, outputs=2, pick=g.random.randint(0, 1))


_STEPS = [
    _unary, _binary, _binary, _replace_some, _reduce, _along, _along, _transpose, _transpose, _reshape, _reshape,
    _there_and_back, _change_rank, _slice, _grow, _grow, _gather, _index_by_row, _use_size, _multiply, _layer, _layer,
    _classical, _if, _loop, _scan, _cast, _reduce,
]  # fmt: skip
