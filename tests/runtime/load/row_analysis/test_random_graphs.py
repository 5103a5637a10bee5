"""No random graph that the analysis passes answers differently in a batch than alone."""

from collections import Counter
from random import Random

import numpy as np
import onnx

from edge.runtime.load.graph import read_graph
from tests.support import graphs
from tests.support.random_graphs import awkward_rows, random_graph, session_of

SEEDS = range(1000)


def answer(session, x):
    try:
        return session.run(None, {"x": x})[0]
    except Exception:
        return None


def differences(model, row_shape, shape, seed):
    """For each batch that runs, whether a request's part of it differs from its answer alone. Checks `shape` too."""
    random, session = Random(seed), session_of(model)
    for counts in ([1, 1], [1, 1, 1], [2, 1], [1, 3, 2], [1] * 5):
        requests = [awkward_rows(random, count, row_shape) for count in counts]
        if (together := answer(session, np.concatenate(requests))) is None:
            continue
        assert shape is None or [a for a, b in zip(shape, together.shape, strict=True) if a not in (-1, b)] == [], seed
        parts = np.split(together, np.cumsum(counts[:-1])) if together.shape[:1] == (sum(counts),) else [None] * 9
        yield not all(agree(part, answer(session, x)) for part, x in zip(parts, requests, strict=False))


def agree(part, alone):
    if part is None or alone is None or part.shape != alone.shape:
        return False
    return np.allclose(part, alone, rtol=1e-3, atol=1e-3, equal_nan=True)


def judge(seed, folder):
    """Whether the analysis passes the graph, and whether it mixed rows. The probe is left out: it only refuses more."""
    model, row_shape = random_graph(seed)
    graph = read_graph(graphs.save(model, folder / "model.onnx"))
    model = onnx.load_from_string(graph.rewritten) if graph.rewritten else model
    found = list(differences(model, row_shape, graph.signature.outputs[0].shape, seed))
    return not graph.row_mixing, any(found) if found else None


def test_no_graph_that_is_proved_answers_differently_in_a_batch(tmp_path):
    verdicts = {seed: judge(seed, tmp_path) for seed in SEEDS}
    assert [seed for seed, (proved, mixed) in verdicts.items() if proved and mixed] == []
    counts = Counter(verdicts.values())
    # Both kinds of graph are common, so neither refusing all nor passing all would do.
    assert counts[True, False] > len(SEEDS) / 4 and counts[False, True] > len(SEEDS) / 4, counts
