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

from edge.handler import BadInput

#: Pillow knows dozens more, some by starting other programs. Callers get only the well-trodden decoders.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
#: Width and height, in Pillow's order.
Size = tuple[int, int]
#: The option `maxPixels`. Pillow itself refuses more than about 179 million.
MaxPixels = Annotated[int, Meta(ge=1, le=175_000_000)]
DEFAULT_MAX_PIXELS = 64_000_000


class Recipe(Struct, frozen=True, kw_only=True):
    """The defaults are TorchServe's."""

    #: The length of the shorter side, or an exact size.
    resize: int | Size | None = 256
    #: An exact size is instead the least that the image must cover, and its proportions are kept.
    covers: bool = False
    crop: Size | None = (224, 224)
    #: torchvision rounds the corner of an off-centre crop to even, and transformers rounds it down.
    rounds_down: bool = False
    resample: Image.Resampling = Image.Resampling.BILINEAR
    scale: float = 1 / 255
    #: Added after scaling.
    offset: float = 0.0
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    bgr: bool = False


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
    elif recipe.covers:
        ratio = min(image.width / size[0], image.height / size[1])
        size = (round(image.width / ratio), round(image.height / ratio))
    crop = recipe.crop or size
    left, top = (_margin(side - kept, recipe) for side, kept in zip(size, crop, strict=True))
    # Only the part that is kept gets resized: a strip of 1x60000 pixels would otherwise grow to gigabytes.
    x0, y0, x1, y1 = max(left, 0), max(top, 0), min(left + crop[0], size[0]), min(top + crop[1], size[1])
    width, height = image.size
    box = (x0 * width / size[0], y0 * height / size[1], x1 * width / size[0], y1 * height / size[1])
    part = image.resize((x1 - x0, y1 - y0), recipe.resample, box)
    return part.crop((left - x0, top - y0, left - x0 + crop[0], top - y0 + crop[1]))


def _margin(spare: int, recipe: Recipe) -> int:
    if recipe.rounds_down:
        return spare // 2
    return round(spare / 2) if spare > 0 else -(-spare // 2)


def normalised(pixels: NDArray[Any], recipe: Recipe) -> NDArray[Any]:
    """For pixels whose last axis is the channel."""
    values = pixels.astype(np.float32)
    values *= np.float32(recipe.scale)
    values -= np.array(recipe.mean, np.float32) - np.float32(recipe.offset)
    values /= np.array(recipe.std, np.float32)
    return values


def noise() -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))


def sample_file(size: Size, max_pixels: int) -> bytes:
    """A JPEG for a handler to prove itself with."""
    file = io.BytesIO()
    noise().resize((1, 1) if max_pixels < size[0] * size[1] else size).save(file, "JPEG")
    return file.getvalue()
