"""The built-in text embedder, with a real tokenizer and a model whose vectors can be worked out by hand."""

import numpy as np
import pytest

from edge.errors import BadRequest, LoadError
from tests.support import graphs
from tests.support.graphs import node, value
from tests.support.handled import Handled

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "c"]
VECTORS = np.random.default_rng(0).standard_normal((len(WORDS), 6)).astype(np.float32)
TOKENIZER = {
    "version": "1.0",
    # Left-overs like these are in all-MiniLM-L6-v2's file.
    "truncation": {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0},
    "padding": {
        "strategy": {"Fixed": 8}, "direction": "Right", "pad_to_multiple_of": None, "pad_id": 0, "pad_type_id": 0,
        "pad_token": "[PAD]",
    },
    "added_tokens": [],
    "normalizer": None,
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
    "decoder": None,
    "model": {
        "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        "vocab": {word: index for index, word in enumerate(WORDS)},
    },
}  # fmt: skip


def encoder(length="length", *, heeds_mask=True, positions=600):
    """Each token's vector plus the sum over the text. Like a transformer, it fails on more than `positions` tokens."""
    nodes = [
        node("Gather", ["table", "input_ids"], ["tokens"]),
        node("CumSum", ["attention_mask", "one"], ["places"]),
        node("Gather", ["ones", "places"], ["unit"]),
        node("Mul", ["attention_mask", "unit"], ["mask"]),
        node("Cast", ["mask" if heeds_mask else "unit"], ["weights"], to=graphs.ELEMENT_TYPES["FP32"]),
        node("Unsqueeze", ["weights", "second"], ["row"]),
        node("MatMul", ["row", "tokens"], ["context"]),
        node("Add", ["tokens", "context"], ["hidden"]),
    ]
    inputs = [value(name, ["n", length], "INT64") for name in ("input_ids", "attention_mask")]
    outputs = [value("hidden", ["n", length, 6])]
    return graphs.build(nodes, inputs, outputs, table=VECTORS, one=1, second=[1], ones=[1] * (positions + 1))


def expected(text, limit=512, pool=lambda hidden: hidden.mean(axis=0), normalize=True):
    tokens = VECTORS[[2, *[WORDS.index(word) for word in text.split()][: limit - 2], 3]]
    vector = pool(tokens + tokens.sum(axis=0))
    return pytest.approx(vector / np.linalg.norm(vector) if normalize else vector, abs=1e-4)


@pytest.fixture
def embedder(tmp_path):
    def load(files=None, graph=None, run_rows=32, **options):
        files = {"tokenizer.json": TOKENIZER, **(files or {})}
        return Handled(tmp_path, graph or encoder(), "text_embedder", files, run_rows=run_rows, handler_options=options)

    return load


TEXTS = ["a", "b c a b c a b c a b", "", "c c b", "a b " * 20]


def test_texts_of_mixed_lengths_share_runs_and_keep_their_answers(embedder):
    model = embedder()
    assert model.post(*map(str.encode, TEXTS)) == [expected(text) for text in TEXTS]
    assert model.run_shapes() == [(4, 16), (1, 48)]


@pytest.mark.parametrize("arguments", [{"graph": encoder(heeds_mask=False)}, {"run_rows": 0}])
def test_texts_are_not_padded_where_that_could_change_answers(embedder, arguments):
    model = embedder(**arguments)
    assert model.post(*map(str.encode, TEXTS)) == [expected(text) for text in TEXTS]
    assert model.run_shapes() == [(1, len(text.split()) + 2) for text in TEXTS]


@pytest.mark.parametrize(
    ("files", "options", "limit"),
    [
        ({}, {}, 512),
        (
            {"tokenizer_config.json": {"model_max_length": 100}, "config.json": {"max_position_embeddings": 300}},
            {},
            100,
        ),
        (
            {"tokenizer_config.json": {"model_max_length": 10**30}, "config.json": {"max_position_embeddings": 70}},
            {},
            70,
        ),
        ({"config.json": {"max_position_embeddings": 66, "model_type": "roberta"}}, {}, 64),
        ({"sentence_bert_config.json": {"max_seq_length": 40}, "config.json": {"max_position_embeddings": 70}}, {}, 40),
        ({"sentence_bert_config.json": {"max_seq_length": 40}}, {"maxTokens": 20}, 20),
    ],
)
def test_long_text_is_cut_at_the_models_own_limit(embedder, files, options, limit):
    model = embedder(files, **options)
    text = "a " * 15 + "b " * 80 + "c " * 50_000
    assert model.post(text.encode()) == [expected(text, limit)]
    assert model.run_shapes() == [(1, limit)]


def test_words_after_a_long_blank_still_count(embedder):
    assert embedder(maxTokens=8).post(b"a" + b" " * 100_000 + b"b c") == [expected("a b c")]


def test_a_fixed_length_model_is_filled_and_cut_to_that_length(embedder):
    assert embedder(graph=encoder(12)).post(b"a b", b"c " * 30) == [expected("a b"), expected("c " * 30, 12)]


def test_pooling_and_normalisation_follow_the_model_and_the_options(embedder):
    files = {"1_Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}}
    assert embedder(files).post(b"a b") == [expected("a b", pool=lambda hidden: hidden[0])]
    assert embedder(files, pooling="mean", normalize=False).post(b"a b") == [expected("a b", normalize=False)]


def test_bytes_that_are_not_text_fail_only_their_caller(embedder):
    bad, marked = embedder().post(b"a \xff", b"\xef\xbb\xbfa b\r\n")
    assert (type(bad), str(bad)) == (BadRequest, "the text is not UTF-8, at byte 2")
    assert marked == expected("a b")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"graph": graphs.affine()}, "feeds input_ids"),
        ({"graph": encoder(positions=100)}, "could not answer a sample"),
        ({"files": {"tokenizer.json": "{}"}}, "tokenizer.json cannot be used"),
        ({"files": {"1_Pooling/config.json": {"pooling_mode_max_tokens": True}}}, "max_tokens"),
        ({"pooling": "max"}, "handlerOptions"),
    ],
)
def test_a_model_that_cannot_embed_fails_at_load(embedder, arguments, words):
    with pytest.raises(LoadError, match=words):
        embedder(**arguments)
