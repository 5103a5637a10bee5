"""How a worker runs a batch of texts, and the handlers that score them."""

import json
import random
from itertools import accumulate, combinations, pairwise

import msgspec
import numpy as np
import pytest
import tokenizers

from edge.core.errors import BadRequest, LoadError
from edge.core.tensors import Tensor, pack_strings, to_array
from edge.core.texts import TextOptions
from edge.runtime.tasks.text_batches import plan_runs
from edge.runtime.tasks.token_template import cut_to_fit
from tests.support import text_models as models
from tests.support.handled import Handled
from tests.support.text_models import EMBEDDER_FILES, embedding, logits, scorer_files, sigmoid


def answer(handled, texts, options):
    shape, encoded = (len(texts),), msgspec.json.encode(options)
    inputs = [[text.encode() for text in texts], [encoded] * len(texts)]
    outputs, failures = handled.task_model.answer([Tensor("", "BYTES", shape, pack_strings(each)) for each in inputs])
    assert not failures
    return [to_array(each) for each in outputs]


@pytest.mark.parametrize(
    ("run_rows", "shapes"),
    [(32, [(2, 100), (1, 99), (4, 12)]), (0, [(1, length) for length in (100, 100, 99, 12, 11, 10, 3)])],
)
def test_texts_of_like_length_share_a_run_within_the_budget(tmp_path, run_rows, shapes):
    options = {"maxBatchTokens": 256, "maxTokens": 200}
    handled = Handled(
        tmp_path, models.embedder(), "text_embedder", EMBEDDER_FILES, run_rows=run_rows, handler_options=options
    )
    texts = ["a " * (tokens - 3) + "b" for tokens in (10, 100, 3, 99, 12, 100, 11)]
    values, tokens, _ = answer(handled, texts, TextOptions("embed"))
    assert values == pytest.approx(np.array([embedding(text) for text in texts]), abs=1e-5)
    assert tokens.tolist() == [10, 100, 3, 99, 12, 100, 11]
    assert handled.run_shapes() == shapes


def test_no_other_cut_into_runs_costs_less():
    def cost(counts):
        firsts = accumulate(counts, initial=0)
        return sum(16 + count * lengths[first] for count, first in zip(counts, firsts, strict=False))

    chance = random.Random(0)
    for _ in range(50):
        lengths = sorted(chance.choices(range(1, 60), k=8), reverse=True)
        cuts = (each for count in range(8) for each in combinations(range(1, 8), count))
        planned = plan_runs(lengths, 32, 1024, 16)
        assert sum(planned) == 8
        assert cost(planned) == min(cost([b - a for a, b in pairwise((0, *each, 8))]) for each in cuts)


def test_a_text_that_the_graph_rejects_or_that_is_one_huge_word_fails_alone(tmp_path):
    files = EMBEDDER_FILES | {"vocab.txt": "\n".join([*models.WORDS, "unseen"])}
    handled = Handled(tmp_path, models.embedder(), "text_embedder", files)
    values, _, problems = answer(handled, ["a", "unseen", "a" * 5_000_000], TextOptions("embed", truncate=True))
    assert values[0] == pytest.approx(embedding("a"), abs=1e-5)
    assert [problem[:21] for problem in problems] == [b"", b"the model rejected it", b"the text has 5000000 "]


def test_pairs_are_cut_as_the_tokenizers_library_cuts_them():
    model = {"type": "WordLevel", "unk_token": "0", "vocab": {str(number): number for number in range(60)}}
    layout = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    layout |= dict.fromkeys(("normalizer", "post_processor", "decoder", "padding"))
    chance = random.Random(0)
    for _ in range(200):
        room, side = chance.randint(2, 25), chance.choice(["Left", "Right"])
        pair = [list(range(start, start + chance.randint(1, 30))) for start in (0, 30)]
        truncation = {"direction": side, "max_length": room, "strategy": "LongestFirst", "stride": 0}
        library = tokenizers.Tokenizer.from_str(json.dumps(layout | {"truncation": truncation})).compile()
        first, second = cut_to_fit(pair, room, keeps_end=side == "Left")
        assert first + second == library.encode(tuple(" ".join(map(str, ids)) for ids in pair)).ids


def test_a_rerankers_file_is_a_pair_and_its_score_is_a_sigmoid_whatever_its_config_says(tmp_path):
    handled = Handled(tmp_path, models.scorer(1), "reranker", scorer_files("score", problem_type="regression"))
    score, refusal = handled.post(b'["a c", "b"]', b"a c")
    assert score == pytest.approx(sigmoid(logits("a c", "b")[0]))
    assert (type(refusal), "a pair of texts" in str(refusal)) == (BadRequest, True)


@pytest.mark.parametrize(
    ("handler", "graph", "files", "words"),
    [
        ("reranker", models.scorer(2), scorer_files("x", "y"), "needs one score for a pair"),
        ("text_classifier", models.scorer(3), scorer_files("x", "y"), "has 2 labels"),
        ("text_classifier", models.embedder(), EMBEDDER_FILES, "needs one output of scores"),
        ("reranker", models.scorer(1), scorer_files("x") | {"modules.json": [{}, {"type": "Dense"}]}, "'Dense'"),
    ],
    ids=["two scores", "labels", "embedder", "module"],
)
def test_a_model_that_cannot_score_fails_at_load(tmp_path, handler, graph, files, words):
    with pytest.raises(LoadError, match=words):
        Handled(tmp_path, graph, handler, files)
