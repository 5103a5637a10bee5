"""The models that people serve stay batched, as their own exporters and converters write them."""

import subprocess
import sys
import warnings

import numpy as np
import onnxruntime
import pytest
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, naive_bayes, neighbors, neural_network, preprocessing, svm
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.pipeline import make_pipeline

from edge.runtime.load.graph import read_graph
from tests.support import graphs
from tests.support.worker import load_here

EXPORTS = sorted(path.name.removesuffix(".onnx.gz") for path in graphs.EXPORTS.glob("*.onnx.gz"))
ESTIMATORS = {
    "pipeline": lambda: make_pipeline(
        make_column_transformer(
            (SimpleImputer(), [0, 1]), (preprocessing.KBinsDiscretizer(encode="onehot-dense"), [2])
        ),
        preprocessing.StandardScaler(with_mean=False),
        preprocessing.PolynomialFeatures(),
        linear_model.LogisticRegression(),
    ),
    "forest": lambda: make_pipeline(PCA(2), ensemble.RandomForestClassifier(3, random_state=0)),
    "boosting": lambda: ensemble.GradientBoostingRegressor(n_estimators=3),
    "outliers": lambda: ensemble.IsolationForest(n_estimators=2, random_state=0),
    "svm": svm.SVC,
    "neighbours": neighbors.KNeighborsClassifier,
    "bayes": naive_bayes.GaussianNB,
    "perceptron": lambda: neural_network.MLPClassifier((4,), max_iter=3, random_state=0),
}


def read(model, folder):
    return read_graph(graphs.save(model, folder / "model.onnx"))


def converted(estimator, features, targets):
    with warnings.catch_warnings(action="ignore"):
        return to_onnx(estimator.fit(features, targets), features[:1], target_opset={"": 18, "ai.onnx.ml": 3})


def iris():
    features, targets = load_iris(return_X_y=True)
    return features.astype(np.float32), targets


@pytest.mark.parametrize("name", EXPORTS)
def test_an_exported_architecture_is_batched(tmp_path, name):
    batching = load_here(graphs.exported(name), tmp_path).report.facts.batching
    assert batching.size == 32, batching.reason


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_scikit_learn_model_is_proved_and_has_the_shapes_that_it_gives(tmp_path, name):
    features, targets = iris()
    graph = read(model := converted(ESTIMATORS[name](), features, targets), tmp_path)
    assert graph.row_mixing == ""
    session = onnxruntime.InferenceSession(graph.rewritten or model.SerializeToString(), None, ["CPUExecutionProvider"])
    for spec, array in zip(graph.signature.outputs, session.run(None, {"X": features[:7]}), strict=True):
        assert spec.shape == (-1, *array.shape[1:])


def test_a_text_pipeline_is_proved_unless_it_counts_the_filler(tmp_path):
    texts = np.array(["good pump", "bad old pump", "fine"])
    model = converted(make_pipeline(TfidfVectorizer(), linear_model.LogisticRegression()), texts, [0, 1, 0])
    assert read(model, tmp_path).row_mixing == ""
    (filler,) = (each for node in model.graph.node for each in node.attribute if each.name == "pad_value")
    filler.s = b"pump"
    assert "counts the filler" in read(model, tmp_path).row_mixing


def test_an_imputer_that_collects_the_rows_with_gaps_is_not_proved(tmp_path):
    assert "across the rows" in read(converted(KNNImputer(), *iris()), tmp_path).row_mixing


def test_the_analysis_needs_no_onnx_package(tmp_path):
    path = graphs.save(graphs.exported("bert-dynamo"), tmp_path / "model.onnx")
    code = (
        "import sys, pathlib, edge.runtime.load.graph as g; print(g.read_graph(pathlib.Path(sys.argv[1])).row_mixing)"
    )
    result = subprocess.run([sys.executable, "-c", f"{code}; print('onnx' in sys.modules)", path], capture_output=True)
    assert result.stdout == b"\nFalse\n", result.stderr
