"""The built-in image classifier, on real image files."""

import base64
import io
import random

import numpy as np
import pytest
from PIL import Image

from edge.errors import BadRequest, LoadError
from tests.support import graphs
from tests.support.graphs import node, value
from tests.support.handled import Handled

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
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
            (88, 64), 2, (12, 0, 76, 64), 0, 1,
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
        {"config.json": {"id2label": {"0": "red", "1": "green", "2": "blue"}}},
    ],
)
def test_labels_come_from_the_files_beside_the_model(classifier, files):
    model = classifier(files, topK=1)
    replies = model.post(encoded(plain("blue")), encoded(plain("red"), "JPEG"))
    assert [list(reply) for reply in replies] == [["blue"], ["red"]]
    assert model.run_shapes() == [(2, 3, 224, 224)]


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
        ({"top_k": 3}, "takes topK, maxPixels"),
    ],
)
def test_a_model_that_cannot_classify_fails_at_load(classifier, arguments, words):
    with pytest.raises(LoadError, match=words):
        classifier(**arguments)
