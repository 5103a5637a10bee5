"""`object_detector` around real sessions, in each layout."""

import math

import numpy as np
import pytest

from edge.core.errors import BadRequest, LoadError
from edge.runtime.tasks.detector_inputs import Framing
from edge.runtime.tasks.detector_layouts import Detections, suppressed
from tests.support import detectors, graphs
from tests.support.detectors import CELLS, detr, photo, yolo
from tests.support.handled import Handled, RecordingModel

NAMES = {"index_to_name.json": ["cat", "dog", "fox"]}
SMALL = {"preprocessor_config.json": {"size": 64, "max_size": 96}}
SOFTMAX = np.log([[0.01, 0.9, 0.01, 0.08], [0.01, 0.01, 0.3, 0.68]])
SIGMOID = [[-9, math.log(9), math.log(3 / 7)], [-9, -9, -9]]
LAYOUTS = {
    "yolov8": (yolo("yolov8"), {}, {}),
    "yolov8 in shares": (yolo("yolov8", relative=True), {}, {}),
    "yolov8 by row": (yolo("yolov8", by_column=False), {}, {"layout": "yolov8"}),
    "yolov8 stretched": (yolo("yolov8"), {}, {"resize": "stretch"}),
    "yolov5": (yolo("yolov5"), {}, {}),
    "yolo_nms": (yolo("yolo_nms"), {}, {}),
    "yolov7_nms": (yolo("yolov7_nms"), {}, {}),
    "detr": (detr(SOFTMAX, mask=True), SMALL | {"config.json": {"model_type": "detr"}}, {}),
    "deformable detr": (detr(SIGMOID), SMALL | {"config.json": {"model_type": "deformable_detr"}}, {}),
    "torchvision": (detectors.torchvision(), {}, {}),
}


def detector(folder, graph, files=None, **options):
    return Handled(folder, graph, "object_detector", files, handler_options=options, run_rows=0)


def summary(found):
    return [(each["label"], round(each["score"], 4)) for each in found]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_boxes_are_in_the_upright_photo_whatever_its_shape(tmp_path, layout):
    graph, files, options = LAYOUTS[layout]
    handled = detector(tmp_path, graph, NAMES | files, threshold=0.25, **options)
    for size, box in (((128, 64), (80, 8, 120, 40)), ((48, 128), (8, 64, 24, 120)), ((32, 16), (2, 4, 10, 12))):
        for found in handled.post(photo(size, box), photo(size, box, orientation=6)):
            assert summary(found) == [("dog", 0.9), ("fox", 0.3)]
            assert list(found[0]["box"]) == ["xmin", "ymin", "xmax", "ymax"]
            assert list(found[0]["box"].values()) == pytest.approx(box, abs=1)


def test_yolo_gets_a_grey_letterbox_and_values_from_0_to_1(tmp_path):
    handled = detector(tmp_path, yolo("yolov8"))
    handled.post(photo((128, 64), (0, 0, 64, 64)))
    column = handled.runs[0]["image"][0, :, :, 0].T
    assert np.allclose(column[[0, 15, 48, 63]], 114 / 255) and np.allclose(column[[16, 47]], [1, 0, 0])


def test_photos_with_different_thresholds_share_a_run(tmp_path):
    handled = Handled(tmp_path, yolo("yolov8"), "object_detector")
    file = photo((64, 64), (8, 8, 40, 40))
    replies = handled.post(file, b'{"threshold":0.5}\n' + file, b"no photo", b'{"threshold":0.95}\n' + file)
    assert [summary(replies[row]) for row in (0, 1, 3)] == [[("1", 0.9), ("2", 0.3)], [("1", 0.9)], []]
    assert isinstance(replies[2], BadRequest) and handled.run_shapes() == [(3, 3, 64, 64)]


def test_options_bound_the_count_and_the_overlap(tmp_path):
    file = photo((64, 64), (8, 8, 40, 40))
    (found,) = detector(tmp_path, yolo("yolov8"), iouThreshold=1, maxDetections=2).post(file)
    assert summary(found) == [("1", 0.9), ("1", 0.8)]


def test_labels_come_from_the_metadata_of_an_ultralytics_export(tmp_path):
    graph = yolo("yolov8", names="{0: 'a', 1: \"potter's wheel\", 2: 'c'}", task="detect", imgsz="[64, 64]")
    (found,) = detector(tmp_path, graph).post(photo((64, 64), (8, 8, 40, 40)))
    assert found[0]["label"] == "potter's wheel"


def test_a_long_strip_makes_no_large_tensor(tmp_path):
    for graph, files in ((detr(SOFTMAX), {"config.json": {"model_type": "detr"}}), (detectors.torchvision(), {})):
        handled = detector(tmp_path, graph, files)
        assert isinstance(handled.post(photo((1, 60000), (0, 0, 1, 30000)))[0], list)
        assert math.prod(handled.run_shapes()[0]) <= 3 * 2048


@pytest.mark.parametrize(
    ("size", "expected"),
    [((640, 480), (1066, 800)), ((427, 640), (800, 1199)), ((1000, 333), (1333, 444)), ((1334, 666), (1334, 666))],
)
def test_sizes_are_rounded_as_in_transformers(size, expected):
    assert Framing(shortest=800, longest=1333).place(size).size == expected


def test_suppression_agrees_with_onnx_runtime():
    random = np.random.default_rng(0)
    corners = random.uniform(0, 60, (400, 2))
    boxes = np.concatenate([corners, corners + random.uniform(5, 40, (400, 2))], axis=1).astype(np.float32)
    scores, classes = np.linspace(1, 0.1, 400, dtype=np.float32), random.integers(0, 3, 400)
    operator = graphs.node("NonMaxSuppression", ["boxes", "scores", "most", "overlap", "least"], ["kept"])
    inputs = [graphs.value("boxes", (1, 400, 4)), graphs.value("scores", (1, 3, 400))]
    graph = graphs.build(
        [operator], inputs, [graphs.value("kept", ("k", 3), "INT64")], most=[400], overlap=[0.45], least=[0.01]
    )
    by_class = (scores * (classes == np.arange(3)[:, None]))[None]
    expected = sorted(RecordingModel(graph, 0).run({"boxes": boxes[None], "scores": by_class})["kept"][:, 2])
    kept = suppressed(Detections(boxes, scores, classes), 0.45, 400)
    assert 50 < len(expected) < 350 and kept.scores.tolist() == scores[expected].tolist()


@pytest.mark.parametrize(
    ("graph", "files", "options", "message"),
    [
        (yolo("yolov5", rows=CELLS), {}, {}, r"cannot tell the layout of output0 \[1, 84, 8\]; set `layout`"),
        (yolo("yolov8", rows=50), {}, {}, "set `layout` under handlerOptions to one of yolov8, yolov5"),
        (yolo("yolo_nms", rows=CELLS), {}, {}, "set `layout`"),
        (detr(SOFTMAX), SMALL, {}, "softmax or sigmoid; set `layout`"),
        (graphs.cnn(("n", 3, 32, 32)), {}, {}, "set `layout`"),
        (yolo("yolov5", spread=3), {}, {"layout": "yolov5"}, "does not fit .* expected decoded boxes"),
        (yolo("yolo_nms", relative=True), {}, {"layout": "yolo_nms"}, "does not fit .* in pixels"),
        (yolo("yolov7_nms"), {}, {"layout": "yolo_nms"}, "layout yolo_nms does not fit"),
        (yolo("yolov8"), {}, {"layout": "detr"}, "needs the outputs logits, pred_boxes"),
        (yolo("yolov8"), {"index_to_name.json": ["a", "b"]}, {}, "has 2 labels; .* from 0 to 2"),
        (yolo("yolov8", task="pose"), {}, {}, "the task 'pose'"),
        (yolo("yolov8"), {}, {"size": 32}, "size is 32; the model takes 64x64"),
        (detr(SOFTMAX), {"preprocessor_config.json": {"do_center_crop": True}}, {}, "'do_center_crop'"),
        (graphs.affine(), {}, {}, "needs one float or UINT8 input"),
    ],
    ids=range(14),
)
def test_what_could_be_misread_fails_the_load(tmp_path, graph, files, options, message):
    with pytest.raises(LoadError, match=message):
        detector(tmp_path, graph, files, **options)
