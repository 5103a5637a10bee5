"""Tiny detectors in each output layout. They really look: each finds the box around the reddest pixels of its input."""

import functools
import io
import struct
import zlib

import numpy as np
from onnx import TensorProto, helper
from PIL import Image

from tests.support.graphs import build, node, value

SIDE = 64
#: The cells of YOLO's three grids at that size.
CELLS = 64 + 16 + 4


def photo(size, box, kind="PNG", orientation=1):
    """Blue with a red box, as a viewer shows it. With orientation 6, the file holds it turned on its side."""
    image, file, exif = Image.new("RGB", size, "blue"), io.BytesIO(), Image.Exif()
    image.paste("red", box)
    exif[0x0112] = orientation
    (image.transpose(Image.Transpose.ROTATE_90) if orientation == 6 else image).save(file, kind, exif=exif)
    return file.getvalue()


def _finder(relative):
    """Nodes from `image` [n, 3, h, w] to `found` [n, 4]: left, top, right and bottom. All zeros if nothing is red."""
    nodes = [
        node("Gather", ["image", "zero"], ["red"], axis=1),
        node("Gather", ["image", "two"], ["blue"], axis=1),
        node("Greater", ["red", "blue"], ["is_red"]),
        node("Cast", ["is_red"], ["mask"], to=TensorProto.FLOAT),
    ]
    for name, axis in (("x", 1), ("y", 2)):
        nodes += [
            node("ReduceMax", ["mask"], [f"{name}_any"], axes=[axis], keepdims=0),
            node("ArgMax", [f"{name}_any"], [f"{name}_first"], axis=1),
            node("Cast", [f"{name}_first"], [f"{name}0"], to=TensorProto.FLOAT),
            node("ReduceSum", [f"{name}_any", "second"], [f"{name}_count"]),
            node("Add", [f"{name}0", f"{name}_count"], [f"{name}1"]),
        ]
    nodes.append(node("Concat", ["x0", "y0", "x1", "y1"], ["pixels" if relative else "found"], axis=1))
    if relative:
        nodes += [
            node("Shape", ["image"], ["shape"]),
            node("Gather", ["shape", "sides"], ["whole"]),
            node("Cast", ["whole"], ["unit"], to=TensorProto.FLOAT),
            node("Div", ["pixels", "unit"], ["found"]),
        ]
    return nodes, {"zero": 0, "two": 2, "second": [1]} | ({"sides": [3, 2, 3, 2]} if relative else {})


_TO_CENTRES = np.array([[0.5, 0, -1, 0], [0, 0.5, 0, -1], [0.5, 0, 1, 0], [0, 0.5, 0, 1]], np.float32)


def _table(rest, rows_with_box, box_at, centres):
    """Nodes that add the found box to some rows of a constant table, giving `table` [n, rows, columns]."""
    weights = np.zeros((4, *rest.shape), np.float32)
    for row in rows_with_box:
        weights[:, row, box_at : box_at + 4] = _TO_CENTRES if centres else np.eye(4)
    nodes = [
        node("MatMul", ["found", "weights"], ["flat"]),
        node("Reshape", ["flat", "rows"], ["placed"]),
        node("Add", ["placed", "rest"], ["table"]),
    ]
    return nodes, {"weights": weights.reshape(4, -1), "rows": [0, *rest.shape], "rest": rest.astype(np.float32)}


def yolo(layout, *, rows=None, by_column=None, relative=False, spread=SIDE, **metadata):
    """Classes 1 at 0.9 and 2 at 0.3 on the box. A grid has class 1 there once more at 0.8, for suppression to drop."""
    if layout in ("yolo_nms", "yolov7_nms"):
        rest = np.zeros((rows or 10, 6 if layout == "yolo_nms" else 7))
        rest[:2, -2:] = [[0.9, 1], [0.3, 2]] if layout == "yolo_nms" else [[1, 0.9], [2, 0.3]]
        table, constants = _table(rest, (0, 1), int(layout == "yolov7_nms"), centres=False)
    else:
        rest = np.zeros((rows or (CELLS if layout == "yolov8" else 3 * CELLS), 7 if layout == "yolov8" else 8))
        rest[3:, :2] = np.linspace(0, 1 if relative else spread, len(rest) - 3)[:, None]
        rest[:3, -3:] = [[0, 0.8, 0], [0.1, 0.9, 0], [0, 0, 0.3]]
        if layout == "yolov5":
            rest[:3, 4], rest[:3, -3:] = 0.9, rest[:3, -3:] / 0.9
        table, constants = _table(rest, (0, 1, 2), 0, centres=True)
    nodes, more = _finder(relative)
    shape, last = ("n", *rest.shape), node("Identity", ["table"], ["output0"])
    if layout == "yolov8" if by_column is None else by_column:
        shape, last = ("n", *rest.shape[::-1]), node("Transpose", ["table"], ["output0"], perm=[0, 2, 1])
    if layout == "yolov7_nms":
        shape, last = ("found", 7), node("Flatten", ["table"], ["output0"], axis=2)
    image = value("image", (1 if layout == "yolov7_nms" else "n", 3, SIDE, SIDE))
    model = build([*nodes, *table, last], [image], [value("output0", shape)], **constants, **more)
    helper.set_model_props(model, metadata)
    return model


def detr(logits, *, mask=False):
    """One query on the box for each row of `logits`."""
    logits = np.array(logits, np.float32)
    nodes, more = _finder(relative=True)
    table, constants = _table(np.zeros((len(logits), 4)), range(len(logits)), 0, centres=True)
    nodes += [
        *table,
        node("Identity", ["table"], ["pred_boxes"]),
        node("MatMul", ["table", "nothing"], ["zeros"]),
        node("Add", ["zeros", "fixed"], ["logits"]),
    ]
    inputs = [value("image", ("n", 3, "h", "w"))] + [value("pixel_mask", ("n", 64, 64), "INT64")] * mask
    outputs = [value("logits", ("n", *logits.shape)), value("pred_boxes", ("n", len(logits), 4))]
    nothing = np.zeros((4, logits.shape[1]), np.float32)
    return build(nodes, inputs, outputs, nothing=nothing, fixed=logits, **constants, **more)


def torchvision():
    """An image with no batch axis, of any size."""
    nodes, constants = _finder(relative=False)
    nodes = [node("Unsqueeze", ["photo", "first"], ["image"]), *nodes, node("Concat", ["found"] * 2, ["boxes"], axis=0)]
    nodes += [node("Identity", ["classes"], ["labels"]), node("Identity", ["odds"], ["scores"])]
    outputs = [value("boxes", ("k", 4)), value("labels", ("k",), "INT64"), value("scores", ("k",))]
    photo_input = value("photo", (3, "h", "w"))
    return build(nodes, [photo_input], outputs, first=[0], classes=[1, 2], odds=[0.9, 0.3], **constants)


def classifier():
    """Its two scores are the mean of red and of blue."""
    nodes = [
        node("ReduceMean", ["image"], ["means"], axes=[2, 3], keepdims=0),
        node("Gather", ["means", "ends"], ["logits"], axis=1),
    ]
    return build(nodes, [value("image", ("n", 3, 32, 32))], [value("logits", ("n", 2))], ends=[0, 2])


@functools.cache
def bomb(side):
    """A valid PNG of that many black pixels each way, in under a megabyte."""
    squeezer, row = zlib.compressobj(1), bytes(1 + (side + 7) // 8)
    pixels = b"".join(squeezer.compress(row) for _ in range(side)) + squeezer.flush()
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0), b"IDAT" + pixels, b"IEND")
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
