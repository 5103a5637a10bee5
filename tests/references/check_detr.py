"""facebook/detr-resnet-50 against transformers' pipeline, with its handler named and with no config."""

import importlib.util
import io
import shutil
import tempfile
from pathlib import Path

import harness
from huggingface_hub import InferenceClient
from PIL import Image
from transformers import AutoImageProcessor, pipeline

MODEL = "facebook/detr-resnet-50"
PHOTOS = Path(importlib.util.find_spec("skimage").origin).with_name("data")


def on_its_side(path):
    """As a phone saves it: a JPEG that EXIF turns upright."""
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.open(path).transpose(Image.Transpose.ROTATE_90).save(file, "JPEG", exif=exif)
    return file.getvalue()


photos = {name: (PHOTOS / name).read_bytes() for name in ("coffee.png", "motorcycle_left.png", "astronaut.png")}
photos["camera.png, which is grey"] = (PHOTOS / "camera.png").read_bytes()
photos["chelsea.png on its side"] = on_its_side(PHOTOS / "chelsea.png")
# Edge resizes with Pillow. transformers' other backend rounds a few pixels differently.
reference = pipeline(
    "object-detection", MODEL, image_processor=AutoImageProcessor.from_pretrained(MODEL, backend="pil")
)

folder = harness.exported("detr", "export_detr.py")
with tempfile.TemporaryDirectory() as scratch:
    bare = shutil.copytree(folder, Path(scratch, "bare"), ignore=shutil.ignore_patterns("*.yaml"))
    with harness.serving(folder, bare) as url:
        for number, (name, photo) in enumerate(photos.items()):
            # With a threshold the client sends JSON, and without one the file alone.
            options = {"threshold": 0.3} if number % 2 else {}
            expected = sorted(reference(Image.open(io.BytesIO(photo)), **options), key=lambda each: -each["score"])
            for model in ("detr", "bare"):
                found = InferenceClient(f"{url}/predictions/{model}", token="none").object_detection(photo, **options)
                labels = [each.label for each in found]
                assert labels == [each["label"] for each in expected], (name, found, expected)
                what = f"{model}: {name} ({', '.join(labels)})"
                scores, boxes = (
                    [[each[key] for each in side] for side in (found, expected)] for key in ("score", "box")
                )
                harness.compare(f"scores of {what}", *scores, 1e-4)
                harness.compare(
                    f"boxes of {what}", *([[box[k] for k in sorted(box)] for box in side] for side in boxes), 2
                )
