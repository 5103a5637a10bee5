"""Rebuilds model.onnx, request.json and warmup.json. Run it with `python build.py`; it needs skl2onnx.

The model is a logistic regression from a flower's sepal length, sepal width, petal length and petal width, in cm, to
its species. The data is scikit-learn's copy of the Iris data, measured by Edgar Anderson and published in R. A. Fisher,
"The use of multiple measurements in taxonomic problems" (1936).
"""

import json
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression


def tensor(name: str, datatype: str, array: np.ndarray) -> dict[str, object]:
    return {"name": name, "datatype": datatype, "shape": list(array.shape), "data": array.ravel().tolist()}


if __name__ == "__main__":
    folder = Path(__file__).parent
    iris = load_iris()
    classifier = LogisticRegression(max_iter=1000).fit(iris.data, iris.target_names[iris.target])
    model = to_onnx(classifier, iris.data[:1].astype(np.float32))
    (folder / "model.onnx").write_bytes(model.SerializeToString())

    request = {"inputs": [tensor("X", "FP32", iris.data[:1])]}
    (folder / "request.json").write_text(json.dumps(request) + "\n")

    # One flower of each species. The answers are scikit-learn's, so they check the export as well as the device.
    flowers = iris.data[[0, 50, 100]]
    expected = [
        tensor("output_label", "BYTES", classifier.predict(flowers)),
        tensor("output_probability", "FP32", classifier.predict_proba(flowers).round(6)),
    ]
    warmup = {"inputs": [tensor("X", "FP32", flowers)], "expected": expected, "tolerance": 0.001}
    (folder / "warmup.json").write_text(json.dumps(warmup) + "\n")
