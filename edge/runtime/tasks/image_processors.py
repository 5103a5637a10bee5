"""Turns the preprocessing that transformers or timm saved beside a model into a `Recipe`, or names what it cannot."""

import math
from typing import Annotated, Any

from msgspec import Meta, Struct, structs
from PIL import Image

from edge.core.errors import LoadError
from edge.runtime.tasks.images import Recipe, Size
from edge.runtime.tasks.sidecars import Sidecars, cannot_apply, converted

_Pixels = Annotated[int, Meta(ge=1, le=16384)]
#: Height and width. As a fixed tuple, in a union with `_Pixels`, it would crash msgspec 0.23.
_Pair = Annotated[list[_Pixels], Meta(min_length=2, max_length=2)]
_Share = Annotated[float, Meta(ge=0.1, le=2)]
_PerChannel = float | tuple[float, ...]

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": Recipe().mean, "image_std": Recipe().std}
_OPENAI = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_SQUARE = {"size": 224, "resample": 3, "do_normalize": True, "do_center_crop": False, "default_to_square": True}
_CROPPED = _SQUARE | {"do_center_crop": True, "crop_size": 224, "default_to_square": False}
#: transformers' image processors, each with the values that it gives the keys that a file leaves out.
_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": _SQUARE | _HALVES | {"crop_size": 224},
    "Bit": _CROPPED | _OPENAI,
    "CLIP": _CROPPED | _OPENAI | {"use_square_size": False},
    "ChineseCLIP": _CROPPED | _OPENAI,
    "ConvNext": _SQUARE | _HALVES | {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "DeiT": _CROPPED | _HALVES | {"size": 256, "default_to_square": True},
    "EfficientNet": _SQUARE | _HALVES | {"size": 346, "crop_size": 289, "include_top": True, "rescale_offset": False},
    "Levit": _CROPPED | _IMAGENET,
    "MobileNetV1": _CROPPED | _HALVES | {"size": 256, "resample": 2},
    "MobileNetV2": _CROPPED | _HALVES | {"size": 256, "resample": 2},
    "MobileViT": _CROPPED | {"crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": _CROPPED | _IMAGENET | {"crop_pct": 0.9},
    "Pvt": _SQUARE | _IMAGENET,
    "Segformer": _SQUARE | _IMAGENET | {"size": 512, "resample": 2},
    "Siglip": _SQUARE | _HALVES | {"size": [224, 224], "default_to_square": False},
    "ViT": _SQUARE | _HALVES | {"resample": 2},
}
#: Only the classes that have a default for one of these read it.
_CLASS_KEYS = ("crop_pct", "do_flip_channel_order", "include_top", "rescale_offset", "use_square_size")
#: Steps that a class skips whatever its file says.
_SKIPPED_STEPS = {"MobileViT": {"do_normalize": False}, "Segformer": {"do_center_crop": False}}
#: The class of a file that names none, by the `model_type` of `config.json`.
_MODEL_TYPE_CLASSES = {name.lower(): name for name in _CLASS_DEFAULTS} | {
    "chinese_clip": "ChineseCLIP", "convnextv2": "ConvNext", "cvt": "ConvNext", "data2vec-vision": "Beit",
    "dinat": "ViT", "dinov2": "Bit", "focalnet": "Bit", "hiera": "Bit", "ijepa": "ViT", "metaclip_2": "CLIP",
    "mobilenet_v1": "MobileNetV1", "mobilenet_v2": "MobileNetV2", "mobilevitv2": "MobileViT", "pvt_v2": "Pvt",
    "regnet": "ConvNext", "resnet": "ConvNext", "swiftformer": "ViT", "swin": "ViT", "swinv2": "ViT", "vit_msn": "ViT",
    # These have steps of their own, and are listed so that they are refused.
    "donut-swin": "Donut", "imagegpt": "ImageGPT", "perceiver": "Perceiver", "pp_lcnet": "PPLCNet",
    "siglip2": "Siglip2", "textnet": "TextNet",
}  # fmt: skip
#: Keys that leave the pixels of one RGB image as they are. Padding does so unless it has a `pad_size`.
_INERT_KEYS = (
    "image_processor_type", "feature_extractor_type", "processor_class", "transformers_version", "auto_map", "device",
    "data_format", "input_data_format", "return_tensors", "disable_grouping", "do_convert_rgb", "do_reduce_labels",
    "reduce_labels", "do_pad", "do_flip_channels",
)  # fmt: skip


class _Sides(Struct, frozen=True):
    shortest_edge: _Pixels | None = None
    height: _Pixels | None = None
    width: _Pixels | None = None


class _Steps(Struct, frozen=True):
    """The keys of `preprocessor_config.json`. The defaults are for a file whose class is not known."""

    do_resize: bool = True
    size: _Pixels | _Pair | _Sides | None = None
    default_to_square: bool = True
    use_square_size: bool = False
    crop_pct: _Share | None = None
    do_center_crop: bool = True
    crop_size: _Pixels | _Pair | _Sides | None = None
    resample: Image.Resampling = Image.Resampling.BILINEAR
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    rescale_offset: bool = False
    do_normalize: bool | None = None
    image_mean: _PerChannel | None = None
    image_std: _PerChannel | None = None
    include_top: bool = False
    do_flip_channel_order: bool = False


class _TimmSteps(Struct, frozen=True):
    """The keys of timm's `pretrained_cfg`."""

    input_size: tuple[int, _Pixels, _Pixels] = (3, 224, 224)
    test_input_size: tuple[int, _Pixels, _Pixels] | None = None
    interpolation: str = "bicubic"
    crop_pct: _Share = 0.875
    test_crop_pct: _Share | None = None
    crop_mode: str = "center"
    mean: tuple[float, ...] = Recipe().mean
    std: tuple[float, ...] = Recipe().std


def saved_recipe(files: Sidecars, fallback: Recipe, fixed: Size | None) -> tuple[Recipe, str] | None:
    """The recipe and the name of its file, or None if no file gives one. `fixed` is the graph's size, if it has one."""
    config = files.read_json("config.json", dict[str, Any]) or {}
    name = "processor_config.json"
    saved = (files.read_json(name, dict[str, Any]) or {}).get("image_processor")
    if saved is None:
        name = "preprocessor_config.json"
        saved = files.read_json(name, dict[str, Any])
    if saved is not None:
        saved = converted(saved, dict[str, Any], name)
        processor = _processor_class(saved, config)
        if processor != "TimmWrapper":
            return _transformers_recipe(_steps(saved, processor, name), processor, fallback, name), name
        if "data_config" not in saved and "pretrained_cfg" not in config:
            raise LoadError(f"{name} is timm's, and needs pretrained_cfg in config.json")
        if "data_config" in saved:
            return _timm_recipe(saved["data_config"], fixed, name), name
    # timm's older files have no inner object.
    timm = config.get("pretrained_cfg", config if {"architecture", "input_size"} <= config.keys() else None)
    return None if timm is None else (_timm_recipe(timm, fixed, "config.json"), "config.json")


def _processor_class(saved: dict[str, Any], config: dict[str, Any]) -> str:
    """Its name without the ending; empty if nothing says."""
    name = str(saved.get("image_processor_type") or saved.get("feature_extractor_type") or "")
    for ending in ("Fast", "Pil", "ImageProcessor", "FeatureExtractor"):
        name = name.removesuffix(ending)
    return name or _MODEL_TYPE_CLASSES.get(str(config.get("model_type")), "")


def _steps(saved: dict[str, Any], processor: str, name: str) -> _Steps:
    if processor and processor not in _CLASS_DEFAULTS:
        key = next((key for key in ("image_processor_type", "feature_extractor_type") if saved.get(key)), "")
        raise cannot_apply(name, key or "image_processor_type", saved.get(key, f"{processor}ImageProcessor"))
    _refuse_unknown_steps(saved, processor, name)
    defaults = _CLASS_DEFAULTS.get(processor, {})
    given = {key: value for key, value in saved.items() if value is not None}
    if processor:
        # A step that is switched to null is off, where one that is left out has its default.
        given |= {key: False for key, value in saved.items() if value is None and type(defaults.get(key)) is bool}
        given |= {key: False for key in ("do_resize", "do_rescale") if saved.get(key, True) is None}
        given = {key: value for key, value in given.items() if key in defaults or key not in _CLASS_KEYS}
    elif "do_flip_channels" in given:
        given.setdefault("do_flip_channel_order", given["do_flip_channels"])
    steps = converted(defaults | given | _SKIPPED_STEPS.get(processor, {}), _Steps, name)
    # MobileViT's published files hold this key, which transformers does not read.
    if given.get("do_flip_channels", steps.do_flip_channel_order) != steps.do_flip_channel_order:
        raise LoadError(f"{name}: do_flip_channels disagrees with do_flip_channel_order, which is what applies")
    return steps


def _refuse_unknown_steps(saved: dict[str, Any], processor: str, name: str) -> None:
    for key, value in saved.items():
        if key == "auto_map":
            refused = "AutoImageProcessor" in str(value) or "AutoFeatureExtractor" in str(value)
        elif key == "pad_size":
            refused = bool(value and saved.get("do_pad"))
        elif key in ("size", "crop_size") and isinstance(value, dict):
            refused = {side for side in value if value[side]} not in ({"shortest_edge"}, {"height", "width"})
        elif key in _Steps.__struct_fields__ or key in _INERT_KEYS or key.startswith("_"):
            refused = False
        else:
            # A known class reads no other key, though a later release may add a step to it.
            refused = bool(value) and (not processor or key.startswith("do_"))
        if refused:
            raise cannot_apply(name, key, value)


def _transformers_recipe(steps: _Steps, processor: str, fallback: Recipe, name: str) -> Recipe:
    resize, crop = _geometry(steps, processor, fallback, name)
    if crop is None and not isinstance(resize, tuple):
        raise LoadError(f"{name} fixes no image size; expected a height and width, or a crop_size")
    normalizes = steps.image_mean is not None if steps.do_normalize is None else steps.do_normalize
    # EfficientNet's `include_top` divides by the deviation once more.
    divisions = normalizes + steps.include_top
    return Recipe(
        resize=resize,
        crop=crop,
        rounds_down=True,
        resample=steps.resample,
        scale=steps.rescale_factor if steps.do_rescale else 1.0,
        offset=-1.0 if steps.do_rescale and steps.rescale_offset else 0.0,
        mean=_per_channel(steps.image_mean, fallback.mean) if normalizes else (0.0,),
        std=tuple(each**divisions for each in _per_channel(steps.image_std, fallback.std)) if divisions else (1.0,),
        bgr=steps.do_flip_channel_order,
    )


def _geometry(steps: _Steps, processor: str, fallback: Recipe, name: str) -> tuple[int | Size | None, Size | None]:
    """What the image is resized to, and then cropped to."""
    side_or_crop = _sides(steps.crop_size) if steps.do_center_crop else None
    crop = (side_or_crop, side_or_crop) if isinstance(side_or_crop, int) else side_or_crop
    size = (224, 224) if steps.use_square_size else _sides(steps.size)
    if size is None:
        return fallback.resize if steps.do_resize else None, crop or fallback.crop
    if not steps.do_resize:
        return None, crop
    if processor == "ConvNext" or (not processor and steps.crop_pct and crop is None and isinstance(size, int)):
        if not isinstance(size, int):
            raise cannot_apply(name, "size", size)
        if size >= 384:
            return (size, size), crop
        if crop not in (None, (size, size)):
            raise cannot_apply(name, "crop_size", crop)
        return int(size / (steps.crop_pct or 0.875)), (size, size)
    if steps.crop_pct:
        width, height = (int(side / steps.crop_pct) for side in ((size, size) if isinstance(size, int) else size))
        return width if width == height else (width, height), crop
    if isinstance(size, int) and isinstance(steps.size, int) and steps.default_to_square:
        return (size, size), crop
    return int(256 / 224 * size) if processor == "Levit" and isinstance(size, int) else size, crop


def _sides(value: int | list[int] | _Sides | None) -> int | Size | None:
    if isinstance(value, list):
        return value[1], value[0]
    if isinstance(value, _Sides):
        return (value.width, value.height) if value.width and value.height else value.shortest_edge
    return value


def _per_channel(value: _PerChannel | None, default: tuple[float, ...]) -> tuple[float, ...]:
    if value is None:
        return default
    return value if isinstance(value, tuple) else (value,)


def _timm_recipe(saved: object, fixed: Size | None, name: str) -> Recipe:
    given = converted(saved, dict[str, Any], name)
    steps = converted({key: value for key, value in given.items() if value is not None}, _TimmSteps, name)
    if steps.test_input_size and fixed == steps.test_input_size[:0:-1] != steps.input_size[:0:-1]:
        share = steps.test_crop_pct or steps.crop_pct
        steps = structs.replace(steps, input_size=steps.test_input_size, crop_pct=share)
    if steps.crop_mode not in ("center", "squash"):
        raise cannot_apply(name, "crop_mode", steps.crop_mode)
    if steps.interpolation.upper() not in Image.Resampling.__members__:
        raise cannot_apply(name, "interpolation", steps.interpolation)
    _, crop_height, crop_width = steps.input_size
    width, height = math.floor(crop_width / steps.crop_pct), math.floor(crop_height / steps.crop_pct)
    keeps_ratio = steps.crop_mode == "center"
    return Recipe(
        resize=width if keeps_ratio and width == height else (width, height),
        covers=keeps_ratio,
        crop=(crop_width, crop_height),
        resample=Image.Resampling[steps.interpolation.upper()],
        mean=steps.mean,
        std=steps.std,
    )
