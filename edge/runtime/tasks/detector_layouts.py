"""The ways in which detectors lay out their outputs: how each is recognised, and how it is read."""

from typing import Any, Literal, get_args

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from edge.core.errors import LoadError
from edge.core.tensors import Signature
from edge.runtime.model import Arrays
from edge.runtime.tasks.images import Size

Layout = Literal["yolov8", "yolov5", "yolo_nms", "yolov7_nms", "detr", "detr_sigmoid", "torchvision"]
Family = Literal["yolo", "detr", "torchvision"]

_OUTPUT_NAMES: dict[Family, tuple[str, ...]] = {
    "detr": ("logits", "pred_boxes"),
    "torchvision": ("boxes", "labels", "scores"),
}
#: The strides of YOLO's grids: the usual three, and those of the P6, P2 and tiny variants.
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_SOFTMAX_TYPES = ("detr", "table-transformer", "yolos")
_SIGMOID_TYPES = ("conditional_detr", "deformable_detr", "rt_detr", "rt_detr_v2", "d_fine")
#: Suppression looks at no more of the best candidates, which bounds the work for a threshold of 0.
_MOST_CANDIDATES = 30_000
#: Quantised and half-precision scores may stray this far outside 0 to 1.
_SLACK = 0.01


class Detections(Struct, frozen=True):
    #: [n, 4]: left, top, right and bottom, in the input's pixels.
    boxes: NDArray[Any]
    scores: NDArray[Any]
    classes: NDArray[Any]

    def __getitem__(self, chosen: NDArray[Any] | slice) -> "Detections":
        return Detections(self.boxes[chosen], self.scores[chosen], self.classes[chosen])


class Reader(Struct, frozen=True):
    """Reads one photo's outputs. `recognise` makes it."""

    layout: Layout
    names: tuple[str, ...]
    #: 0 where the outputs do not tell.
    class_count: int = 0
    #: A YOLO grid has a candidate in each column, not each row.
    by_column: bool = False
    #: Boxes are shares of the input's sides.
    is_relative: bool = False

    @property
    def needs_suppression(self) -> bool:
        return self.layout in ("yolov8", "yolov5")

    def read(self, outputs: Arrays, canvas: Size) -> Detections:
        arrays = [np.asarray(outputs[name], np.float32) for name in self.names]
        if self.layout == "torchvision":
            found = Detections(arrays[0].reshape(-1, 4), arrays[2].ravel(), arrays[1].ravel())
        elif self.layout in ("detr", "detr_sigmoid"):
            found = _read_queries(arrays[0][0], arrays[1][0], self.layout == "detr")
        else:
            table = arrays[0].reshape(arrays[0].shape[-2:])
            found = _read_table(table.T if self.by_column else table, self.layout)
        return Detections(found.boxes * (canvas * 2), found.scores, found.classes) if self.is_relative else found


def _read_queries(logits: NDArray[Any], boxes: NDArray[Any], has_no_object_class: bool) -> Detections:
    if has_no_object_class:
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores = (powers / powers.sum(axis=1, keepdims=True))[:, :-1]
        return Detections(_corners(boxes), scores.max(axis=1), scores.argmax(axis=1))
    # Each class is judged by itself, so one box can have several.
    best = np.argsort(-logits.ravel(), kind="stable")[: len(logits)]
    queries, classes = np.divmod(best, logits.shape[1])
    return Detections(_corners(boxes[queries]), np.exp(-np.logaddexp(0, -logits.ravel()[best])), classes)


def _read_table(rows: NDArray[Any], layout: Layout) -> Detections:
    if layout == "yolo_nms":
        return Detections(rows[:, :4], rows[:, 4], rows[:, 5])
    if layout == "yolov7_nms":
        return Detections(rows[:, 1:5], rows[:, 6], rows[:, 5])
    scores = rows[:, 4:] if layout == "yolov8" else rows[:, 5:] * rows[:, 4:5]
    return Detections(_corners(rows[:, :4]), scores.max(axis=1), scores.argmax(axis=1))


def _corners(boxes: NDArray[Any]) -> NDArray[Any]:
    centres, halves = boxes[:, :2], boxes[:, 2:] / 2
    return np.concatenate([centres - halves, centres + halves], axis=1)


def suppressed(found: Detections, most_overlap: float, most: int) -> Detections:
    """Drops each box whose intersection over union with a better one of its class is too large. `found` is sorted."""
    found = found[:_MOST_CANDIDATES]
    boxes = found.boxes.astype(np.float64)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    kept: list[int] = []
    is_left = np.ones(len(boxes), bool)
    while len(kept) < most and is_left.any():
        kept.append(best := int(is_left.argmax()))
        is_left[best] = False
        rivals = np.flatnonzero(is_left & (found.classes == found.classes[best]))
        sides = np.minimum(boxes[rivals, 2:], boxes[best, 2:]) - np.maximum(boxes[rivals, :2], boxes[best, :2])
        shared = sides.clip(min=0).prod(axis=1)
        is_left[rivals] = shared <= most_overlap * (areas[rivals] + areas[best] - shared)
    return found[np.array(kept, np.intp)]


def find_outputs(signature: Signature, layout: Layout | None) -> tuple[Family, tuple[str, ...]]:
    """The family, which says how a photo is prepared, and the outputs that it reads."""
    names = tuple(spec.name for spec in signature.outputs)
    named = next((family for family, wanted in _OUTPUT_NAMES.items() if set(wanted) <= set(names)), None)
    if layout is None and named:
        return named, _OUTPUT_NAMES[named]
    if layout is None and len(names) > 1:
        raise _ambiguous(f"the outputs {', '.join(names[:8])}")
    if layout is None or layout.startswith("yolo"):
        return "yolo", names[:1]
    family: Family = "torchvision" if layout == "torchvision" else "detr"
    wanted = _OUTPUT_NAMES[family]
    if named != family and len(names) < len(wanted):
        raise LoadError(f"layout {layout} needs the outputs {', '.join(wanted)}; the model has {', '.join(names)}")
    return family, wanted if named == family else names[: len(wanted)]


class Clues(Struct, frozen=True, kw_only=True):
    """What is known besides a sample's outputs."""

    family: Family
    #: The option of that name.
    layout: Layout | None
    canvas: Size
    #: 0 if no file names the classes.
    label_count: int
    model_type: str


def recognise(sample: Arrays, clues: Clues) -> Reader:
    """`sample` holds the outputs that `find_outputs` named. Raises LoadError unless one layout fits them."""
    names, shapes = tuple(sample), [array.shape for array in sample.values()]
    described = " and ".join(f"{name} {list(array.shape)}" for name, array in sample.items())
    if clues.family == "torchvision":
        fits = shapes[0][-1:] == (4,) and shapes[0][:-1] == shapes[1] == shapes[2]
        reader = Reader("torchvision", names) if fits else None
    elif clues.family == "detr":
        fits = len(shapes[0]) == 3 and shapes[1] == (*shapes[0][:2], 4) and min(shapes[0]) > 0
        reader = _query_reader(names, shapes[0][2], clues, described) if fits else None
    else:
        reader = _table_reader(names, sample[names[0]], clues, described)
    if reader is None or not _is_plausible(reader.read(sample, clues.canvas)):
        if clues.layout is None:
            raise _ambiguous(described)
        raise LoadError(
            f"layout {clues.layout} does not fit {described}: expected decoded boxes, in pixels after suppression, "
            "and whole class numbers and scores from 0 to 1 where that layout has them"
        )
    return reader


def _is_plausible(found: Detections) -> bool:
    scores, classes = found.scores, found.classes
    return bool(np.all((scores >= -_SLACK) & (scores <= 1 + _SLACK) & (classes == np.round(classes))))


def _query_reader(names: tuple[str, ...], width: int, clues: Clues, described: str) -> Reader | None:
    layout = clues.layout
    if layout is None and clues.model_type in _SOFTMAX_TYPES + _SIGMOID_TYPES:
        layout = "detr" if clues.model_type in _SOFTMAX_TYPES else "detr_sigmoid"
    if layout is None:
        raise _ambiguous(f"{described}, since no model_type in config.json says if they need softmax or sigmoid")
    class_count = width - (layout == "detr")
    return Reader(layout, names, class_count, is_relative=True) if class_count else None


def _table_reader(names: tuple[str, ...], array: NDArray[Any], clues: Clues, described: str) -> Reader | None:
    if array.ndim not in (2, 3) or array.shape[:-2] not in ((), (1,)):
        return None
    rows, columns = array.shape[-2:]
    layout = clues.layout or _table_layout(array.shape, clues.canvas)
    if layout is None:
        raise _ambiguous(described)
    if layout in ("yolo_nms", "yolov7_nms"):
        if columns != (6 if layout == "yolo_nms" else 7):
            return None
        # Some exports have this shape too, but give shares of the input, which may be corners or centres and sizes.
        boxes = _read_table(array.reshape(rows, columns), layout).boxes
        return None if 0 < np.abs(boxes).max(initial=0) < 2 else Reader(layout, names)
    others = 4 if layout == "yolov8" else 5
    by_column = (
        rows < columns if clues.label_count + others not in (rows, columns) else rows == clues.label_count + others
    )
    table = array.reshape(rows, columns).T if by_column else array.reshape(rows, columns)
    if table.shape[1] <= others or not len(table):
        return None
    # Candidates cover the whole input, so their centres show the unit. YOLOX's are offsets that need decoding.
    centres = table[:, :2].astype(np.float32)
    is_relative = bool(centres.min() > -0.25 and centres.max() < 1.25)
    if not is_relative and np.quantile(centres, 0.9) < min(clues.canvas) / 4:
        return None
    return Reader(layout, names, table.shape[1] - others, by_column, is_relative)


def _table_layout(shape: tuple[int, ...], canvas: Size) -> Layout | None:
    """YOLOv8 has one candidate for each cell of its grids, and YOLOv5 three."""
    cells = {sum(-(-canvas[0] // step) * -(-canvas[1] // step) for step in strides) for strides in _STRIDES}
    rows, columns = shape[-2:]
    if len(shape) == 2:
        return "yolov7_nms" if columns == 7 else None
    fitting: dict[Layout, bool] = {
        "yolov8": columns in cells,
        "yolov5": rows / 3 in cells,
        # With a row for each cell it is YOLOX, YOLOv6 or a transposed YOLOv8, which cannot be told apart.
        "yolo_nms": columns == 6 and rows not in cells and rows / 3 not in cells,
    }
    layouts = [layout for layout, fits in fitting.items() if fits]
    return layouts[0] if len(layouts) == 1 else None


def _ambiguous(what: str) -> LoadError:
    return LoadError(
        f"object_detector cannot tell the layout of {what}; "
        f"set `layout` under handlerOptions to one of {', '.join(get_args(Layout))}"
    )
