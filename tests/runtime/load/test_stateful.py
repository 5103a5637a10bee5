import re

import pytest

from edge.core.errors import LoadError
from edge.runtime.load.declared import served_signature
from edge.runtime.load.graph import read_graph
from tests.support import graphs, recurrent
from tests.support.model_folders import read, write


def graph_of(root, model, config):
    path = graphs.save(model, root / "model.onnx")
    write(root / "model-config.yaml", config)
    (spec,) = read(root)
    graph = read_graph(path, spec)
    served_signature(graph, spec)
    return graph


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("state: {h: hn}", "has shape [2, -1, 4], so say which axis is its batch's: 'batchAxis: {h: 1}'"),
        ("state: {hn: h}", "state: input 'hn' is not in the model, whose inputs are 'x', 'h', 'rate'"),
        ("state: {h: y}", "cannot be fed from output 'y'"),
        ("batchAxis: {g: 1}", "batchAxis: 'g' is not in the model"),
        ("batchAxis: {h: 2}", "has the fixed size 4 on axis 2"),
        ("batchAxis: {h: 3}", "so no axis 3"),
        ("state: {h: hn}\nhandler: text_embedder", "state cannot be combined with handler"),
    ],
)
def test_settings_that_do_not_fit_the_graph_are_refused_with_the_cause(tmp_path, config, message):
    with pytest.raises(LoadError, match=re.escape(message)):
        graph_of(tmp_path, recurrent.voice_like(), config)


def test_rows_are_followed_along_the_axis_that_is_given(tmp_path):
    assert graph_of(tmp_path, recurrent.voice_like(), "state: {h: hn}\nbatchAxis: {hn: 1}").row_mixing == ""
    centred = recurrent.parse("""
    centred (float[2, n, 4] h) => (float[2, n, 4] hn) { mean = ReduceMean<axes = [1]>(h) hn = Sub(h, mean) }""")
    assert "works across the rows" in graph_of(tmp_path, centred, "batchAxis: {h: 1, hn: 1}").row_mixing
