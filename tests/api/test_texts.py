"""OpenAI's, TEI's and Cohere's routes on a real server, for models that have no config and models with a handler."""

import base64
import json
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import InferenceClient

from tests.support import graphs
from tests.support import text_models as models
from tests.support.scrape import metric
from tests.support.server import Server, outputs_of
from tests.support.text_models import EMBEDDER_FILES, LIMIT, embedding, logits, scorer_files, sigmoid

KEY = "the-key-of-these-tests"
PROMPTS = {"config_sentence_transformers.json": {"prompts": {"query": "c c "}}}
FITS, TOO_LONG = "a " * 6 + "b " * (LIMIT - 8), "a " * 6 + "b " * (LIMIT - 8) + "c c c"
WITH_HANDLER = "handler: text_embedder\nhandlerOptions: {truncate: true}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("texts")
    multi_label = scorer_files("x", "y", "z", problem_type="multi_label_classification")
    for name, graph, files in [
        ("found", models.embedder(), EMBEDDER_FILES | PROMPTS),
        ("handled", models.embedder(), EMBEDDER_FILES | {"model-config.yaml": WITH_HANDLER}),
        ("odd", models.embedder(), EMBEDDER_FILES | {"config.json": "{not JSON"}),
        ("tight", models.embedder(), EMBEDDER_FILES | models.too_large_files()),
        ("ranker", models.scorer(1), scorer_files("LABEL_0") | {"model-config.yaml": "minWorkers: 0"}),
        ("moods", models.scorer(3), scorer_files("x", "y", "z")),
        ("tags", models.scorer(3), multi_label | {"model-config.yaml": "handler: text_classifier"}),
        ("plain", graphs.affine(), {"notes.txt": ""}),
    ]:
        models.write_model(root / "store" / name, graph, files)
    arguments = (root / "store", "--no-allow-grpc", "--api-key", KEY, "--payload-processor", f"file://{root}/capture")
    with Server(*arguments, headers={"authorization": f"Bearer {KEY}"}) as server:
        server.capture = root / "capture"
        yield server


def post(server, path, **body):
    reply = server.client.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def vectors(server, texts, model="found", **options):
    data = post(server, "/v1/embeddings", input=texts, model=model, **options)["data"]
    assert [each["index"] for each in data] == list(range(len(data)))
    return np.array([each["embedding"] for each in data])


def near(expected):
    return pytest.approx(np.array(expected), abs=1e-5)


def random_texts(count, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices("abc", k=chance.randint(1, LIMIT - 2))) for _ in range(count)]


@pytest.mark.parametrize("model", ["found", "handled"])
def test_embeddings_have_openais_form_and_true_usage(server, model):
    reply = post(server, "/v1/embeddings", input=["a", "b c a"], model=model, user="ignored")
    assert reply == {
        "object": "list",
        "data": [
            {"object": "embedding", "index": index, "embedding": pytest.approx(embedding(text).tolist(), abs=1e-5)}
            for index, text in enumerate(["a", "b c a"])
        ],
        "model": model,
        "usage": {"prompt_tokens": 8, "total_tokens": 8},
    }


@pytest.mark.parametrize("given", ["a b", [4, 5], [[4, 5]], [[2, 4, 5, 3]]])
def test_a_text_may_be_a_string_or_token_ids(server, given):
    assert vectors(server, given) == near([embedding("a b")])


def test_fewer_dimensions_are_normalised_again_and_base64_holds_the_same_values(server):
    assert vectors(server, ["a b", "c"], dimensions=2) == near([embedding("a b", 2), embedding("c", 2)])
    (encoded,) = vectors(server, "a b", dimensions=4, encoding_format="base64")
    assert np.frombuffer(base64.b64decode(encoded), "<f4") == near(embedding("a b", 4))


def test_a_model_with_no_config_keeps_its_tensors_in_the_same_worker(server):
    metadata = server.client.get("/v2/models/found").json()
    assert [each["name"] for each in metadata["inputs"] + metadata["outputs"]] == [
        "input_ids",
        "attention_mask",
        "hidden",
    ]

    def ask(number):
        if number % 2:
            return vectors(server, "a")[0]
        hidden = outputs_of(server.infer("found", input_ids=[[2, 4, 3]], attention_mask=[[1, 1, 1]]))["hidden"]
        return hidden[0].mean(axis=0) / np.linalg.norm(hidden[0].mean(axis=0))

    with ThreadPoolExecutor(8) as threads:
        assert np.array(list(threads.map(ask, range(40)))) == near([embedding("a")] * 40)
    assert len(server.worker_pids("found")) == 1


def test_a_model_with_a_handler_still_takes_files(server):
    assert server.client.post("/predictions/handled", content="a b").json() == near(embedding("a b"))
    scores = server.client.post("/predictions/tags", content="c c b").json()
    assert list(scores) == ["z", "y", "x"]
    assert [scores[label] for label in "xyz"] == near(sigmoid(logits("c c b")))


@pytest.mark.parametrize(("name", "why"), [("odd", "config.json is not valid JSON"), ("tight", "over memoryLimitMB")])
def test_a_model_whose_text_files_cannot_be_used_serves_tensors_and_says_why_not_texts(server, name, why):
    assert server.infer(name, input_ids=[[2, 3]], attention_mask=[[1, 1]]).status_code == 200
    client, query = server.client, {"model": name}
    for reply in (client.post("/embed", params=query, json={"inputs": "a"}), client.get("/info", params=query)):
        assert (reply.status_code, why in reply.json()["error"]) == (400, True)
    server.wait_for_log(f"{name}/1 takes only tensors.*{why}")


def test_the_status_shows_each_models_task(server):
    shown = {each["name"]: each for each in server.client.get("/status").json()["models"]}
    assert {name: each["task"] for name, each in shown.items()} == {
        "found": "text_embedder", "handled": "text_embedder", "ranker": "reranker", "moods": "text_classifier",
        "tags": "text_classifier", "odd": "", "tight": "", "plain": "",
    }  # fmt: skip
    assert [name for name, each in shown.items() if each["task_problem"]] == ["odd", "tight"]


def test_a_long_list_keeps_its_order_and_counts_as_one_request(server):
    texts, names = random_texts(2048), ("nv_inference_request_success", "nv_inference_exec_count")
    before = [metric(server, name, model="found") for name in names]
    assert vectors(server, texts) == near([embedding(text) for text in texts])
    assert [metric(server, name, model="found") - was for name, was in zip(names, before, strict=True)] == [1, 64]


def test_a_lone_query_does_not_wait_behind_lists_and_a_killed_worker_loses_no_text(server):
    (pid,), texts = server.worker_pids("handled"), random_texts(1000)

    def model():
        return next(each for each in server.client.get("/status").json()["models"] if each["name"] == "handled")

    def finished():
        return [line for line in captured(server) if line["model"] == "handled"][before:]

    vectors(server, "c b a c", "handled")
    server.wait_until(lambda: any("c b a c" in json.dumps(line) for line in captured(server)))
    before = len([line for line in captured(server) if line["model"] == "handled"])
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(4) as threads:
        lists = [threads.submit(vectors, server, texts, "handled") for _ in range(3)]
        server.wait_until(lambda: model()["queued_requests"] == 2)
        lone = threads.submit(vectors, server, "a", "handled")
        server.wait_until(lambda: model()["queued_requests"] == 3)
        os.kill(pid, signal.SIGKILL)
        assert lone.result() == near([embedding("a")])
        for each in lists:
            assert each.result() == near([embedding(text) for text in texts])
    server.wait_until(lambda: len(finished()) == 4)
    assert [line["request"]["inputs"][0]["shape"] for line in finished()] == [[1], [1000], [1000], [1000]]


def captured(server):
    lines = [line for file in sorted(server.capture.glob("*.jsonl")) for line in file.read_text().splitlines(True)]
    return [json.loads(line) for line in lines if line.endswith("\n")]


def test_a_captured_call_holds_its_texts_and_can_be_sent_again_as_tensors(server):
    post(server, "/embed?model=found", inputs=["b b", "c a c"])
    line = server.wait_until(
        lambda: next((x for x in captured(server) if "c a c" in str(x) and x["method"] == "embed"), None)
    )
    assert line["request"]["inputs"][0]["data"] == ["b b", "c a c"]
    again = server.client.post("/v2/models/found/infer", json={"inputs": line["request"]["inputs"]})
    assert outputs_of(again)["values"] == near([embedding("b b"), embedding("c a c")])


def test_the_banner_offers_a_text_request_that_works(server):
    command = server.wait_for_log(r"Try:\n(.*)\n")[1]
    printed = subprocess.run(command, shell=True, capture_output=True, env=os.environ | {"EDGE_API_KEY": KEY}).stdout
    assert len(json.loads(printed)["data"][0]["embedding"]) == 6


def test_one_callers_long_text_fails_no_batch_mate(server):
    (pid,) = server.worker_pids("found")
    bodies = [{"input": "a"}, {"input": ["c", TOO_LONG]}, {"input": "b", "dimensions": 3}, {"input": FITS}]
    runs = metric(server, "nv_inference_exec_count", model="found")
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(4) as threads:
        replies = []
        for body in bodies:
            replies.append(threads.submit(server.client.post, "/v1/embeddings?model=found", json=body))
            server.wait_until(lambda: is_waiting(server, "found", len(replies) - 1))
        os.kill(pid, signal.SIGCONT)
        _, refused, short, full = (reply.result() for reply in replies)
    assert metric(server, "nv_inference_exec_count", model="found") == runs + 2
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert refused.json()["error"]["message"].startswith("text 1: the text has over 16 tokens")
    assert short.json()["data"][0]["embedding"] == near(embedding("b", 3))
    assert full.json()["data"][0]["embedding"] == near(embedding(FITS))


def is_waiting(server, name, count):
    """Its worker has a batch, and this many requests wait behind that."""
    model = next(each for each in server.client.get("/status").json()["models"] if each["name"] == name)
    return model["queued_requests"] == count and model["workers"][0]["state"] != "ready"


@pytest.mark.parametrize(
    ("model", "options", "text"),
    [
        ("found", {"truncate": True}, FITS),
        ("found", {"truncate": True, "truncation_direction": "Left"}, TOO_LONG[6:]),
        ("handled", {}, FITS),
    ],
)
def test_a_text_is_cut_where_that_is_asked_for(server, model, options, text):
    assert post(server, f"/embed?model={model}", inputs=TOO_LONG, **options) == near([embedding(text)])


def test_hugging_faces_client_embeds_and_classifies(server):
    client = InferenceClient(f"{server.url}/embed?model=found", api_key=KEY)
    plain = client.feature_extraction(["a", "b"], normalize=False, prompt_name="query")
    assert plain == near([embedding("c c a", normalize=False), embedding("c c b", normalize=False)])
    client = InferenceClient(f"{server.url}/predict?model=moods", api_key=KEY)
    assert [each.label for each in client.text_classification("c c b")] == ["z", "y", "x"]
    (best,) = client.text_classification("c c b", top_k=1, function_to_apply="none")
    assert (best.label, best.score) == ("z", pytest.approx(0.6))


def test_predict_takes_a_text_a_pair_or_a_batch(server):
    def scores(predictions):
        assert [each["score"] for each in predictions] == sorted((each["score"] for each in predictions), reverse=True)
        return [each["score"] for each in sorted(predictions, key=lambda each: each["label"])]

    exponentials = np.exp(logits("a c"))
    assert scores(post(server, "/predict?model=moods", inputs="a c")) == near(exponentials / exponentials.sum())
    assert scores(post(server, "/predict?model=tags", inputs=["a", "c b"])) == near(sigmoid(logits("a", "c b")))
    batch = post(server, "/predict?model=moods", inputs=[["b"], ["a", "c"]], raw_scores=True)
    assert list(map(scores, batch)) == near([logits("b"), logits("a", "c")])


def test_rerank_goes_to_the_one_reranker_and_loads_it_on_demand(server):
    texts = [*random_texts(40), ""]
    texts = [text[:15] for text in texts]
    ranks = post(server, "/rerank", query="a c", texts=texts, return_text=True)
    expected = [sigmoid(logits("a c", text)[0]) for text in texts]
    assert [each["score"] for each in ranks] == near(sorted(expected, reverse=True))
    assert [each["score"] for each in ranks] == near([expected[each["index"]] for each in ranks])
    assert [each["text"] for each in ranks] == [texts[each["index"]] for each in ranks]
    assert post(server, "/rerank", query="a", texts=["b"], raw_scores=True) == [{"index": 0, "score": pytest.approx(0)}]


def test_a_pair_is_cut_longest_first(server):
    (rank,) = post(server, "/rerank", query="a a", texts=["c " * 30], truncate=True, raw_scores=True)
    assert rank["score"] == near(logits("a a", "c " * 11)[0])


def test_cohere_returns_the_best_documents_whole(server):
    documents = ["b", {"text": "a a", "id": 7}, {"text": "c"}]
    reply = post(server, "/v1/rerank", query="a", documents=documents, top_n=2, return_documents=True)
    assert [(each["index"], each["document"]) for each in reply["results"]] == [(1, documents[1]), (2, documents[2])]
    (result,) = post(server, "/v1/rerank", query="a", documents=[{"t": "c", "u": "a"}], rank_fields=["t", "u"])[
        "results"
    ]
    assert result == {"index": 0, "relevance_score": pytest.approx(sigmoid(logits("a", "c a")[0]))}


@pytest.mark.parametrize(
    ("path", "options", "best"),
    [
        ("/v1/rerank", {}, "a a a"),
        ("/v1/rerank", {"max_chunks_per_doc": 2}, "c " * 12),
        ("/v2/rerank", {"max_tokens_per_doc": 14}, "c c"),
        ("/v2/rerank", {}, "a a a"),
    ],
)
def test_cohere_scores_a_long_document_by_its_best_chunk(server, path, options, best):
    document = "b " * 12 + "c " * 12 + "a a a"
    (result,) = post(server, path, model="ranker", query="a", documents=[document], **options)["results"]
    assert result["relevance_score"] == near(sigmoid(logits("a", best)[0]))


def test_a_long_reply_comes_whole(server):
    texts = [f"{'a' if number == 5 else 'b'}{' ' * 300_000}" for number in range(8)]
    reply = server.client.post("/rerank", json={"query": "a", "texts": texts, "return_text": True})
    assert reply.headers["transfer-encoding"] == "chunked"
    assert [each["text"] for each in reply.json()] == [texts[5], *texts[:5], *texts[6:]]


def test_models_are_listed_and_described(server):
    listed = server.client.get("/v1/models").json()
    assert [each["id"] for each in listed["data"]] == ["found", "handled", "moods", "ranker", "tags"]
    assert server.client.get("/v1/models/found").json() == listed["data"][0]
    info = server.client.get("/info?model=found").json()
    assert (info["model_type"], info["max_input_length"]) == ({"embedding": {"pooling": "mean"}}, LIMIT)
    assert server.client.get("/info?model=tags").json()["model_type"]["classifier"]["label2id"] == {
        "x": 0,
        "y": 1,
        "z": 2,
    }
    assert server.client.get("/health", headers={"authorization": ""}).status_code == 200


def message_of(path, body):
    """Also checks the error's shape."""
    if "embeddings" in path:
        assert body["error"].keys() == {"message", "type", "param", "code"}
        return body["error"]["message"]
    assert body.keys() == ({"message"} if path.startswith("/v") else {"error", "error_type"})
    return body.get("message") or body["error"]


ROUTES = [
    ("/v1/embeddings", "found", "input"), ("/embed", "found", "inputs"), ("/predict", "moods", "inputs"),
    ("/rerank", "ranker", "texts"), ("/v1/rerank", "ranker", "documents"), ("/v2/rerank", "ranker", "documents"),
]  # fmt: skip


@pytest.mark.parametrize(("path", "model", "field"), ROUTES)
def test_each_dialect_refuses_in_its_own_shape(server, path, model, field):
    runs = metric(server, "nv_inference_exec_count", model=model)
    for name, texts, status, words in [
        (model, [], 400, "no texts"),
        ("nobody", ["a"], 404, f"'{model}'"),
        ("plain", ["a"], 400, "has no handler"),
        ("tags" if model != "moods" else "found", ["a"], 400, "is no "),
        (model, ["a"] * 100_000, 413, "at most 2048"),
        (model, [0] * 1_100_000, 413, "at most 2048"),
        (model, [None], 400, f"$.{field}[0]"),
    ]:
        reply = server.client.post(f"{path}?model={name}", json={"query": "a", field: texts})
        assert (reply.status_code, words in message_of(path, reply.json())) == (status, True), reply.text
    for content in (b"", b"[" * 50_000, b'{"query": "\xff", "input": "\xff", "inputs": "\xff"}', b'{"x": "\\ud800'):
        reply = server.client.post(path, content=content)
        assert (reply.status_code, bool(message_of(path, reply.json()))) == (400, True)
    reply = server.client.post(path, json={}, headers={"authorization": "Bearer wrong"})
    assert (reply.status_code, "API key" in message_of(path, reply.json())) == (401, True)
    assert metric(server, "nv_inference_exec_count", model=model) == runs


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/embed", {"inputs": "a"}, 400, "?model=NAME, from 'found', 'handled'"),
        ("/embed?model=found", {"inputs": ["a", ""]}, 400, "text 1 is empty"),
        ("/embed?model=found", {"inputs": TOO_LONG}, 413, "set truncate"),
        ("/embed?model=handled", {"inputs": TOO_LONG, "truncate": False}, 413, "set truncate"),
        ("/embed?model=found", {"inputs": "a", "prompt_name": "other"}, 400, "it has 'query'"),
        ("/v1/embeddings", {"model": "found", "input": "a", "dimensions": 7}, 400, "vectors have 6"),
        ("/v1/embeddings", {"model": "found", "input": [[4, 7]]}, 400, "own tokenizer"),
        ("/v1/embeddings", {"model": "found", "input": [-1]}, 400, "own tokenizer"),
        ("/v1/embeddings", {"model": "found", "input": ["a", [4]]}, 400, "mixture"),
        ("/predict?model=moods", {"inputs": ["a", "b", "c"]}, 400, "a batch"),
        ("/rerank", {"query": "a", "texts": ["a", FITS]}, 413, "text 1: the pair has over 16"),
        ("/rerank", {"query": "", "texts": ["a"]}, 400, "query is empty"),
        ("/v2/rerank", {"query": "a" * 70_000, "documents": ["a"]}, 413, "the query has"),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "a"}]}, 400, "rank_fields"),
    ],
)
def test_a_refusal_says_what_to_change(server, path, body, status, words):
    reply = server.client.post(path, json=body)
    assert (reply.status_code, words in message_of(path, reply.json())) == (status, True), reply.text


@pytest.mark.parametrize(
    ("documents", "words"),
    [
        (rb'["cut \ud83d"]', "byte 61 starts half of a surrogate pair"),
        (rb'["\ud83d\ude00", "\uDE00"]', "byte 73 starts half of a surrogate pair"),
        (rb'["\ud83d\ude00",]', "expected a JSON object"),
        (b'[{"text": "a", "title": "caf\xe9"}]', "not valid UTF-8"),
    ],
)
def test_text_that_is_not_unicode_is_refused_for_what_it_is(server, documents, words):
    body = b'{"query": "a", "return_documents": true, "documents":  %b}' % documents
    reply = server.client.post("/v1/rerank", content=body)
    assert (reply.status_code, words in reply.json()["message"]) == (400, True), reply.text
