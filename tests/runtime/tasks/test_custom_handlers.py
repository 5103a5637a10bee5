"""A user's handler: how it is loaded, how its files share runs, and whose fault each failure is."""

import math
import sys
import textwrap

import pytest

from edge.core.errors import HANDLER_MISTAKE, BadRequest, LoadError, ModelCrashed
from edge.runtime.model import RunFailure
from tests.support import graphs
from tests.support.handled import Handled

TEMPLATE = """
import json
import numpy as np
from edge.handler import BadInput, Handler

class Mine(Handler):
    def preprocess(self, data):
{preprocess}

    def postprocess(self, outputs):
{postprocess}
"""
FLOATS = "return {'x': np.array(json.loads(data), np.float32)}"


def source(preprocess=FLOATS, postprocess="return outputs['y']"):
    indent = " " * 8
    return TEMPLATE.format(
        preprocess=textwrap.indent(preprocess, indent), postprocess=textwrap.indent(postprocess, indent)
    )


@pytest.fixture
def handled(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def load(text=None, graph=None, files=None, name="handler.py", **settings):
        files = {"handler.py": text or source(), **(files or {})}
        return Handled(tmp_path, graph or graphs.identity(), name, files, **settings)

    return load


def test_files_of_one_shape_share_a_run_and_each_gets_its_own_rows(handled):
    model = handled()
    files = b"[[1, 2]]", b"[[3, 4, 5]]", b"[[6, 7], [8, 9]]", b"[[0, 1, 2]]"
    assert model.post(*files) == [[[1, 2]], [[3, 4, 5]], [[6, 7], [8, 9]], [[0, 1, 2]]]
    assert model.run_shapes() == [(3, 2), (2, 3)]


def test_a_run_holds_no_more_rows_than_the_model_allows(handled):
    model = handled(run_rows=3)
    assert model.post(b"[[1], [2]]", b"[[3]]", b"[[4]]", b"[[5]]") == [[[1], [2]], [[3]], [[4]], [[5]]]
    assert model.run_shapes() == [(3, 1), (2, 1)]


def test_a_model_that_failed_the_probe_runs_files_alone_but_still_takes_batches_of_them(handled):
    model = handled(graph=graphs.cumsum(), run_rows=0)
    assert model.post(b"[[1, 1, 1, 1]]", b"[[2, 2, 2, 2]]") == [[[1] * 4], [[2] * 4]]
    assert model.loaded.batching.size == 32


@pytest.mark.parametrize("size", [0, 5])
def test_batch_size_counts_files(handled, size):
    model = handled(batch_size=size)
    assert model.loaded.batching.size == size
    assert model.post(*[b"[[%d]]" % index for index in range(12)]) == [[[index]] for index in range(12)]


def test_outputs_with_the_wrong_row_count_are_never_split(handled):
    model = handled(graph=graphs.drops_triggered_rows())
    files = b"[[777777, 0, 0, 0]]", b"[[1, 2, 3, 4]]"
    assert model.post(*files) == model.post(*files) == [[], [[1, 2, 3, 4]]]
    assert [shape[0] for shape in model.run_shapes()] == [2, 1, 1, 1, 1]


def test_values_that_the_model_rejects_fail_only_their_file(handled):
    model = handled(source("return {'x': np.array([int(data)])}"), graphs.gather())
    first, bad, last = model.post(b"0", b"99", b"1")
    assert (first, last) == ([[0, 1, 2, 3]], [[4, 5, 6, 7]])
    assert isinstance(bad, BadRequest)


def test_a_reused_buffer_does_not_leak_between_callers(handled):
    reuse = "x = vars(self).setdefault('x', np.zeros((1, 1), np.float32))\nx[:] = float(data)\nreturn {'x': x}"
    assert handled(source(reuse)).post(b"1", b"2") == [[[1]], [[2]]]


def test_underscore_entries_reach_postprocess(handled):
    text = source("return {'x': np.ones((1, 1), np.float32), '_sent': data}", "return outputs['_sent']")
    assert handled(text).post(b"\xff", b"b") == [b"\xff", b"b"]


def test_replies_may_be_text_or_hold_numpy_values(handled):
    assert handled(source(postprocess="return 'é'")).post(b"[[1]]") == ["é"]
    (reply,) = handled(source(postprocess="return {np.int64(3): (outputs['y'][0, 0], np.True_)}")).post(b"[[NaN]]")
    assert math.isnan(reply["3"][0])
    assert reply["3"][1] is True


@pytest.mark.parametrize("step", ["preprocess", "postprocess"])
def test_an_exception_fails_one_file_and_is_shown_only_in_the_log(handled, capsys, step):
    sent = "float(data[2:-2])" if step == "preprocess" else "outputs['y'][0, 0]"
    failing = f"if {sent} == 1: raise BadInput('no ones')\nif {sent} == 2: raise OSError('/secret/path')\n"
    model = handled(source(**{step: failing + (FLOATS if step == "preprocess" else "return outputs['y']")}))
    refused, broken, served, *_ = model.post(b"[[1]]", b"[[2]]", b"[[3]]", *[b"[[2]]"] * 20)
    assert (type(refused), str(refused), served) == (BadRequest, "no ones", [[3]])
    assert isinstance(broken, ModelCrashed)
    assert f"{step} raised OSError" in str(broken)
    assert "secret" not in str(broken)
    assert 1 <= capsys.readouterr().err.count("OSError: /secret/path") < 21


@pytest.mark.parametrize(
    ("returned", "error", "words"),
    [
        ("[1]", ModelCrashed, "expected a dict"),
        ("{}", ModelCrashed, "no input 'x'"),
        ("{'x': np.ones((1, 4), np.float32), 'z': 1}", ModelCrashed, "unknown input 'z'"),
        ("{'x': [[1.0] * 4]}", ModelCrashed, "expected a numpy array"),
        ("{'x': np.ones((1, 4))}", ModelCrashed, "float64; the model takes float32"),
        ("{'x': np.ones(4, np.float32)}", ModelCrashed, "shape [4]; the model takes [-1, 4]"),
        ("{'x': np.ones((1, 3), np.float32)}", BadRequest, "shape [1, 3]; the model takes [-1, 4]"),
    ],
)
def test_tensors_that_do_not_match_never_reach_the_model(handled, returned, error, words):
    model = handled(source(f"return {returned}"), graphs.affine())
    (reply,) = model.post(b"")
    assert isinstance(reply, error)
    assert words in str(reply)
    assert not model.runs


@pytest.mark.parametrize(
    "returned", ["{1}", "{'a': b'x'}", "{(1, 2): 3}", "(loop := [], loop.append(loop))", "'\\ud800'"]
)
def test_a_reply_that_cannot_be_written_is_not_said_to_have_raised(handled, returned):
    (reply,) = handled(source(postprocess=f"return {returned}")).post(b"[[1]]")
    assert isinstance(reply, ModelCrashed)
    assert "cannot be written as" in str(reply)
    assert "raised" not in str(reply)


@pytest.mark.parametrize(
    ("line", "is_mistake"),
    [
        ("jsno.loads(data)", True),
        ("np.aray(data)", True),
        ("data.decode().splt()", True),
        ("self.limit", True),
        ("np.array([1], dtyp=int)", True),
        ("json.loads(data).get('x')", False),
        ("json.loads(data)['x']", False),
        ("{}.get(data).shape", False),
        ("float(data)", False),
    ],
)
def test_only_a_failure_that_no_data_would_avoid_is_called_a_mistake(handled, line, is_mistake):
    (reply,) = handled(source(line)).post(b"[1]")
    assert isinstance(reply, ModelCrashed)
    assert (HANDLER_MISTAKE in str(reply)) == is_mistake


def test_fixed_width_strings_reach_the_model_whole(handled):
    model = handled(source("return {'x': np.array([[data.decode()]])}"), graphs.identity("BYTES"))
    assert model.post(b"ab", "é".encode(), b"") == [[["ab"]], [["é"]], [[""]]]


@pytest.mark.parametrize(
    ("raised", "kind"),
    [
        ("RuntimeError('CUDA failure 700: an illegal memory access was encountered')", "fatal"),
        ("MemoryError()", "out_of_memory"),
    ],
)
def test_a_broken_device_or_a_lack_of_memory_is_left_to_the_front(handled, raised, kind):
    with pytest.raises(RunFailure) as caught:
        handled(source(f"raise {raised}")).post(b"")
    assert caught.value.kind == kind


def test_a_caller_who_sends_the_text_of_a_device_error_does_not_end_the_worker(handled):
    model = handled(source("return {'x': np.array([[float(data)]], np.float32)}"))
    bad, good = model.post(b"CUDA failure 700: an illegal memory access was encountered", b"1")
    assert isinstance(bad, ModelCrashed)
    assert good == [[1]]


def test_a_handler_gets_its_folder_options_and_neighbours_and_leaves_no_cache(handled, tmp_path):
    reply = "return [neighbour_of_handler.WORD, self.context.options['k'], (self.context.folder / 'a.txt').read_text()]"
    files = {"neighbour_of_handler.py": "WORD = 'near'", "a.txt": "file"}
    model = handled("import neighbour_of_handler" + source(postprocess=reply), files=files, handler_options={"k": 3})
    assert model.post(b"[[1]]") == [["near", 3, "file"]]
    assert not list(tmp_path.rglob("__pycache__"))


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("handler.py", "import torch\nfrom ts.torch_handler.base_handler import BaseHandler", "docs/torchserve.md"),
        ("handler.py", "import torch\ndef handle(data, context): ...", "docs/torchserve.md"),
        ("handler.py", "class H:\n  def initialize(self, context): ...", "docs/torchserve.md"),
        ("other.py", "pass", "not in the model's folder"),
        ("handler.py", "from edge.handler import Handler", "found none"),
        ("handler.py", source() + source().replace("Mine", "Other"), "found Mine, Other"),
        ("handler.py", "from edge.handler import Handler\nclass H(Handler): ...", "postprocess"),
        ("handler.py", "def f(:", "SyntaxError"),
        ("handler.py", "\nopen(__file__ + '.gone')", "handler.py, line 2: FileNotFoundError"),
        ("handler.py", "raise SystemExit(3)", "SystemExit"),
    ],
)
def test_a_handler_that_cannot_load_says_why_without_a_path(handled, tmp_path, name, text, words):
    with pytest.raises(LoadError, match=words) as caught:
        handled(text, name=name)
    assert str(tmp_path) not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("image_classifier", "PIL", "vision"), ("text_embedder", "tokenizers", "text")]
)
def test_a_missing_extra_is_named(handled, monkeypatch, name, module, extra):
    for importer in (name, "sentence_config", "tokenization"):
        monkeypatch.delitem(sys.modules, f"edge.runtime.tasks.{importer}", raising=False)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(LoadError, match=rf"edge-infer\[{extra}\]"):
        handled(name=name)
