"""The built-in `image_classifier`: a photo in, its likeliest labels out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, structs
from numpy.typing import NDArray
from PIL import Image

from edge.core.errors import LoadError
from edge.core.spec import ModelSpec
from edge.core.tensors import Signature, TensorSpec, numpy_dtype
from edge.runtime.model import Arrays, Model
from edge.runtime.tasks.classes import choose_activation, read_labels
from edge.runtime.tasks.image_processors import saved_recipe
from edge.runtime.tasks.images import (
    DEFAULT_MAX_PIXELS,
    MaxPixels,
    Recipe,
    decode_image,
    fitted,
    noise,
    normalised,
    sample_file,
)
from edge.runtime.tasks.sidecars import Sidecars, read_options
from edge.wire.torchserve import distinct_labels

_FLOATS = ("FP16", "BF16", "FP32", "FP64")


class _Options(Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    top_k: Annotated[int, Meta(ge=1)] = 5
    max_pixels: MaxPixels = DEFAULT_MAX_PIXELS


class _Config(Struct, frozen=True):
    problem_type: str | None = None


class ImageClassifier:
    """Prepares images and scores classes as the files beside the model say, and otherwise as TorchServe does."""

    def __init__(self, spec: ModelSpec, model: Model) -> None:
        self._options = read_options(spec, _Options)
        files = Sidecars.of(spec)
        self._input = _image_input(model.signature)
        self._output = _scores_output(model.signature)
        shape = self._input.shape or (-1, 3, -1, -1)
        self._channels_last = shape[1] not in (1, 3) and shape[3] in (1, 3)
        height, width, channels = shape[1:] if self._channels_last else (*shape[2:], shape[1])
        self._grey = channels == 1
        self._recipe = _recipe(files, width, height, self._grey)

        samples = [noise(), Image.new("RGB", (64, 64), "olive")]
        scores = [model.run(self._inputs(image))[self._output.name].astype(np.float64) for image in samples]
        count = scores[0].size
        is_one_list = count == max(scores[0].shape, default=1) > 0
        labels = read_labels(files, self._output, count) if is_one_list else None
        # A lone value may as well be a class's number or a measurement, unless it has a label.
        if not is_one_list or (count == 1 and labels is None):
            raise LoadError(
                f"image_classifier: output {self._output.name!r} has shape {list(scores[0].shape)}; "
                "expected one score for each of two or more classes, or for one that has a label"
            )
        self._labels = distinct_labels(labels or [str(index) for index in range(count)])
        problem_type = (files.read_json("config.json", _Config) or _Config()).problem_type
        self._activate = choose_activation(problem_type, scores, Path(spec.path), self._output.name)

    def sample(self) -> bytes:
        return sample_file((64, 48), self._options.max_pixels)

    def preprocess(self, data: bytes) -> Arrays:
        return self._inputs(decode_image(data, self._options.max_pixels))

    def postprocess(self, outputs: Mapping[str, NDArray[Any]]) -> dict[str, float]:
        scores = self._activate(outputs[self._output.name].astype(np.float64).ravel())
        best = np.argsort(-scores, kind="stable")[: self._options.top_k]
        return {self._labels[index]: float(scores[index]) for index in best}

    def _inputs(self, image: Image.Image) -> Arrays:
        image = fitted(image, self._recipe)
        pixels = np.asarray(image.convert("L"))[..., None] if self._grey else np.asarray(image)
        if self._input.datatype != "UINT8":
            pixels = normalised(pixels, self._recipe)
        if self._recipe.bgr:
            pixels = pixels[..., ::-1]
        if not self._channels_last:
            pixels = pixels.transpose(2, 0, 1)
        return {self._input.name: np.ascontiguousarray(pixels[None], numpy_dtype(self._input.datatype))}


def _image_input(signature: Signature) -> TensorSpec:
    required = [spec for spec in signature.inputs if not spec.optional]
    if len(required) == 1 and required[0].datatype in (*_FLOATS, "UINT8"):
        shape = required[0].shape
        if shape is None or (
            len(shape) == 4 and shape[0] in (-1, 1) and (shape[1] in (-1, 1, 3) or shape[3] in (1, 3))
        ):
            return required[0]
    found = ", ".join(f"{spec.name} {spec.datatype} {list(spec.shape or ())}" for spec in required)
    raise LoadError(
        f"image_classifier needs one float or UINT8 input, [batch, 3, height, width] or channels last; found {found}"
    )


def _scores_output(signature: Signature) -> TensorSpec:
    floats = [spec for spec in signature.outputs if spec.datatype in _FLOATS]
    if not floats:
        raise LoadError("image_classifier needs a float output of scores; the model has none")
    return next((spec for spec in floats if spec.name == "logits"), floats[0])


def _recipe(files: Sidecars, width: int, height: int, grey: bool) -> Recipe:
    # ImageNet's statistics are for colour.
    recipe = Recipe(mean=(0.0,), std=(1.0,)) if grey else Recipe()
    fixed = (width, height) if width > 0 and height > 0 else None
    if fixed:
        wider = (width * 256 // 224, height * 256 // 224)
        recipe = structs.replace(recipe, resize=wider[0] if width == height else wider, crop=fixed)
    saved = saved_recipe(files, recipe, fixed)
    if saved is None:
        return recipe
    recipe, name = saved
    if fixed and fixed != (recipe.crop or recipe.resize):
        raise LoadError(f"{name} makes images of {recipe.crop or recipe.resize}; the model takes {fixed}")
    channels = 1 if grey else 3
    if not {len(recipe.mean), len(recipe.std)} <= {1, channels}:
        raise LoadError(f"{name}: the mean and the deviation must fit the model's {channels} channel(s)")
    if 0 in recipe.std:
        raise LoadError(f"{name}: the deviation holds a zero")
    return recipe
