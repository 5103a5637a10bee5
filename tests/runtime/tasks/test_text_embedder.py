"""The built-in text embedder, with a real tokenizer and a model whose vectors can be worked out by hand."""

import numpy as np
import pytest
import safetensors.numpy

from edge.core.errors import BadRequest, LoadError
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
USUAL_FILES = {
    "tokenizer.json": TOKENIZER,
    "tokenizer_config.json": {"model_max_length": 512},
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
}
UNPOOLED = {"1_Pooling/config.json": None}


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
        files = USUAL_FILES | (files or {})
        files = {name: content for name, content in files.items() if content is not None}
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


@pytest.mark.parametrize(
    ("pooling", "pool"), [("max", lambda hidden: hidden.max(axis=0)), ("lasttoken", lambda hidden: hidden[-1])]
)
def test_padding_is_never_pooled(embedder, pooling, pool):
    model = embedder(UNPOOLED, pooling=pooling)
    assert model.post(b"a b", b"c") == [expected("a b", pool=pool), expected("c", pool=pool)]
    assert model.run_shapes() == [(2, 16)]


def constant(name, vector, *, by_token=False):
    """Gives `vector` for the text, or for each of its tokens."""
    nodes = [
        node("Identity", ["input_ids"], ["ids"])
        if by_token
        else node("Gather", ["input_ids", "zero"], ["ids"], axis=1),
        node("Gather", ["table", "ids"], [name]),
    ]
    output = value(name, ["n", *["t"] * by_token, *np.shape(vector)])
    table = np.array([vector] * len(WORDS), np.float32)
    return graphs.build(nodes, [value("input_ids", ["n", "t"], "INT64")], [output], table=table, zero=0)


def listed(*kinds):
    return [
        {"path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]


def dense(rows=((0, 3, 0, 0), (0, 4, 0, 0)), **keys):
    weight = np.array(rows, np.float32)
    config = {"in_features": weight.shape[1], "out_features": len(weight), "bias": False}
    return {
        "modules.json": listed("Transformer", "Pooling", "Dense"),
        "2_Dense/config.json": config | {"activation_function": "torch.nn.modules.linear.Identity"} | keys,
        "2_Dense/model.safetensors": safetensors.numpy.save({"linear.weight": weight}),
    }


@pytest.mark.parametrize(
    "graph",
    [
        constant("last_hidden_state", [0, 1, 0, 0], by_token=True),
        constant("sentence_embedding", [0, 1, 0, 0]),
        constant("sentence_embedding", [3, 4]),
    ],
    ids=["tokens", "pooled", "whole"],
)
def test_a_dense_module_is_applied_exactly_once(embedder, graph):
    assert embedder(dense(), graph).post(b"a b") == [pytest.approx([0.6, 0.8])]


@pytest.mark.parametrize(("model_type", "positions"), [("bert", [0, 1, 2]), ("xlm-roberta", [2, 3, 4])])
def test_positions_are_numbered_as_the_architecture_numbers_them(embedder, model_type, positions):
    graph = encoder()
    graph.graph.input.append(value("position_ids", ["n", "length"], "INT64"))
    model = embedder({"config.json": {"model_type": model_type}}, graph, run_rows=0)
    model.post(b"a")
    assert model.runs[0]["position_ids"].tolist() == [positions]


def vocabulary(words, encoding="utf-8", line_end="\n"):
    return {"tokenizer.json": None, "vocab.txt": line_end.join([*words, "", ""]).encode(encoding)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_vocabulary_is_tokenizer_enough_however_it_was_saved(embedder, encoding):
    assert embedder(vocabulary(WORDS, encoding, "\r\n")).post(b"A c") == [expected("a c")]


def test_a_vocabulary_in_utf_16_is_refused_by_that_name(embedder):
    with pytest.raises(LoadError, match=r"vocab\.txt: looks like UTF-16"):
        embedder(vocabulary(WORDS, "utf-16", "\r\n"))


def test_a_long_text_keeps_its_end_where_the_tokenizer_cuts_on_the_left(embedder):
    model = embedder({"tokenizer_config.json": {"truncation_side": "left"}}, maxTokens=5)
    assert model.post(b"a " * 50_000 + b"b c b") == [expected("b c b")]


def test_no_text_is_cut_at_a_limit_that_no_file_gives(embedder):
    fits, too_long = embedder({"tokenizer_config.json": None}).post(b"a " * 510, b"a " * 511)
    assert fits == expected("a " * 510)
    assert isinstance(too_long, BadRequest)
    assert "set maxTokens" in str(too_long)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_text_in_utf_16_is_refused_by_that_name(embedder, encoding):
    (reply,) = embedder().post("a b".encode(encoding))
    assert (type(reply), str(reply)) == (BadRequest, "the text is UTF-16; send it as UTF-8")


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
        ({"files": {"1_Pooling/config.json": {"pooling_mode_median": True}}}, "pooling_mode_median"),
        ({"pooling": "median"}, "handlerOptions"),
        ({"files": UNPOOLED}, "set `pooling` under handlerOptions"),
        ({"files": {"tokenizer.json": None}}, "needs tokenizer.json or vocab.txt"),
        ({"files": vocabulary(["", *WORDS])}, "vocab.txt, line 1: it is blank"),
        ({"files": vocabulary(WORDS[3:])}, r"lacks '\[UNK\]'"),
        ({"files": vocabulary(WORDS) | {"config.json": {"model_type": "esm"}}}, "not enough for 'esm'"),
        ({"files": {"tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.T", None]}}}}, "auto_map"),
        ({"files": {"tokenizer_config.json": {"add_eos_token": True, "eos_token": "c"}}}, "add_eos_token"),
        ({"files": {"sentence_bert_config.json": {"transformer_task": "fill-mask"}}}, "transformer_task"),
        ({"files": {"sentence_bert_config.json": {"processing_kwargs": {"text": {}}}}}, "processing_kwargs"),
        ({"files": {"config_sentence_transformers.json": {"model_type": "SparseEncoder"}}}, "SparseEncoder"),
        ({"files": {"modules.json": listed("StaticEmbedding")}}, "StaticEmbedding"),
        ({"files": {"modules.json": listed("Transformer", "WordWeights", "Pooling")}}, "WordWeights"),
        ({"files": {"modules.json": [{"type": "x", "path": "../other"}]}}, "leaves the model's folder"),
        ({"files": dense() | {"2_Dense/config.json": None}}, "'2_Dense/config.json' is missing"),
        ({"files": dense() | {"2_Dense/model.safetensors": None}}, "'2_Dense/model.safetensors' is missing"),
        ({"files": dense() | {"2_Dense/model.safetensors": b"cut short"}}, "safetensors' cannot be used"),
        ({"files": dense()}, "'2_Dense' takes 4 values, but is given 6"),
        ({"files": dense(bias=True)}, "linear.bias"),
        ({"files": dense(activation_function="torch.nn.Mish")}, "activation_function"),
        ({"files": dense(module_input_name="token_embeddings")}, "module_input_name"),
        ({"files": dense(np.eye(2)), "graph": constant("pooled", [1, 0])}, "nothing shows whether output 'pooled'"),
        ({"graph": constant("output", [7])}, r"needs an output of embeddings.*'output' \[batch, 1\]"),
        ({"graph": constant("output", 7)}, r"needs an output of embeddings.*'output' \[batch\]"),
        ({"graph": constant("logits", [0.2, 7, -4])}, "needs an output of embeddings.*'logits'"),
        ({"graph": constant("logits", [0.2, 7], by_token=True)}, "needs an output of embeddings.*'logits'"),
        ({"graph": constant("start", 7, by_token=True)}, "needs an output of embeddings.*'start'"),
        ({"graph": constant("pooler_output", [1, 2])}, "needs an output of embeddings.*'pooler_output'"),
        (
            {
                "graph": constant("y", [1, 2]),
                "files": {"config.json": {"architectures": ["XForSequenceClassification"]}},
            },
            "'y'.*XForSequenceClassification",
        ),
    ],
)
def test_a_model_that_cannot_embed_fails_at_load(embedder, arguments, words):
    with pytest.raises(LoadError, match=words):
        embedder(**arguments)
