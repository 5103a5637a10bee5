"""An embedder, a reranker and a classifier, each with no config, against sentence-transformers and transformers."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import harness

# isort: split
import cohere
import numpy as np
import openai
import torch
from huggingface_hub import InferenceClient
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
KEY = "a-key-for-this-check"
LICENSE = (harness.ROOT / "LICENSE").read_text()
TEXTS = [
    "Hi",
    "The pump on line A vibrates more than usual!",
    "  Café déjà vu, naïvely.\n",
    "泵在振动 🙂 [SEP] Ünïcödé\ttabs",
    "A dull film, though the ending is not bad.",
    *(" ".join(part.split()[:170]) for part in LICENSE.split("\n\n")[2:30]),
]
QUERY = "May I distribute a changed copy?"
compare = partial(harness.compare, tolerance=1e-4)


def post(url, **body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Authorization": f"Bearer {KEY}"})
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)


def refused(error, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except error as raised:
        return raised
    raise AssertionError(f"expected {error.__name__}")


def check_embedder(url):
    reference, client = SentenceTransformer(EMBEDDER), openai.OpenAI(base_url=f"{url}/v1", api_key=KEY)
    expected, create = reference.encode(TEXTS), partial(client.embeddings.create, model="all-MiniLM-L6-v2")

    def vectors(texts, **options):
        return [each.embedding for each in create(input=texts, **options).data]

    ids = reference.tokenizer(TEXTS)["input_ids"]
    compare("openai: a list, as base64", vectors(TEXTS), expected)
    compare(
        "openai: floats, by the hub's name",
        vectors(TEXTS, encoding_format="float", model="Xenova/all-MiniLM-L6-v2"),
        expected,
    )
    with ThreadPoolExecutor(16) as threads:
        compare("openai: 16 callers of one text", np.concatenate(list(threads.map(vectors, TEXTS))), expected)
    compare("openai: token ids", vectors(ids), expected)
    shortened = reference.encode(TEXTS, truncate_dim=64, normalize_embeddings=True)
    compare("openai: 64 dimensions", vectors(TEXTS, dimensions=64), shortened)
    compare("openai: usage", create(input=TEXTS).usage.prompt_tokens, sum(map(len, ids)))
    assert "all-MiniLM-L6-v2" in [each.id for each in client.models.list()]
    assert refused(openai.BadRequestError, vectors, LICENSE).code == "context_length_exceeded"
    assert refused(openai.NotFoundError, vectors, "a", model="text-embedding-3-small").code == "model_not_found"
    refused(openai.AuthenticationError, client.with_options(api_key="wrong").models.list)

    extract = InferenceClient(f"{url}/embed", api_key=KEY).feature_extraction
    compare(
        "huggingface_hub: embeddings, one of them cut",
        extract([*TEXTS, LICENSE], truncate=True),
        reference.encode([*TEXTS, LICENSE]),
    )
    reference.tokenizer.truncation_side = "left"
    compare(
        "huggingface_hub: cut on the left",
        extract(LICENSE, truncate=True, truncation_direction="left"),
        reference.encode([LICENSE]),
    )


def check_reranker(url):
    reference = CrossEncoder(RERANKER)

    def expected(query, texts, activation=torch.sigmoid):
        return reference.predict([(query, text) for text in texts], activation_fn=activation)

    for client in (cohere.Client(KEY, base_url=url), cohere.ClientV2(KEY, base_url=url)):
        rerank = partial(client.rerank, model="ms-marco-MiniLM-L6-v2", query=QUERY, documents=TEXTS)
        results = rerank().results
        scores = [each.relevance_score for each in sorted(results, key=lambda each: each.index)]
        compare(f"cohere.{type(client).__name__}: scores", scores, expected(QUERY, TEXTS))
        assert [each.index for each in rerank(top_n=3).results] == np.argsort(-expected(QUERY, TEXTS))[:3].tolist()
        refused(cohere.NotFoundError, rerank, model="rerank-v3.5")
        refused(cohere.BadRequestError, rerank, documents=[])
    for what, query, texts in [
        ("one cut", QUERY, [*TEXTS, "", LICENSE]),
        ("both cut", LICENSE[:3000], [LICENSE[3000:]]),
    ]:
        ranks = post(f"{url}/rerank", query=query, texts=texts, raw_scores=True, truncate=True)
        logits = [each["score"] for each in sorted(ranks, key=lambda each: each["index"])]
        compare(f"/rerank: logits, {what}", logits, expected(query, texts, torch.nn.Identity()))


def check_classifier(url):
    reference = pipeline("text-classification", CLASSIFIER, top_k=None, truncation=True)
    classify = InferenceClient(f"{url}/predict", api_key=KEY).text_classification

    def both(what, served, expected):
        assert [[x["label"] for x in row] for row in served] == [[x["label"] for x in row] for row in expected], what
        compare(what, *([[x["score"] for x in row] for row in rows] for rows in (served, expected)))

    both("huggingface_hub: classes", [classify(text) for text in TEXTS], reference(TEXTS))
    pairs = list(zip(TEXTS, [*TEXTS[1:], LICENSE], strict=True))
    served = post(f"{url}/predict", inputs=pairs, truncate=True)
    both("/predict: pairs, one of them cut", served, reference([{"text": a, "text_pair": b} for a, b in pairs]))


if __name__ == "__main__":
    folders = [harness.exported(name.partition("/")[2], "export_text.py", name) for name in (RERANKER, CLASSIFIER)]
    with harness.serving("hf://Xenova/all-MiniLM-L6-v2", *folders, "--api-key", KEY) as address:
        for check in (check_embedder, check_reranker, check_classifier):
            check(address)
