"""Exports microsoft/resnet-50 as a model folder that takes photos on /predictions.

Edge does not depend on PyTorch, so run this in an environment of its own:

    python -m venv /tmp/export && /tmp/export/bin/pip install torch==2.13.0 transformers onnx
    /tmp/export/bin/python models/export_resnet50.py store/resnet50
    edge serve store
    curl -T coffee.png localhost:8000/predictions/resnet50
"""

import argparse
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForImageClassification

REPOSITORY = "microsoft/resnet-50"


class Logits(torch.nn.Module):
    """Gives the exporter a plain tensor in place of transformers' output object."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=pixel_values).logits


def export(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        Logits(AutoModelForImageClassification.from_pretrained(REPOSITORY)).eval(),
        (torch.zeros(1, 3, 224, 224),),
        str(folder / "model.onnx"),
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_axes={"pixel_values": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    # The labels, and the preprocessing that the weights were trained with.
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copyfile(hf_hub_download(REPOSITORY, name), folder / name)
    (folder / "model-config.yaml").write_text("handler: image_classifier\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the model folder to write; its name is the model's")
    export(parser.parse_args().folder)
