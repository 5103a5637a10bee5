"""Brings a photo to a detector's input as its family was trained, and remembers where in the input the photo lies."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from PIL import Image

from edge.core.errors import LoadError
from edge.core.tensors import Signature, numpy_dtype
from edge.runtime.model import Arrays
from edge.runtime.tasks.images import Recipe, Size, normalised
from edge.runtime.tasks.sidecars import Sidecars, cannot_apply, converted

Pixels = Annotated[int, Meta(ge=1, le=8192)]
Resize = Literal["letterbox", "stretch"]

_PLAIN = Recipe(mean=(0.0,), std=(1.0,))
_LETTERBOX_GREY = (114, 114, 114)
#: torchvision's graphs resize for themselves, so this only keeps a huge photo from becoming gigabytes of floats.
_LONGEST_UNRESIZED = 2048
#: transformers' image processors for detection, by their `model_type`s.
PROCESSORS = {
    "detr": "Detr", "table-transformer": "Detr", "yolos": "Yolos", "conditional_detr": "ConditionalDetr",
    "deformable_detr": "DeformableDetr", "rt_detr": "RTDetr", "rt_detr_v2": "RTDetr", "d_fine": "RTDetr",
}  # fmt: skip
_KNOWN_STEPS = ("do_resize", "do_rescale", "do_normalize", "do_pad", "do_convert_annotations", "do_convert_rgb")


class Placement(Struct, frozen=True):
    """Where an upright photo lies in the model's input."""

    photo: Size
    canvas: Size
    #: The photo's size on the canvas, and its top left corner.
    size: Size
    corner: tuple[int, int] = (0, 0)


class Framing(Struct, frozen=True, kw_only=True):
    """How photos are sized and scaled. Of `recipe`, only the resampling and the scaling of values count."""

    recipe: Recipe = _PLAIN
    #: The input's exact size. With none, proportions are kept, and the next three decide.
    canvas: Size | None = None
    shortest: int | None = None
    longest: int | None = None
    multiple: int = 1
    letterbox: bool = False
    #: Pillow averages the pixels that it drops. OpenCV, with which YOLO is trained, does not.
    antialias: bool = True

    def place(self, photo: Size) -> Placement:
        if self.canvas is None:
            size = self._free_size(photo)
            return Placement(photo, size, size)
        if not self.letterbox:
            return Placement(photo, self.canvas, self.canvas)
        ratio = min(self.canvas[0] / photo[0], self.canvas[1] / photo[1])
        width, height = (max(1, round(side * ratio)) for side in photo)
        corner = (self.canvas[0] - width) // 2, (self.canvas[1] - height) // 2
        return Placement(photo, self.canvas, (width, height), corner)

    def _free_size(self, photo: Size) -> Size:
        """Rounded as transformers does, because one pixel more changes the scores."""
        short, long = sorted(photo)
        wanted: float = self.shortest or short
        if self.longest and long / short * wanted > self.longest:
            wanted = self.longest * short / long
        if round(wanted) != short:
            short, long = round(wanted), int(wanted * long / short)
        short, long = (max(self.multiple, side - side % self.multiple) for side in (short, long))
        return (short, long) if photo[0] < photo[1] else (long, short)


class ImageInput:
    """A detector's inputs: one image, with or without a batch axis, and perhaps DETR's mask of its real pixels."""

    def __init__(self, signature: Signature) -> None:
        required = [spec for spec in signature.inputs if not spec.optional]
        self._mask = next((spec for spec in required if spec.name == "pixel_mask"), None)
        images = [spec for spec in required if spec is not self._mask]
        shape = (images[0].shape or (1, 3, -1, -1)) if len(images) == 1 else ()
        self._has_batch_axis = len(shape) == 4 and shape[0] in (-1, 1)
        sides = shape[1:] if self._has_batch_axis else shape
        self._channels_last = len(sides) == 3 and sides[0] != 3 and sides[2] == 3
        fits = len(sides) == 3 and (self._channels_last or sides[0] in (-1, 3))
        if not fits or images[0].datatype not in ("FP16", "FP32", "FP64", "UINT8"):
            found = ", ".join(f"{spec.name} {spec.datatype} {list(spec.shape or ())}" for spec in required)
            raise LoadError(f"object_detector needs one float or UINT8 input, [batch, 3, height, width]; found {found}")
        self._image = images[0]
        height, width = sides[:2] if self._channels_last else sides[1:]
        self.fixed_size: Size | None = (width, height) if width > 0 and height > 0 else None

    def tensors(self, image: Image.Image, framing: Framing) -> tuple[Arrays, Placement]:
        placement = framing.place(image.size)
        if framing.antialias:
            image = image.resize(placement.size, framing.recipe.resample)
        else:
            whole = (0, 0, *image.size)
            image = image.transform(placement.size, Image.Transform.EXTENT, whole, Image.Resampling.BILINEAR)
        if placement.size != placement.canvas:
            photo, image = image, Image.new("RGB", placement.canvas, _LETTERBOX_GREY)
            image.paste(photo, placement.corner)
        pixels = np.asarray(image)
        if self._image.datatype != "UINT8":
            pixels = normalised(pixels, framing.recipe)
        if not self._channels_last:
            pixels = pixels.transpose(2, 0, 1)
        pixels = pixels[None] if self._has_batch_axis else pixels
        inputs = {self._image.name: np.ascontiguousarray(pixels, numpy_dtype(self._image.datatype))}
        if self._mask is not None:
            whole_shape = (1, image.height, image.width)
            declared = self._mask.shape or whole_shape
            shape = [own if size < 0 else size for size, own in zip(declared, whole_shape, strict=False)]
            inputs[self._mask.name] = np.ones(shape, numpy_dtype(self._mask.datatype))
        return inputs, placement


def yolo_framing(canvas: Size, resize: Resize | None) -> Framing:
    return Framing(canvas=canvas, letterbox=resize != "stretch", antialias=False)


def torchvision_framing(canvas: Size | None, resize: Resize | None) -> Framing:
    return Framing(canvas=canvas, longest=_LONGEST_UNRESIZED, letterbox=resize == "letterbox")


class _Sides(Struct, frozen=True):
    shortest_edge: Pixels | None = None
    longest_edge: Pixels | None = None
    height: Pixels | None = None
    width: Pixels | None = None


class _Steps(Struct, frozen=True):
    """The keys of `preprocessor_config.json`, with DETR's defaults."""

    do_resize: bool = True
    size: Pixels | _Sides = 800
    max_size: Pixels = 1333
    resample: Image.Resampling = Image.Resampling.BILINEAR
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    image_std: tuple[float, float, float] = (0.229, 0.224, 0.225)


def detr_framing(files: Sidecars, model_type: str, canvas: Size | None, resize: Resize | None) -> Framing:
    name = "preprocessor_config.json"
    saved = files.read_json(name, dict[str, Any]) or {}
    given = {key: value for key, value in saved.items() if value is not None}
    processor = _processor(given, name) or PROCESSORS.get(model_type, "Detr")
    for key, value in given.items():
        is_unknown = key == "pad_size" or (key.startswith("do_") and key not in _KNOWN_STEPS)
        if (value and is_unknown) or (key == "size" and isinstance(value, dict) and value.get("max_height")):
            raise cannot_apply(name, key, value)
    defaults = {"size": {"height": 640, "width": 640}, "do_normalize": False} if processor == "RTDetr" else {}
    steps = converted(defaults | given, _Steps, name)
    if 0 in steps.image_std:
        raise LoadError(f"{name}: the deviation holds a zero")
    recipe = Recipe(
        resample=steps.resample,
        scale=steps.rescale_factor if steps.do_rescale else 1.0,
        mean=steps.image_mean if steps.do_normalize else (0.0,),
        std=steps.image_std if steps.do_normalize else (1.0,),
    )
    sides = _Sides(steps.size, steps.max_size) if isinstance(steps.size, int) else steps.size
    if not steps.do_resize:
        sides = _Sides(longest_edge=_LONGEST_UNRESIZED)
    elif not (sides.shortest_edge or (sides.width and sides.height)):
        raise cannot_apply(name, "size", given["size"])
    return Framing(
        recipe=recipe,
        canvas=canvas or ((sides.width, sides.height) if sides.width and sides.height else None),
        shortest=sides.shortest_edge,
        longest=sides.longest_edge or steps.max_size,
        multiple=16 if processor == "Yolos" else 1,
        letterbox=resize == "letterbox",
    )


def _processor(saved: dict[str, Any], name: str) -> str:
    """The class that the file names, without its ending; empty if it names none."""
    key = "image_processor_type" if "image_processor_type" in saved else "feature_extractor_type"
    processor = str(saved.get(key, ""))
    for ending in ("Fast", "Pil", "ImageProcessor", "FeatureExtractor"):
        processor = processor.removesuffix(ending)
    if processor and processor not in PROCESSORS.values():
        raise cannot_apply(name, key, saved[key])
    return processor
