"""Decodes photos, and brings them to the size and scale that a model was trained on."""

import base64
import binascii
import io
import warnings
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from edge.errors import LoadError
from edge.handler import BadInput

#: Pillow knows dozens more, some by starting other programs. Callers get only the well-trodden decoders.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
#: The processors of transformers that read a lone `size` as the shorter side. The others read it as a square.
_SHORTER_SIDE_PROCESSORS = ("CLIP", "ChineseCLIP", "Bit", "MobileNet", "MobileViT", "Levit", "PoolFormer")

Pixels = Annotated[int, Meta(ge=1, le=16384)]
#: Width and height, in Pillow's order.
Size = tuple[int, int]


class Recipe(Struct, frozen=True, kw_only=True):
    """The defaults are TorchServe's."""

    #: The length of the shorter side, or an exact size.
    resize: int | Size | None = 256
    crop: Size | None = (224, 224)
    #: torchvision rounds the corner of an off-centre crop to even, and transformers rounds it down.
    rounds_down: bool = False
    resample: Image.Resampling = Image.Resampling.BILINEAR
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    bgr: bool = False


class _Sides(Struct, frozen=True):
    shortest_edge: Pixels | None = None
    height: Pixels | None = None
    width: Pixels | None = None


class PreprocessorConfig(Struct, frozen=True):
    """The keys of transformers' `preprocessor_config.json` that classifiers use."""

    image_processor_type: str = ""
    feature_extractor_type: str = ""
    do_resize: bool = True
    size: Pixels | _Sides | None = None
    crop_pct: Annotated[float, Meta(ge=0.1, le=1)] | None = None
    do_center_crop: bool | None = True
    crop_size: Pixels | _Sides | None = None
    resample: Image.Resampling = Image.Resampling.BILINEAR
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool | None = None
    image_mean: float | tuple[float, ...] | None = None
    image_std: float | tuple[float, ...] | None = None
    do_flip_channel_order: bool = False


def recipe_from(config: PreprocessorConfig, fallback: Recipe) -> Recipe:
    processor = config.image_processor_type or config.feature_extractor_type
    resize = _sides(config.size, "size")
    crop = _sides(config.crop_size, "crop_size") if config.do_center_crop else None
    if isinstance(crop, int):
        crop = (crop, crop)
    if resize is None:
        resize, crop = fallback.resize, crop or fallback.crop
    elif isinstance(resize, int) and crop is None and (config.crop_pct or processor.startswith("ConvNext")):
        # ConvNeXt's processor, which ResNets use too, crops only below 384.
        side = resize
        resize, crop = (int(side / (config.crop_pct or 0.875)), (side, side)) if side < 384 else ((side, side), None)
    elif isinstance(config.size, int) and not processor.startswith(_SHORTER_SIDE_PROCESSORS):
        resize = (config.size, config.size)
    if crop is None and not (config.do_resize and isinstance(resize, tuple)):
        raise LoadError("preprocessor_config.json fixes no image size; expected a height and width, or a crop_size")
    normalizes = config.image_mean is not None if config.do_normalize is None else config.do_normalize
    std = _per_channel(config.image_std, fallback.std) if normalizes else (1.0,)
    if 0 in std:
        raise LoadError("preprocessor_config.json: image_std holds a zero")
    return Recipe(
        resize=resize if config.do_resize else None,
        crop=crop,
        rounds_down=True,
        resample=config.resample,
        scale=config.rescale_factor if config.do_rescale else 1.0,
        mean=_per_channel(config.image_mean, fallback.mean) if normalizes else (0.0,),
        std=std,
        bgr=config.do_flip_channel_order,
    )


def _sides(value: int | _Sides | None, key: str) -> int | Size | None:
    if not isinstance(value, _Sides):
        return value
    if value.width and value.height:
        return (value.width, value.height)
    if value.shortest_edge is None:
        raise LoadError(f"preprocessor_config.json: {key} needs shortest_edge, or height and width")
    return value.shortest_edge


def _per_channel(value: float | tuple[float, ...] | None, default: tuple[float, ...]) -> tuple[float, ...]:
    if value is None:
        return default
    return value if isinstance(value, tuple) else (value,)


def decode_image(data: bytes, max_pixels: int) -> Image.Image:
    """An upright RGB image from a file, or from its base64 text as TorchServe takes it. Raises `BadInput`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = _open(data)
            if image.width * image.height > max_pixels:
                raise BadInput(f"the image has {image.width}x{image.height} pixels; the limit is {max_pixels}")
            image.load()
            # Damaged metadata is no reason to refuse good pixels.
            with suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)
    except (BadInput, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadInput(f"the image has too many pixels; the limit is {max_pixels}") from None
    except (UnidentifiedImageError, binascii.Error):
        raise BadInput(f"the {len(data)} bytes sent are not an image; expected one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise nearly every built-in type.
        raise BadInput(f"the image cannot be decoded: {error}") from None


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        return Image.open(io.BytesIO(base64.b64decode(data.translate(None, b"\r\n"), validate=True)), formats=_FORMATS)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips at 255, which turns a 16-bit photo white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        # The colour under a transparent pixel is arbitrary, so the model is shown what a viewer shows.
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def fitted(image: Image.Image, recipe: Recipe) -> Image.Image:
    """The image resized and then cropped about its centre. A crop larger than the image is filled with black."""
    size = recipe.resize or image.size
    if isinstance(size, int):
        shorter = min(image.size)
        size = (size * image.width // shorter, size * image.height // shorter)
    crop = recipe.crop or size
    left, top = (
        (side - kept) // 2 if recipe.rounds_down else round((side - kept) / 2)
        for side, kept in zip(size, crop, strict=True)
    )
    # Only the part that is kept gets resized: a strip of 1x60000 pixels would otherwise grow to gigabytes.
    x0, y0, x1, y1 = max(left, 0), max(top, 0), min(left + crop[0], size[0]), min(top + crop[1], size[1])
    width, height = image.size
    box = (x0 * width / size[0], y0 * height / size[1], x1 * width / size[0], y1 * height / size[1])
    part = image.resize((x1 - x0, y1 - y0), recipe.resample, box)
    return part.crop((left - x0, top - y0, left - x0 + crop[0], top - y0 + crop[1]))


def normalised(pixels: NDArray[Any], recipe: Recipe) -> NDArray[Any]:
    """For pixels whose last axis is the channel."""
    values = pixels.astype(np.float32)
    values *= np.float32(recipe.scale)
    values -= np.array(recipe.mean, np.float32)
    values /= np.array(recipe.std, np.float32)
    return values
