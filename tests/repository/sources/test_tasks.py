"""The task that the files beside a model suggest."""

import pytest

from edge.core.spec import ModelSettings, ModelSpec
from edge.repository.sources.tasks import task_of
from tests.support.text_models import write_files

TOKENIZER = {"tokenizer.json": ""}


def config(architecture, **keys):
    return {"config.json": {"architectures": [architecture], **keys}}


@pytest.mark.parametrize(
    ("files", "task"),
    [
        ({}, ""),
        (config("ViTModel"), ""),
        (config("Wav2Vec2ForSequenceClassification"), ""),
        (TOKENIZER | config("BertForTokenClassification"), ""),
        (TOKENIZER | config("GPT2LMHeadModel"), ""),
        (TOKENIZER | config("BertModel"), "text_embedder"),
        ({"modules.json": ""} | config("Qwen3ForCausalLM"), "text_embedder"),
        (TOKENIZER | {"config.json": "[" * 100_000}, "text_embedder"),
        (TOKENIZER | {"config.json": {"architectures": [None, 1]}}, ""),
        (TOKENIZER | config("BertForSequenceClassification"), "text_classifier"),
        (TOKENIZER | config("BertForSequenceClassification", id2label={"0": "x"}) | {"modules.json": ""}, "reranker"),
        (
            TOKENIZER
            | {"config.json": '{"architectures": ["XForSequenceClassification"], "num_labels": 1}'.encode("utf-16")},
            "reranker",
        ),
    ],
)
def test_the_files_give_the_task_unless_the_settings_do(tmp_path, files, task):
    def found(**settings):
        return task_of(
            ModelSpec(name="m", version="1", path="", folders=(str(tmp_path),), settings=ModelSettings(**settings))
        )

    write_files(tmp_path, files)
    assert found() == task
    assert (found(detect_task=False), found(handler="own.py"), found(handler="reranker")) == ("", "", "reranker")
