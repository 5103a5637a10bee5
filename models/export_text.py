"""Exports a text classifier or a reranker from Hugging Face as a model folder, which needs no config.

Edge does not depend on PyTorch, so run this in an environment of its own:

    python -m venv /tmp/export && /tmp/export/bin/pip install torch==2.13.0 transformers onnx
    /tmp/export/bin/python models/export_text.py cross-encoder/ms-marco-MiniLM-L6-v2 store/ms-marco
    edge serve store
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


class Logits(torch.nn.Module):
    """Takes its inputs in order, and gives the exporter a plain tensor in place of transformers' output object."""

    def __init__(self, model: torch.nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.model, self.input_names = model, input_names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.input_names, inputs, strict=True))).logits


def export(repository: str, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(repository)
    model = AutoModelForSequenceClassification.from_pretrained(repository, attn_implementation="eager")
    tokenizer.save_pretrained(folder)
    model.config.save_pretrained(folder)
    # With no padding in the sample, the trace could leave the mask out.
    sample = tokenizer(["Yes.", "A longer sentence than that."], padding=True, return_tensors="pt")
    takes_types = getattr(model.config, "type_vocab_size", 0) > 1
    names = [name for name in sample if name != "token_type_ids" or takes_types]
    torch.onnx.export(
        Logits(model, names).eval(),
        tuple(sample[name] for name in names),
        str(folder / "model.onnx"),
        input_names=names,
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names} | {"logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repository", help="such as cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("folder", type=Path, help="the model folder to write; its name is the model's")
    arguments = parser.parse_args()
    export(arguments.repository, arguments.folder)
