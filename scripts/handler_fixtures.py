"""Writes tests/fixtures/handlers/: what transformers and sentence-transformers give for small model folders.

It needs torch, torchvision, timm, transformers, sentence-transformers and onnx, in an environment of its own:

    python scripts/handler_fixtures.py

Each case holds the files of its folder and the libraries' answer. The text models have seeded random weights.
"""

import base64
import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers, processors

FIXTURES = Path(__file__).parents[1] / "tests/fixtures/handlers"
Files = dict[str, Any]

STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
CLASSES = (
    "Beit", "Bit", "CLIP", "ChineseCLIP", "ConvNext", "DeiT", "EfficientNet", "Levit", "MobileNetV1", "MobileNetV2",
    "MobileViT", "PoolFormer", "Pvt", "Segformer", "Siglip", "ViT",
)  # fmt: skip
#: Given to every class, of which each reads only some.
EVERY_KEY = STATISTICS | {
    "size": 40, "crop_size": 40, "do_center_crop": True, "crop_pct": 0.8, "resample": 1, "rescale_factor": 0.005,
    "do_normalize": True, "include_top": False, "rescale_offset": True, "do_flip_channel_order": True,
}  # fmt: skip
PROCESSOR_CASES = {
    "mobilevit as published": ("MobileViT", {"size": 288, "crop_size": 256, "do_flip_channels": True, "resample": 2}),
    "mobilevit unflipped": ("MobileViT", {"do_flip_channel_order": False}),
    "efficientnet as published": ("EfficientNet", STATISTICS | {"resample": 0, "size": {"height": 50, "width": 50}}),
    "efficientnet top only": ("EfficientNet", STATISTICS | {"do_normalize": False}),
    "levit exact size": ("Levit", {"size": {"height": 60, "width": 70}, "crop_size": 51}),
    "poolformer square": ("PoolFormer", {"size": {"height": 45, "width": 45}, "crop_size": 45}),
    "poolformer oblong": ("PoolFormer", {"size": {"height": 45, "width": 54}, "crop_size": [45, 54]}),
    "convnext small": ("ConvNext", {"size": {"shortest_edge": 96}}),
    "clip square": ("CLIP", {"use_square_size": True}),
    "crop larger than the image": ("DeiT", {"do_resize": False, "crop_size": 140}),
    "nulls": ("DeiT", {"do_center_crop": None, "do_normalize": None, "do_rescale": None}),
    "size as a list": ("ViT", {"size": [30, 44], "do_pad": True}),
    "shorter side by request": ("DeiT", {"size": 50, "crop_size": 40, "default_to_square": False}),
}
TIMM_CASES = {
    "timm defaults": {"input_size": [3, 64, 64]},
    "timm": {
        "input_size": [3, 48, 48], "test_input_size": [3, 64, 64], "crop_pct": 0.95, "test_crop_pct": 1.0,
        "interpolation": "bilinear", "mean": [0.5, 0.4, 0.3], "std": [0.5, 0.25, 0.2],
    },
    "timm squash": {"input_size": [3, 48, 48], "crop_pct": 0.9, "crop_mode": "squash"},
    "timm oblong": {"input_size": [3, 40, 64], "crop_pct": 0.9},
    "timm padded": {"input_size": [3, 48, 48], "crop_pct": 1.15},
}  # fmt: skip

WORDS = [
    "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "pump", "Pump", "##s", "cafe", "café", "Café", "is",
    "hot", "query", ":", ".", "[", "]", "mask", "中", "文", "##文", "<s>", "</s>", "<pad>", "<mask>",
]  # fmt: skip
TEXTS = ["The Pump is hot.", "Café café 中文 [MASK] pumps <new>", "the pump is hot . " * 4 + "query cafe", "hot"]


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        if name.endswith(".safetensors"):
            (folder / name).write_bytes(base64.b64decode(content))
        else:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def rounded(values: Any) -> Any:
    return np.asarray(values, np.float64).round(5).tolist()


def image_folders() -> dict[str, Files]:
    saved = {f"{name} defaults": {"image_processor_type": f"{name}ImageProcessor"} for name in CLASSES}
    for name in CLASSES:
        saved[f"{name} with every key"] = {"image_processor_type": f"{name}ImageProcessor"} | EVERY_KEY
    for label, (name, keys) in PROCESSOR_CASES.items():
        saved[label] = {"feature_extractor_type": f"{name}FeatureExtractor"} | keys
    folders: dict[str, Files] = {label: {"preprocessor_config.json": keys} for label, keys in saved.items()}
    for kind in ("resnet", "swin", "dinov2", "mobilevitv2"):
        folders[f"class from {kind}"] = {"preprocessor_config.json": {"size": 230}, "config.json": {"model_type": kind}}
    folders["nested"] = {"processor_config.json": {"image_processor": saved["Levit with every key"]}}
    for label, keys in TIMM_CASES.items():
        config = {"architecture": "resnet18", "num_classes": 3, "label_names": ["r", "g", "b"], "pretrained_cfg": keys}
        folders[label] = {"config.json": config}
    return folders


def image_cases() -> dict[str, Any]:
    """Each tensor's shape, and its values on a grid of 4 by 4 that takes in the corners."""
    coarse = np.random.default_rng(0).integers(0, 256, (9, 13, 3), np.uint8)
    photo = Image.fromarray(coarse).resize((131, 90), Image.Resampling.NEAREST)
    photo.save(FIXTURES / "photo.png", optimize=True)
    cases = {}
    for label, files in image_folders().items():
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), files)
            processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        pixels = processor(photo, return_tensors="pt")["pixel_values"][0].numpy()
        rows, columns = (np.linspace(0, side - 1, 4).astype(int) for side in pixels.shape[1:])
        cases[label] = {"files": files, "shape": pixels.shape, "grid": rounded(pixels[:, rows][:, :, columns].ravel())}
    return cases


def tokenizer_folders() -> dict[str, Files]:
    vocab = {"vocab.txt": "\n".join(WORDS) + "\n"}
    bert = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})
    whole = {"tokenizer.json": json.loads(bert.backend_tokenizer.to_str())}
    settings: dict[str, dict[str, Any]] = {
        "defaults": {},
        "cased": {"do_lower_case": False},
        "accents kept": {"strip_accents": False, "tokenize_chinese_chars": False},
        "cut on the left": {"truncation_side": "left"},
        "special tokens split": {"split_special_tokens": True},
        "added token": {"added_tokens_decoder": {str(len(WORDS)): {"content": "<new>", "special": False}}},
        "extra special token": {"additional_special_tokens": ["Pump"]},
        "generic class": {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": False},
        "mpnet": {"tokenizer_class": "MPNetTokenizer"},
    }
    folders = {}
    for source, files in (("vocab.txt", vocab), ("tokenizer.json", whole)):
        for label, keys in settings.items():
            if (label, source) not in (("generic class", "vocab.txt"), ("mpnet", "tokenizer.json")):
                config = {"tokenizer_class": "BertTokenizer", "model_max_length": 16} | keys
                folders[f"{source}, {label}"] = files | {"tokenizer_config.json": config}
    folders["added_tokens.json"] = folders["vocab.txt, defaults"] | {"added_tokens.json": {"<new>": len(WORDS)}}

    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġh"]
    bytewise = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [("Ġ", "h")]))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    config = {"tokenizer_class": "RobertaTokenizer", "model_max_length": 16, "add_prefix_space": True}
    folders["prefix space"] = {"tokenizer.json": json.loads(bytewise.to_str()), "tokenizer_config.json": config}
    return folders


def tokenizer_cases() -> dict[str, Any]:
    cases = {}
    for label, files in tokenizer_folders().items():
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), files)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        cases[label] = {"files": files, "ids": tokenizer(TEXTS, truncation=True)["input_ids"]}
    return cases


class Encoder(torch.nn.Module):
    """A BERT whose graph takes its positions as an input."""

    def __init__(self, bert: torch.nn.Module) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor) -> Any:
        return self.bert(input_ids=ids, attention_mask=mask, position_ids=positions).last_hidden_state


def export_encoder(folder: Path) -> None:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=32, initializer_range=0.5, **sizes)
    bert = transformers.BertModel(config).eval()
    bert.save_pretrained(folder)
    write_files(folder, {"vocab.txt": "\n".join(WORDS)})
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    names = ["input_ids", "attention_mask", "position_ids", "last_hidden_state"]
    sample = (torch.tensor([[2, 5, 3, 0]] * 2), torch.tensor([[1, 1, 1, 0]] * 2), torch.tensor([[0, 1, 2, 3]] * 2))
    torch.onnx.export(
        Encoder(bert).eval(),
        sample,
        FIXTURES / "encoder.onnx",
        input_names=names[:3],
        output_names=names[3:],
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
        opset_version=17,
        dynamo=False,
    )


def sentence_models() -> dict[str, tuple[list[Any], dict[str, Any], Files]]:
    """For each: the modules after the Transformer, the model's arguments, and files that replace saved ones."""
    mean, dense, activations = modules.Pooling(8, "mean"), modules.Dense, torch.nn
    prompted = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    switches = {"word_embedding_dimension": 8, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    norm = modules.LayerNorm(8)
    torch.nn.init.normal_(norm.norm.weight)
    torch.nn.init.normal_(norm.norm.bias)
    cases: dict[str, tuple[list[Any], dict[str, Any], Files]] = {
        mode: ([modules.Pooling(8, mode)], {}, {}) for mode in modules.Pooling.POOLING_MODES
    }
    for name in ("Tanh", "Identity", "ReLU", "Sigmoid", "SiLU", "GELU"):
        cases[f"dense {name}"] = ([mean, dense(8, 4, activation_function=getattr(activations, name)())], {}, {})
    residuals = [dense(8, 8, bias=False, use_residual=True), dense(8, 3, use_residual=True)]
    return cases | {
        "two poolings": ([modules.Pooling(8, ("max", "cls")), dense(16, 4)], {}, {}),
        "older pooling file": ([mean], {}, {"1_Pooling/config.json": switches}),
        "residuals": ([mean, *residuals], {}, {}),
        "layer norm": ([mean, modules.Dropout(), norm], {}, {}),
        "normalised before dense": ([mean, modules.Normalize(), dense(8, 4), modules.Normalize()], {}, {}),
        "prompt": ([mean], prompted, {}),
        "prompt left out": ([modules.Pooling(8, ("mean", "weightedmean"), include_prompt=False)], prompted, {}),
        "truncated": ([mean, modules.Normalize()], {"truncate_dim": 3}, {}),
        "dot product": ([mean], {"similarity_fn_name": "dot"}, {}),
        "older length": ([mean], {}, {"sentence_bert_config.json": {"max_seq_length": 6, "do_lower_case": True}}),
    }


def saved_files(folder: Path) -> Files:
    files: Files = {}
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if path.suffix == ".json":
            files[name] = json.loads(path.read_text())
        elif path.suffix == ".safetensors" and path.parent != folder:
            files[name] = base64.b64encode(path.read_bytes()).decode()
    return files


def sentence_cases() -> dict[str, Any]:
    """Each case lists only the files that differ from the first one's. Vectors have length 1 unless compared by dot."""
    torch.manual_seed(0)
    cases: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        export_encoder(Path(scratch))
        for label, (following, arguments, replaced) in sentence_models().items():
            folder = Path(scratch, label)
            transformer = modules.Transformer(scratch, max_seq_length=16)
            SentenceTransformer(modules=[transformer, *following], **arguments).save(folder, create_model_card=False)
            write_files(folder, replaced)
            vectors = SentenceTransformer(str(folder)).encode(TEXTS, normalize_embeddings=label != "dot product")
            shared = next(iter(cases.values()), {"files": {}})["files"]
            files = {name: content for name, content in saved_files(folder).items() if shared.get(name) != content}
            cases[label] = {"files": files, "vectors": rounded(vectors)}
    return cases


def main() -> None:
    FIXTURES.mkdir(parents=True, exist_ok=True)
    made_with = {name: version(name) for name in ("torch", "transformers", "sentence-transformers", "timm")}
    for name, cases in (("images", image_cases()), ("tokens", tokenizer_cases()), ("sentences", sentence_cases())):
        head = json.dumps({"made_with": made_with} | ({} if name == "images" else {"texts": TEXTS}))[:-1]
        lines = ",\n".join(
            f"{json.dumps(key)}:{json.dumps(case, separators=(',', ':'))}" for key, case in cases.items()
        )
        (FIXTURES / f"{name}.json").write_text(f'{head}, "cases": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    main()
