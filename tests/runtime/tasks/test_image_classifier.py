"""The built-in image classifier, on real image files."""

import base64
import io
import json
import random

import numpy as np
import pytest
from PIL import Image

from edge.core.errors import BadRequest, LoadError
from edge.core.tensors import TensorSpec
from edge.runtime.tasks.classes import read_labels
from edge.runtime.tasks.sidecars import Sidecars
from tests.support import graphs
from tests.support.graphs import node, value
from tests.support.handled import Handled

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
CLIP_MEAN, CLIP_STD = np.array([0.48145466, 0.4578275, 0.40821073]), np.array([0.26862954, 0.26130258, 0.27577711])
UNSCALED = {"preprocessor_config.json": {"size": 8, "do_rescale": False, "do_normalize": False}}


def channel_means(shape=("n", 3, "h", "w"), axes=(2, 3), datatype="FP32", last="Identity"):
    """Class 0, 1 or 2 for an image that is mostly red, green or blue."""
    nodes = [
        node("Cast", ["x"], ["floats"], to=graphs.ELEMENT_TYPES["FP32"]),
        node("ReduceMean", ["floats"], ["means"], axes=axes, keepdims=0),
        node(last, ["means"], ["y"]),
    ]
    return graphs.build(nodes, [value("x", shape, datatype)], [value("y", ["n", 3])])


def encoded(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def photo(width=413, height=300):
    return Image.fromarray(np.random.default_rng(1).integers(0, 256, (height, width, 3), np.uint8))


def plain(colour, mode="RGB"):
    return Image.new(mode, (40, 30), colour)


@pytest.fixture
def classifier(tmp_path):
    def load(files=None, graph=None, **options):
        return Handled(tmp_path, graph or channel_means(), "image_classifier", files, handler_options=options)

    return load


def seen(model, file):
    """What the graph is given, channels last."""
    (reply,) = model.post(file)
    assert isinstance(reply, dict), reply
    return model.runs[-1]["x"][0].transpose(1, 2, 0)


@pytest.mark.parametrize(
    ("config", "resized", "resample", "box", "mean", "std"),
    [
        (None, (352, 256), 2, (64, 16, 288, 240), MEAN, STD),
        (
            {"crop_pct": 0.875, "size": 224, "resample": 3, "image_mean": list(MEAN), "image_std": list(STD)},
            (352, 256), 3, (64, 16, 288, 240), MEAN, STD,
        ),
        ({"size": 96, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}, (96, 96), 2, (0, 0, 96, 96), 0.5, 0.5),
        (
            {"size": {"shortest_edge": 101}, "crop_size": {"height": 64, "width": 80}, "resample": 1},
            (139, 101), 1, (29, 18, 109, 82), 0, 1,
        ),
        (
            {"feature_extractor_type": "CLIPFeatureExtractor", "size": 64, "crop_size": 64},
            (88, 64), 3, (12, 0, 76, 64), CLIP_MEAN, CLIP_STD,
        ),
        ({"do_resize": False, "crop_size": 400}, (413, 300), 2, (6, -50, 406, 350), 0, 1),
    ],
)  # fmt: skip
def test_pixels_match_a_whole_resize_then_crop(classifier, config, resized, resample, box, mean, std):
    model = classifier({"preprocessor_config.json": config} if config else None)
    expected = np.asarray(photo().resize(resized, resample).crop(box))
    levels = (seen(model, encoded(photo())) * std + mean) * 255
    assert np.abs(levels - expected).max() < 1.01
    assert np.abs(levels - expected).mean() < 0.01


def test_the_reply_is_the_top_five_probabilities_in_order(classifier):
    model = classifier(graph=graphs.cnn(classes=9))
    (reply,) = model.post(encoded(photo()))
    logits = model.model.run(model.runs[0])["y"][0]
    probabilities = np.exp(logits) / np.exp(logits).sum()
    assert list(reply) == [str(index) for index in np.argsort(-logits)[:5]]
    assert list(reply.values()) == pytest.approx(sorted(probabilities, reverse=True)[:5], rel=1e-5)


def test_a_graph_that_ends_in_softmax_gets_no_second_one(classifier):
    (once,), (also_once,) = (
        classifier(graph=channel_means(last=last)).post(encoded(plain("red"))) for last in ("Identity", "Softmax")
    )
    assert also_once == pytest.approx(once, rel=1e-5)


@pytest.mark.parametrize(
    "files",
    [
        {"index_to_name.json": {"0": "red", "1": "green", "2": "blue"}, "config.json": {"id2label": {"0": "no"}}},
        {"index_to_name.json": {"0": ["n0", "red"], "1": ["n1", "green"], "2": ["n2", "blue"]}},
        {"index_to_name.json": {"object_type_names": ["red", "green", "blue"]}},
        {"index_to_name.json": ["red", "green", "blue"]},
        {"config.json": {"id2label": {"0": "red", "1": "green", "2": "blue"}}},
        {"config.json": {"label_names": ["red", "green", "blue"]}},
        {"config.json": {"label_names": {"2": "blue", "0": "red", "1": "green"}}},
    ],
)
def test_labels_come_from_the_files_beside_the_model(classifier, files):
    model = classifier(files, topK=1)
    replies = model.post(encoded(plain("blue")), encoded(plain("red"), "JPEG"))
    assert [list(reply) for reply in replies] == [["blue"], ["red"]]
    assert model.run_shapes() == [(2, 3, 224, 224)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", ["index_to_name.json", "config.json"])
def test_labels_are_read_as_any_editor_saves_them(classifier, name, encoding):
    table = {"0": "rouge", "1": "vert", "2": "bleu é"}
    text = json.dumps({"id2label": table} if name == "config.json" else table, indent=2, ensure_ascii=False)
    model = classifier({name: f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding)}, topK=1)
    assert list(model.post(encoded(plain("blue")))[0]) == ["bleu é"]


@pytest.mark.parametrize(
    ("lines", "labels"),
    [
        (["", "red", "", "green ", "blue", ""], ["red", "green", "blue"]),
        (["red", "", "blue", ""], ["red", "1", "blue"]),
        (["background", "red", "green", "blue"], None),
        (["red", "green"], None),
    ],
)
def test_the_lines_of_a_label_file_never_shift_the_labels(tmp_path, lines, labels):
    arguments = Sidecars([tmp_path]), TensorSpec("y", "FP32", (-1, 3), classes=tuple(lines)), 3
    if labels:
        assert read_labels(*arguments) == labels
    else:
        with pytest.raises(LoadError, match=f"has {len(lines)} labels; expected one for each of 3 classes"):
            read_labels(*arguments)


MOBILEVIT = {"feature_extractor_type": "MobileViTFeatureExtractor", "size": 36, "crop_size": 32}
EFFICIENTNET = {"size": 32, "include_top": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@pytest.mark.parametrize(
    ("config", "means"),
    [
        (MOBILEVIT | {"do_flip_channels": True}, [0, 0, 1]),
        (MOBILEVIT | {"do_flip_channel_order": True}, [0, 0, 1]),
        ({"size": 32, "do_flip_channels": True}, [0, 0, 1]),
        (EFFICIENTNET | {"image_processor_type": "EfficientNetImageProcessor"}, [2, -2, -2]),
        (EFFICIENTNET, [2, -2, -2]),
    ],
)
def test_a_red_image_reaches_the_graph_as_it_did_in_training(classifier, config, means):
    pixels = seen(classifier({"preprocessor_config.json": config}), encoded(plain("red")))
    assert pixels.mean(axis=(0, 1)) == pytest.approx(means, abs=1e-5)


def test_a_timm_graph_of_the_test_size_gets_the_test_crop(classifier):
    sizes = {"input_size": [3, 16, 16], "crop_pct": 0.5, "test_input_size": [3, 30, 30], "test_crop_pct": 1.0}
    files = {"config.json": {"pretrained_cfg": sizes | {"mean": [0], "std": [1]}}}
    pixels = seen(classifier(files, channel_means(("n", 3, 30, 30))), encoded(photo(30, 30)))
    assert np.abs(pixels * 255 - np.asarray(photo(30, 30))).max() < 0.01


def constant_scores(logits, last):
    nodes = [
        node("ReduceMean", ["x"], ["mean"], axes=(1, 2, 3), keepdims=1),
        node("Flatten", ["mean"], ["column"]),
        node("Mul", ["column", "zero"], ["zeros"]),
        node("Add", ["zeros", "logits"], ["raw"]),
        node(last, ["raw"], ["scores"]),
        node("Identity", ["scores"], ["y"]),
    ]
    inputs, outputs = [value("x", ("n", 3, 8, 8))], [value("y", ["n", len(logits)])]
    return graphs.build(nodes, inputs, outputs, zero=0.0, logits=np.array(logits, np.float32))


@pytest.mark.parametrize(
    ("problem_type", "logits", "last", "scores"),
    [
        ("multi_label_classification", [5, 5, -5], "Identity", [0.993, 0.993, 0.007]),
        ("multi_label_classification", [5, 5, -5], "Sigmoid", [0.993, 0.993, 0.007]),
        ("multi_label_classification", [1, 0, 0], "Identity", [0.731, 0.5, 0.5]),
        ("single_label_classification", [5, 5, -5], "Identity", [0.5, 0.5, 0]),
        (None, [5, 5, -5], "Sigmoid", [0.993, 0.993, 0.007]),
        (None, [5], "Identity", [0.993]),
        ("regression", [5, 4, -5], "Identity", [5, 4, -5]),
    ],
)
def test_scores_follow_the_problem_type_and_are_never_squashed_twice(classifier, problem_type, logits, last, scores):
    config = {"problem_type": problem_type, "id2label": dict(enumerate("abc"[: len(logits)]))}
    (reply,) = classifier({"config.json": config}, constant_scores(logits, last)).post(encoded(plain("red")))
    assert reply == pytest.approx(dict(zip("abc", scores, strict=False)), abs=5e-4)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"image_processor_type": "PerceiverImageProcessor"}, "PerceiverImageProcessor"),
        ({"auto_map": {"AutoImageProcessor": "own.Processor"}}, "auto_map"),
        ({"image_processor_type": "ViTImageProcessor", "do_sharpen": True}, "do_sharpen"),
        ({"do_pad": True, "pad_size": {"height": 64, "width": 64}}, "pad_size"),
        ({"size": {"shortest_edge": 32, "longest_edge": 40}, "crop_size": 32}, "longest_edge"),
        ({"mean": [0.5] * 3}, "'mean'"),
        ({"image_mean": 0, "image_std": 0}, "zero"),
        (MOBILEVIT | {"do_flip_channels": False}, "do_flip_channels"),
    ],
)
def test_a_step_that_cannot_be_applied_fails_the_load_by_name(classifier, keys, named):
    with pytest.raises(LoadError, match=f"preprocessor_config.json.*{named}"):
        classifier({"preprocessor_config.json": {"size": 32} | keys})


def test_repeated_labels_do_not_collide(classifier):
    (reply,) = classifier({"index_to_name.json": {"0": "crane", "1": "crane", "2": "crane (0)"}}).post(encoded(photo()))
    assert len(reply) == 3
    assert "crane (1)" in reply
    assert sum(reply.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (encoded(plain(90, "L"), "JPEG"), (90, 90, 90)),
        (encoded(plain(90 * 257, "I;16")), (90, 90, 90)),
        (encoded(plain((255, 0, 255, 0), "CMYK"), "JPEG"), (0, 255, 0)),
        (encoded(plain((9, 9, 9, 0), "RGBA")), (255, 255, 255)),
        (encoded(plain((0, 128), "LA")), (127, 127, 127)),
        (encoded(plain(0, "P"), transparency=0), (255, 255, 255)),
        (encoded(plain("red").quantize(), "GIF"), (255, 0, 0)),
        (encoded(plain("blue"), "WEBP"), (0, 0, 255)),
        (encoded(plain("blue"), "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff"), (0, 0, 255)),
        (base64.encodebytes(encoded(plain("blue"))), (0, 0, 255)),
    ],
    ids=["grey", "16-bit", "cmyk", "clear", "half-clear", "clear-palette", "gif", "webp", "bad-exif", "base64"],
)
def test_every_kind_of_photo_is_seen_in_its_colour(classifier, file, colour):
    assert np.abs(seen(classifier(UNSCALED), file) - colour).max() <= 3


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_taken_sideways_is_turned_upright(classifier, file_format):
    upright = Image.new("RGB", (32, 64), "black")
    upright.paste("white", (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = seen(classifier(UNSCALED), encoded(upright.rotate(90, expand=True), file_format, exif=exif))
    assert pixels[:3].min() > 240
    assert pixels[5:].max() < 15


def test_a_file_that_is_no_image_fails_only_its_caller(classifier):
    good = encoded(photo(), "JPEG")
    *bad, served = classifier().post(b"", b"hello!", good[:2000], encoded(photo(), "EPS"), good)
    assert [type(reply) for reply in bad] == [BadRequest] * 4
    assert isinstance(served, dict)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_damaged_files_are_answered_or_refused(classifier, file_format):
    chance, files = random.Random(0), []
    for _ in range(40):
        file = bytearray(encoded(photo(24, 16), file_format))
        for _ in range(3):
            file[chance.randrange(150)] = chance.randrange(256)
        files.append(bytes(file))
    assert {type(reply) for reply in classifier(UNSCALED, maxPixels=100_000).post(*files)} <= {dict, BadRequest}


@pytest.mark.parametrize("side", [9000, 14000])
def test_a_small_file_with_a_huge_image_is_refused(classifier, side):
    (reply,) = classifier().post(encoded(Image.new("1", (side, side))))
    assert isinstance(reply, BadRequest)
    assert "the limit is 64000000" in str(reply)


def test_a_thin_strip_is_not_blown_up(classifier):
    assert seen(classifier(), encoded(Image.new("L", (1, 400_000)))).shape == (224, 224, 3)


def test_a_channels_last_byte_model_gets_raw_pixels_of_its_own_size(classifier):
    model = classifier(graph=channel_means((1, 32, 48, 3), (1, 2), "UINT8"))
    assert next(iter(model.post(encoded(plain((1, 200, 3))))[0])) == "1"
    assert np.array_equal(model.runs[0]["x"], np.broadcast_to([1, 200, 3], (1, 32, 48, 3)))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"graph": graphs.affine()}, "needs one float or UINT8 input"),
        ({"graph": graphs.identity(shape=("n", 3, 8, 8))}, "one score for each"),
        ({"graph": graphs.cnn(kernel=9), "files": UNSCALED}, "could not answer a sample"),
        ({"graph": channel_means(("n", 3, 9, 9)), "files": UNSCALED}, r"the model takes \(9, 9\)"),
        ({"files": {"index_to_name.json": {"0": "a", "1": "b"}}}, "has 2 labels"),
        ({"files": {"index_to_name.json": "{"}}, "index_to_name.json"),
        ({"files": {"preprocessor_config.json": {"size": "big"}}}, r"preprocessor_config.json.*\$.size"),
        ({"files": {"index_to_name.json": '["é", "b", "c"]'.encode("cp1252")}}, "save the file as UTF-8"),
        ({"files": {"index_to_name.json": {"1": "a", "2": "b", "3": "c"}}}, "none for class 0"),
        ({"files": {"Index_To_Name.JSON": "{}"}}, "'Index_To_Name.JSON' is not read.*index_to_name.json"),
        ({"files": {"index_to_name.json.txt": "{}"}}, "'index_to_name.json.txt' is not read"),
        ({"files": {"config.json": {"pretrained_cfg": {"crop_mode": "border"}}}}, "crop_mode"),
        ({"files": {"config.json": {"problem_type": "ranking"}}}, "problem_type"),
        ({"graph": constant_scores([5], "Identity")}, "one that has a label"),
        ({"top_k": 3}, "takes topK, maxPixels"),
    ],
)
def test_a_model_that_cannot_classify_fails_at_load(classifier, arguments, words):
    with pytest.raises(LoadError, match=words):
        classifier(**arguments)
