"""Exports facebook/detr-resnet-50 as a model folder that finds objects in photos on /predictions.

Edge does not depend on PyTorch, so run this in an environment of its own:

    python -m venv /tmp/export && /tmp/export/bin/pip install torch==2.13.0 transformers timm onnx
    /tmp/export/bin/python models/export_detr.py store/detr
    edge serve store
    curl -T street.jpg localhost:8000/predictions/detr
"""

import argparse
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForObjectDetection

REPOSITORY = "facebook/detr-resnet-50"


class Predictions(torch.nn.Module):
    """Gives the exporter plain tensors in place of transformers' output object."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self.model(pixel_values=pixel_values)
        return outputs.logits, outputs.pred_boxes


def export(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        Predictions(AutoModelForObjectDetection.from_pretrained(REPOSITORY, attn_implementation="eager")).eval(),
        (torch.zeros(1, 3, 224, 320),),
        str(folder / "model.onnx"),
        input_names=["pixel_values"],
        output_names=["logits", "pred_boxes"],
        dynamic_axes={
            "pixel_values": {0: "batch", 2: "height", 3: "width"},
            "logits": {0: "batch"},
            "pred_boxes": {0: "batch"},
        },
        opset_version=17,
        dynamo=False,
    )
    # The labels, and the preprocessing that the weights were trained with.
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copyfile(hf_hub_download(REPOSITORY, name), folder / name)
    (folder / "model-config.yaml").write_text("handler: object_detector\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the model folder to write; its name is the model's")
    export(parser.parse_args().folder)
