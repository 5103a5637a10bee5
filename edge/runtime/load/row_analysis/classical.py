"""Rules for the operators of scikit-learn's and the tree libraries' converters: `ai.onnx.ml`, and those for text."""

from functools import reduce

from edge.runtime.load.row_analysis.arithmetic import elementwise
from edge.runtime.load.row_analysis.layout import reshaped
from edge.runtime.load.row_analysis.nodes import Node, Rule, for_each
from edge.runtime.load.row_analysis.sizes import product, total, unknown
from edge.runtime.load.row_analysis.values import (
    ACROSS_ROWS,
    UNKNOWN_FORM,
    Axis,
    Ragged,
    Unproved,
    Value,
    length,
    same_axis,
    tensor,
    within_rows,
)

_ML = "ai.onnx.ml"


def _samples(value: Value) -> Axis:
    """A tensor of one axis is a single sample, so a batch of them would be taken for its features."""
    *samples, features = value.axes
    within_rows([features])
    if len(samples) > 1:
        raise Unproved(UNKNOWN_FORM)
    return samples[0] if samples else 1


def _count(node: Node, *names: str) -> int:
    return max(len(node.attribute(name, ())) for name in names)


def _per_feature(node: Node) -> Value:
    lists = ("scale", "offset", "imputed_value_floats", "imputed_value_int64s")
    if node.operator.endswith("Normalizer") or _count(node, *lists) > 1:
        _samples(node[0])
    return tensor(node[0].axes)


def _classifier(node: Node) -> list[Value]:
    samples = _samples(node[0])
    classes = _count(node, "classlabels_strings", "classlabels_ints", "classlabels_int64s")
    if node.operator.endswith("SVMClassifier"):
        # Without probabilities, there is a score for each pair of classes.
        sure = classes == 2 or _count(node, "prob_a") > 0
    else:
        sure = node.operator.endswith("TreeEnsembleClassifier") or _count(node, "intercepts") == classes
    return [tensor([samples]), tensor([samples, classes if sure and classes > 1 else unknown()])]


def _regressor(node: Node) -> Value:
    single = 1 if node.operator.endswith(("SVMRegressor", "LinearRegressor")) else unknown()
    return tensor([_samples(node[0]), node.attribute("n_targets") or node.attribute("targets") or single])


def _array_feature_extractor(node: Node) -> Value:
    *leading, last = node[0].axes
    within_rows([last])
    (picked,) = reshaped(node[1], [product(map(length, node[1].axes))]).axes
    return tensor([*(leading or [1]), picked])


def _feature_vectorizer(node: Node) -> Value:
    samples = reduce(same_axis, map(_samples, (node[0], *node.given(1))))
    return tensor([samples, total(node.attribute("inputdimensions"))])


def _string_normalizer(node: Node) -> Value:
    # It removes the elements that are stop words.
    if node.attribute("stopwords"):
        raise Unproved(ACROSS_ROWS)
    return tensor(node[0].axes)


def _tokenizer(node: Node) -> Value:
    if len(node[0].axes) != 1 or node.attribute("mark", 0):
        raise Unproved(UNKNOWN_FORM)
    return tensor([*node[0].axes, unknown()], None if node[0].is_shared else Ragged(node.attribute("pad_value")))


def _tf_idf(node: Node) -> Value:
    tokens = node[0]
    if isinstance(tokens.mark, Ragged) and tokens.mark.filler in node.attribute("pool_strings", ()):
        raise Unproved("counts the filler that brings a batch's texts to one length")
    samples = _samples(tokens)
    return tensor([*([samples] if len(tokens.axes) > 1 else []), max(node.attribute("ngram_indexes")) + 1])


RULES: dict[str, Rule] = {
    **for_each("Binarizer CategoryMapper LabelEncoder", elementwise, _ML),
    **for_each("Imputer Normalizer Scaler", _per_feature, _ML),
    **for_each("LinearClassifier SVMClassifier TreeEnsembleClassifier", _classifier, _ML),
    **for_each("LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor", _regressor, _ML),
    f"{_ML}.ArrayFeatureExtractor": _array_feature_extractor,
    f"{_ML}.FeatureVectorizer": _feature_vectorizer,
    f"{_ML}.OneHotEncoder": lambda node: tensor([*node[0].axes, _count(node, "cats_strings", "cats_int64s")]),
    "StringNormalizer": _string_normalizer,
    "TfIdfVectorizer": _tf_idf,
    "com.microsoft.MurmurHash3": elementwise,
    "com.microsoft.Tokenizer": _tokenizer,
}
