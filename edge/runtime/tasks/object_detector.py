"""The built-in `object_detector`: a photo in, a label, a score and a box for each thing in it out."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from edge.core.errors import BadRequest, LoadError, quoted
from edge.core.spec import ModelSpec
from edge.handler import BadInput
from edge.runtime.model import Model
from edge.runtime.model_file import read_model_file
from edge.runtime.tasks.classes import read_label_table
from edge.runtime.tasks.detector_inputs import (
    ImageInput,
    Pixels,
    Placement,
    Resize,
    detr_framing,
    torchvision_framing,
    yolo_framing,
)
from edge.runtime.tasks.detector_layouts import Clues, Layout, find_outputs, recognise, suppressed
from edge.runtime.tasks.images import DEFAULT_MAX_PIXELS, MaxPixels, Size, decode_image, noise, sample_file
from edge.runtime.tasks.sidecars import Sidecars, converted, read_options
from edge.wire.image_requests import split_options

_Share = Annotated[float, Meta(ge=0, le=1)]
#: A strip, which is quick for a model that keeps a photo's proportions.
_SAMPLE_SIZE = (256, 64)
_METADATA = "the model's metadata"


class _Options(Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    layout: Layout | None = None
    threshold: _Share | None = None
    iou_threshold: _Share | None = None
    max_detections: Annotated[int, Meta(ge=1, le=3000)] = 300
    size: Pixels | None = None
    resize: Resize | None = None
    max_pixels: MaxPixels = DEFAULT_MAX_PIXELS


class _Config(Struct, frozen=True):
    model_type: str = ""


class _Exported(Struct, frozen=True):
    """What Ultralytics writes into a graph's metadata."""

    names: dict[int, str] | list[str] = []
    #: Height and width.
    imgsz: tuple[Pixels, Pixels] = (640, 640)


class ObjectDetector:
    """Prepares photos and reads boxes as the model's own library does, and with that library's default thresholds."""

    def __init__(self, spec: ModelSpec, model: Model) -> None:
        options = self._options = read_options(spec, _Options)
        files = Sidecars.of(spec)
        self._input = ImageInput(model.signature)
        family, names = find_outputs(model.signature, options.layout)
        model_type = (files.read_json("config.json", _Config) or _Config()).model_type
        canvas = self._canvas()
        self._labels, source = read_label_table(files) or ({}, _METADATA)
        if family == "yolo":
            exported = _read_metadata(Path(spec.path))
            listed = exported.names.items() if isinstance(exported.names, dict) else enumerate(exported.names)
            self._labels = self._labels or {str(number): name for number, name in listed}
            self._framing = yolo_framing(canvas or exported.imgsz[::-1], options.resize)
        elif family == "detr":
            self._framing = detr_framing(files, model_type, canvas, options.resize)
        else:
            self._framing = torchvision_framing(canvas, options.resize)
        self._threshold = (0.25 if family == "yolo" else 0.5) if options.threshold is None else options.threshold
        # transformers lets a box reach past the photo's edge, and the others do not.
        self._clips = family != "detr" or self._framing.letterbox

        inputs, placement = self._input.tensors(noise().resize(_SAMPLE_SIZE), self._framing)
        outputs = model.run(inputs)
        count = len(self._labels)
        clues = Clues(
            family=family, layout=options.layout, canvas=placement.canvas, label_count=count, model_type=model_type
        )
        self._reader = recognise({name: outputs[name] for name in names}, clues)
        classes = self._reader.class_count
        if count and classes and self._labels.keys() != set(map(str, range(classes))):
            raise LoadError(
                f"{source} has {count} labels; in the layout {self._reader.layout}, "
                f"expected one for each class from 0 to {classes - 1}"
            )
        usual_overlap = 0.45 if self._reader.layout == "yolov5" else 0.7
        self._most_overlap = usual_overlap if options.iou_threshold is None else options.iou_threshold

    def sample(self) -> bytes:
        return sample_file(_SAMPLE_SIZE, self._options.max_pixels)

    def preprocess(self, data: bytes) -> dict[str, Any]:
        try:
            file, asked = split_options(data)
        except BadRequest as error:
            raise BadInput(str(error)) from None
        inputs, placement = self._input.tensors(decode_image(file, self._options.max_pixels), self._framing)
        threshold = self._threshold if asked.threshold is None else asked.threshold
        return inputs | {"_placement": placement, "_threshold": threshold}

    def postprocess(self, outputs: Mapping[str, Any]) -> list[dict[str, object]]:
        placement: Placement = outputs["_placement"]
        found = self._reader.read(dict(outputs), placement.canvas)
        found = found[(found.scores > outputs["_threshold"]) & np.isfinite(found.boxes).all(axis=1)]
        found = found[np.argsort(-found.scores, kind="stable")]
        most = self._options.max_detections
        found = suppressed(found, self._most_overlap, most) if self._reader.needs_suppression else found[:most]
        boxes = (found.boxes - placement.corner * 2) * (placement.photo * 2) / (placement.size * 2)
        if self._clips:
            boxes = boxes.clip(0, placement.photo * 2)
        return [
            {
                "score": score,
                "label": self._labels.get(str(int(number))) or str(int(number)),
                "box": dict(zip(("xmin", "ymin", "xmax", "ymax"), map(round, box), strict=True)),
            }
            for box, score, number in zip(boxes.tolist(), found.scores.tolist(), found.classes.tolist(), strict=True)
            # Such a box lay wholly in the letterbox's border.
            if box[0] < box[2] and box[1] < box[3]
        ]

    def _canvas(self) -> Size | None:
        fixed, side = self._input.fixed_size, self._options.size
        if fixed and side and fixed != (side, side):
            raise LoadError(f"handlerOptions: size is {side}; the model takes {fixed[0]}x{fixed[1]}")
        return (side, side) if side else fixed


def _read_metadata(path: Path) -> _Exported:
    texts = {entry.key: entry.value for entry in read_model_file(path).metadata_props}
    if texts.get("task", "detect") != "detect":
        raise LoadError(f"{_METADATA} gives the task {quoted(texts['task'])}; object_detector is for 'detect'")
    try:
        values = {key: ast.literal_eval(texts[key]) for key in _Exported.__struct_fields__ if key in texts}
    except (ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise LoadError(f"{_METADATA}: `names` or `imgsz` cannot be read: {error}") from error
    return converted(values, _Exported, _METADATA)
