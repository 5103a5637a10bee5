"""Small text models with a real tokenizer, whose answers can be worked out by hand."""

import json

import numpy as np

from tests.support import graphs
from tests.support.graphs import node, value

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "c"]
VECTORS = np.random.default_rng(0).standard_normal((len(WORDS), 6)).astype(np.float32)
#: What each word adds to each class's logit. In the second text of a pair it counts twice.
LOGITS = np.array([[9, 9, 9], [0, 0, 0], [0, 0, 0], [0, 0, 0], [0.1, 0, -0.1], [-0.05, 0.2, 0], [0.02, 0, 0.3]], "f")
LIMIT = 16
TOKENIZER_FILES = {"vocab.txt": "\n".join(WORDS), "tokenizer_config.json": {"model_max_length": LIMIT}}
EMBEDDER_FILES = TOKENIZER_FILES | {"1_Pooling/config.json": {"pooling_mode_mean_tokens": True}}


def too_large_files():
    """A tokenizer that does not fit the model's memory limit, as the graph does."""
    return {"vocab.txt": "\n".join([*WORDS, *map(str, range(300_000))]), "model-config.yaml": "memoryLimitMB: 60"}


def write_files(folder, files):
    """Text and bytes are written as they are, and anything else as JSON."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def write_model(folder, graph, files):
    write_files(folder, files)
    graphs.save(graph, folder / "model.onnx")


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def _weighted_sum(weights, result):
    return [
        node("Gather", ["table", "input_ids"], ["tokens"]),
        node("Cast", [weights], ["weights"], to=graphs.ELEMENT_TYPES["FP32"]),
        node("Unsqueeze", ["weights", "second"], ["row"]),
        node("MatMul", ["row", "tokens"], [result]),
    ]


def _inputs(*names):
    return [value(name, ["n", "length"], "INT64") for name in ("input_ids", "attention_mask", *names)]


def embedder():
    """Each token's vector plus the sum over the text."""
    nodes = [*_weighted_sum("attention_mask", "context"), node("Add", ["tokens", "context"], ["hidden"])]
    return graphs.build(nodes, _inputs(), [value("hidden", ["n", "length", 6])], table=VECTORS, second=[1])


def embedding(text, dimensions=None, *, normalize=True):
    tokens = VECTORS[[2, *ids(text), 3]]
    vector = (tokens + tokens.sum(axis=0)).mean(axis=0)[:dimensions]
    return vector / np.linalg.norm(vector) if normalize else vector


def scorer(classes):
    nodes = [
        node("Add", ["attention_mask", "token_type_ids"], ["counts"]),
        *_weighted_sum("counts", "sums"),
        node("Squeeze", ["sums", "second"], ["logits"]),
    ]
    outputs = [value("logits", ["n", classes])]
    return graphs.build(nodes, _inputs("token_type_ids"), outputs, table=LOGITS[:, :classes].copy(), second=[1])


def scorer_files(*labels, **config):
    config |= {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(labels))}
    return TOKENIZER_FILES | {"config.json": config}


def logits(first, second=""):
    return LOGITS[ids(first)].sum(axis=0) + 2 * LOGITS[ids(second)].sum(axis=0)


def sigmoid(logit):
    return 1 / (1 + np.exp(-logit))
