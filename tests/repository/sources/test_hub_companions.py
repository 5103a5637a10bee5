"""What is fetched beside a hub model for the built-in handlers, from a stand-in for the hub's client."""

import json

import huggingface_hub
import pytest

from edge.repository.folders import BASE_MODEL_FOLDER
from edge.repository.sources.hub import fetch_companions
from edge.runtime.tasks.sentence_config import SentenceConfig
from edge.runtime.tasks.sidecars import Sidecars
from tests.support.model_folders import write

MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]
COPY = {"onnx/model.onnx": "", "tokenizer.json": {}, "config.json": {}}
BASE = {
    "modules.json": MODULES,
    "1_Pooling/config.json": {"pooling_mode_cls_token": True},
    "sentence_bert_config.json": {"max_seq_length": 77},
    "2_Dense/model.safetensors": "",
}
NEVER_FETCHED = {"model.safetensors": "", "2_Dense/pytorch_model.bin": "", "custom.py": "", "../1_A/config.json": {}}


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """Fetches `owner/copy`, and gives its folder."""

    def fetch(files, base_model=None):
        repositories = {"owner/copy": files, "owner/base": BASE | NEVER_FETCHED}

        def info(repo):
            siblings = [{"rfilename": name} for name in repositories[repo]]
            return huggingface_hub.ModelInfo(id=repo, sha="abc", siblings=siblings, cardData={"base_model": base_model})

        def download(repo, name, revision):
            return write(tmp_path / repo / revision / name, json.dumps(repositories[repo][name]))

        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.HfApi, "model_info", lambda _, repo, timeout: info(repo))
        fetch_companions("owner/copy", info("owner/copy"), "onnx/model.onnx")
        return tmp_path / "owner/copy/abc"

    return fetch


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("base_model", "config"), [("owner/base", {}), (["owner/base"], {}), (None, {"_name_or_path": "owner/base"})]
)
def test_an_onnx_copy_pools_and_cuts_as_its_base_model_does(fetched, base_model, config):
    folder = fetched(COPY | {"config.json": config}, base_model)
    sentence = SentenceConfig(Sidecars([folder / "onnx", folder]))
    assert (sentence.poolings(), sentence.max_tokens) == (("cls",), 77)
    assert names_in(folder / BASE_MODEL_FOLDER) == set(BASE)


def test_a_models_own_pooling_wins_and_only_the_length_is_inherited(fetched):
    folder = fetched(COPY | {"1_Pooling/config.json": {"pooling_mode": "max"}}, "owner/base")
    sentence = SentenceConfig(Sidecars([folder]))
    assert (sentence.poolings(), sentence.max_tokens) == (("max",), 77)


def test_a_described_model_gets_its_own_modules_and_no_code(fetched):
    assert names_in(fetched(COPY | BASE | NEVER_FETCHED | {"vocab.txt": ""}, "owner/base")) == {*BASE, "vocab.txt"}


@pytest.mark.parametrize("base_model", [None, "owner/gone", "../base", ["owner/base", "owner/other"]])
def test_without_one_base_model_the_download_succeeds_and_nothing_is_guessed(fetched, base_model):
    assert SentenceConfig(Sidecars([fetched(COPY, base_model)])).poolings() == ()
