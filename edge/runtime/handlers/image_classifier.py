"""The built-in `image_classifier`: a photo in, its likeliest labels out."""

import io
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, structs
from numpy.typing import NDArray
from PIL import Image

from edge.errors import LoadError
from edge.repository.spec import ModelSpec
from edge.runtime.handlers import sidecars
from edge.runtime.handlers.images import PreprocessorConfig, Recipe, decode_image, fitted, normalised, recipe_from
from edge.runtime.model import Arrays, Model
from edge.tensors import Signature, TensorSpec, numpy_dtype
from edge.wire.torchserve_labels import distinct_labels

_FLOATS = ("FP16", "BF16", "FP32", "FP64")


class _Options(Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    top_k: Annotated[int, Meta(ge=1)] = 5
    #: Pillow itself refuses more than about 179 million.
    max_pixels: Annotated[int, Meta(ge=1, le=175_000_000)] = 64_000_000


class _Config(Struct, frozen=True):
    id2label: dict[str, str] | None = None


class ImageClassifier:
    def __init__(self, spec: ModelSpec, model: Model) -> None:
        self._options = sidecars.read_options(spec, _Options)
        self._input = _image_input(model.signature)
        self._output = _scores_output(model.signature)
        shape = self._input.shape or (-1, 3, -1, -1)
        self._channels_last = shape[1] not in (1, 3) and shape[3] in (1, 3)
        height, width, channels = shape[1:] if self._channels_last else (*shape[2:], shape[1])
        self._grey = channels == 1
        self._recipe = _recipe(spec, width, height, self._grey)

        samples = [_noise(), Image.new("RGB", (64, 64), "olive")]
        scores = [model.run(self._inputs(image))[self._output.name].astype(np.float64) for image in samples]
        if scores[0].size < 2 or scores[0].size != max(scores[0].shape):
            raise LoadError(
                f"image_classifier: output {self._output.name!r} has shape {list(scores[0].shape)}; "
                "expected one score for each of two or more classes"
            )
        # A second softmax on a graph that ends in one would make every class look equally likely.
        self._gives_probabilities = all(row.min() >= 0 and abs(row.sum() - 1) < 0.01 for row in scores)
        self._labels = distinct_labels(_labels(spec, self._output, scores[0].size))

    def sample(self) -> bytes:
        file = io.BytesIO()
        _noise().resize((1, 1) if self._options.max_pixels < 64 * 48 else (64, 48)).save(file, "JPEG")
        return file.getvalue()

    def preprocess(self, data: bytes) -> Arrays:
        return self._inputs(decode_image(data, self._options.max_pixels))

    def postprocess(self, outputs: Mapping[str, NDArray[Any]]) -> dict[str, float]:
        scores = outputs[self._output.name].astype(np.float64).ravel()
        if not self._gives_probabilities:
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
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


def _noise() -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))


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


def _recipe(spec: ModelSpec, width: int, height: int, grey: bool) -> Recipe:
    # ImageNet's statistics are for colour.
    recipe = Recipe(mean=(0.0,), std=(1.0,)) if grey else Recipe()
    fixed = (width, height) if width > 0 and height > 0 else None
    if fixed:
        wider = (width * 256 // 224, height * 256 // 224)
        recipe = structs.replace(recipe, resize=wider[0] if width == height else wider, crop=fixed)
    config = sidecars.read_json(spec, "preprocessor_config.json", PreprocessorConfig)
    if config is None:
        return recipe
    recipe = recipe_from(config, recipe)
    if fixed and fixed != (recipe.crop or recipe.resize):
        raise LoadError(
            f"preprocessor_config.json makes images of {recipe.crop or recipe.resize}; the model takes {fixed}"
        )
    channels = 1 if grey else 3
    if not {len(recipe.mean), len(recipe.std)} <= {1, channels}:
        raise LoadError(
            f"preprocessor_config.json: image_mean and image_std must fit the model's {channels} channel(s)"
        )
    return recipe


def _labels(spec: ModelSpec, output: TensorSpec, count: int) -> list[str]:
    source = "index_to_name.json"
    table: Mapping[str, str | list[str]] | None = sidecars.read_json(spec, source, dict[str, str | list[str]])
    if table is None:
        source = "id2label of config.json"
        table = (sidecars.read_json(spec, "config.json", _Config) or _Config()).id2label
    if table is None:
        named = output.classes or ()
        return [str(named[index] if index < len(named) else index) for index in range(count)]
    if isinstance(names := table.get("object_type_names"), list):
        table = {str(index): name for index, name in enumerate(names)}
    # Labels for 1000 classes on a model with a background class as well would all be off by one.
    if len(table) != count or not all(table.get(str(index)) for index in range(count)):
        raise LoadError(f"{source} has {len(table)} labels; expected one for each class from 0 to {count - 1}")
    entries = (table[str(index)] for index in range(count))
    return [entry if isinstance(entry, str) else entry[-1] for entry in entries]
