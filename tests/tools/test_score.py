"""`edge score` against a real server, and the models that take tables on it."""

import csv
import io
import json
import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from edge.core.errors import StartupError
from edge.tools.client import Client
from edge.tools.score.run import Plan, score
from edge.tools.tune.inputs import _guesses
from tests.support import graphs
from tests.support.model_folders import read, write
from tests.support.server import EDGE, Server, wait_until

NAMES = ["sepal length", "sepal width", "petal length", "petal width"]
FLOWERS = np.random.default_rng(0).uniform(-1, 8, (700, 4)).round(2)
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in FLOWERS.tolist()]
CLASSES = ("setosa", "=versicolor", "virginica")


@pytest.fixture(scope="module")
def iris():
    return graphs.sklearn_classifier(CLASSES)


@pytest.fixture(scope="module")
def store(tmp_path_factory, iris):
    root, (graph, estimator) = tmp_path_factory.mktemp("store"), iris
    label = estimator.predict(FLOWERS[:1])[0]
    for name, model, columns, expected in [
        ("iris", graph, NAMES, label),
        ("wrong", graph, NAMES, "rose"),
        ("short", graph, NAMES[:3], None),
        ("unnamed", graph, [], None),
        ("fixed", graphs.fixed_batch(), NAMES, None),
        ("mean", graphs.mean_over_rows(), NAMES, None),
        ("gather", graphs.gather(), [], None),
    ]:
        graphs.save(model, root / name / "model.onnx")
        write(root / name / "model-config.yaml", json.dumps({"columns": columns}))
        if expected:
            warmup = {"records": RECORDS[:1], "expected": [{"output_label": expected}]}
            write(root / name / "warmup.json", json.dumps(warmup))
    for version, scale in ((1, 2.0), (2, 3.0)):
        nodes = [graphs.node("Mul", ["x", "scale"], ["y"])]
        model = graphs.build(nodes, [graphs.value("x", ("n",))], [graphs.value("y", ("n",))], scale=scale)
        graphs.save(model, root / "split" / str(version) / "model.onnx")
    write(root / "split/model-config.yaml", "defaultVersion: 1\ntraffic: {1: 50, 2: 50}")
    return root


@pytest.fixture(scope="module")
def server(store):
    with Server(store, wait="loaded") as server:
        yield server


@pytest.fixture
def gateway(server):
    """Passes calls on, but first gives each POST the next of its `faults`: a status, or None to hang up."""

    class Gateway(BaseHTTPRequestHandler):
        def do_GET(self):
            body, status = self.rfile.read(int(self.headers.get("Content-Length", 0))), 200
            if body:
                proxy.priorities.append(self.headers["Priority"])
                if (status := next(proxy.faults, 200)) is None:
                    return
            content = b'{"message": "the queue is full"}'
            if status == 200:
                reply = server.client.request(self.command, self.path, content=body)
                status, content = reply.status_code, reply.content
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as proxy:
        proxy.url, proxy.priorities = f"http://127.0.0.1:{proxy.server_port}", []
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy
        proxy.shutdown()


def table(rows=FLOWERS, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["id", *NAMES], *([f"n{n}", *row] for n, row in enumerate(rows))])
    return text.getvalue()


def run(server, folder, content, model="iris", target="out", **options):
    options = {"version": "", "batch_rows": 256, "retry_for_s": 60, "encoding": "", "decimal": ""} | options
    options.setdefault("sparse", False)
    score(Client(60, server.url), Plan(model, write(folder / "in", content), folder / target, **options))
    return (folder / target).read_bytes().decode()


def cells(text, delimiter=","):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


def test_the_answers_stand_beside_the_rows_and_equal_those_of_the_estimator(server, iris, tmp_path):
    _, estimator = iris
    header, *rows = cells(run(server, tmp_path, table()))
    assert header == ["id", *NAMES, "output_label", *(f"output_probability_{name}" for name in estimator.classes_)]
    assert [row[:5] for row in rows] == cells(table())[1:]
    assert [row[5] for row in rows] == [label.replace("=", "'=") for label in estimator.predict(FLOWERS)]
    scores = np.array([row[6:] for row in rows], float)
    np.testing.assert_allclose(scores, estimator.predict_proba(FLOWERS), atol=1e-5)

    posted = cells(server.client.post("/predictions/iris", content=table()).text)
    assert posted[0] == header[5:]
    np.testing.assert_allclose(np.array([row[1:] for row in posted[1:]], float), scores, atol=1e-6)


def test_a_spreadsheets_file_comes_back_in_its_own_style(server, tmp_path):
    text = 'y_0;a"b;' + ";".join(NAMES) + '\r\n\r\n;;;;;\r\nü;"two\nlines";1,5;-2;;4\r\n'
    wanted = '\ufeffy_0;"a""b";' + ";".join(NAMES) + ';y_0_2;y_1;y_2;y_3\r\nü;"two\nlines";1,5;-2;;4;4,0;-3,0;;9,0\r\n'
    assert (
        run(server, tmp_path, "\ufeff" + text + text.partition("\n")[2], "fixed") == wanted + wanted.partition("\n")[2]
    )
    for encoding in ("cp1252", "utf-16"):
        assert run(server, tmp_path, text.encode(encoding), "fixed", encoding=encoding) == wanted
        with pytest.raises(StartupError, match="--encoding"):
            run(server, tmp_path, text.encode(encoding), "fixed")


def test_a_formula_stays_text_and_a_negative_number_a_number(server, tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(1)", " =1", "\t=1", "\r=1", "-1e5*cmd|x", "\uff1d1"]
    harmless = ["-1", "-1.5e-3", "+7", "-0,5", "-5%", "-", "a=b", " x"]
    text = io.StringIO()
    csv.writer(text).writerows([["=note", "x"], *([cell, 1] for cell in formulas + harmless)])
    notes = [row[0] for row in cells(run(server, tmp_path, text.getvalue(), "gather"))]
    assert notes == ["'=note", *(f"'{cell}" for cell in formulas), *harmless]


def test_ndjson_keeps_each_line_and_gains_a_key(server, iris, tmp_path):
    records = [record | {"id": 2**70, "prediction": "old"} for record in RECORDS]
    lines = run(server, tmp_path, "\ufeff" + "\r\n\r\n".join(map(json.dumps, records))).splitlines()
    written = [json.loads(line) for line in lines]
    assert [line.pop("prediction_2")["output_label"] for line in written] == list(iris[1].predict(FLOWERS))
    assert written == records


def test_one_version_answers_every_row_under_a_traffic_split(server, tmp_path):
    assert {server.client.post("/predictions/split", json=[1]).text for _ in range(40)} == {"[2.0]", "[3.0]"}
    for version, answer in (("", "2.0"), ("2", "3.0")):
        rows = cells(run(server, tmp_path, "x\n" + "1\n" * 40, "split", batch_rows=1, version=version))
        assert rows[1:] == [["1", answer]] * 40


def test_a_column_must_be_in_some_line_of_the_file_unless_it_is_sparse(server, tmp_path):
    lines = (json.dumps(dict.fromkeys(NAMES[1:], 1)) + "\n") * 3
    with pytest.raises(StartupError, match=r"no record has 'sepal length'.*--sparse"):
        run(server, tmp_path, lines, "fixed")
    sparse = run(server, tmp_path, lines, "fixed", sparse=True)
    assert "[NaN," in sparse and run(server, tmp_path, lines + json.dumps(RECORDS[0]), "fixed").startswith(sparse)


@pytest.mark.parametrize(
    ("model", "content", "words"),
    [
        ("iris", table() + "last,1,2,x,4", "row 702, column 'petal length': expected a number, found 'x'"),
        ("iris", table([[1.234, 1, 1, 1]], ";"), "--decimal point"),
        ("iris", table([]), "has no rows"),
        ("iris", json.dumps(RECORDS), "one record a line"),
        ("gather", '{"x": 1}\n\n' * 300 + '{"x": 1.5}', "row 601, column 'x'"),
        ("gather", '{"x": 1}\n{"x": 1} {"x": 2}', "several objects"),
        ("gather", '{"x": 1}\n{"x":\n2}', "row 2 is not one whole JSON object"),
        ("gather", "x\n" + "1\n" * 300 + "10\n1\n", "row 302: the server answered 400"),
        ("mean", table(), "not give one answer for each row"),
        ("unnamed", table(), "name its columns with `columns`"),
        ("absent", table(), "answered 404"),
    ],
    ids=lambda value: value[:20],
)
def test_a_failure_names_its_cause_and_leaves_the_old_output(server, tmp_path, model, content, words):
    write(tmp_path / "out", "old")
    with pytest.raises(StartupError, match=words):
        run(server, tmp_path, content, model)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"in": content.encode(), "out": b"old"}


def test_the_input_is_never_the_output(server, tmp_path):
    write(tmp_path / "in", table())
    (tmp_path / "link").symlink_to("in")
    os.link(tmp_path / "in", tmp_path / "twin")
    for target in ("in", "link", "twin"):
        with pytest.raises(StartupError, match="is the input"):
            run(server, tmp_path, table(), target=target)
    assert (tmp_path / "in").read_bytes() == table().encode()


def test_the_output_is_as_private_as_the_input(server, tmp_path):
    write(tmp_path / "in", "").chmod(0o600)
    run(server, tmp_path, table(FLOWERS[:1]))
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600


def test_it_asks_at_low_priority_and_rides_out_a_busy_or_absent_server(server, gateway, tmp_path):
    gateway.faults = iter([503, 503, 200, None, None, 413])
    rows, undisturbed = (cells(run(each, tmp_path, table())) for each in (gateway, server))
    assert [row[:6] for row in rows] == [row[:6] for row in undisturbed]
    assert (next(gateway.faults, "used"), set(gateway.priorities)) == ("used", {"u=7"})
    gateway.faults = iter([503])
    with pytest.raises(StartupError, match=r"--retry-for.*the queue is full"):
        run(gateway, tmp_path, table(), retry_for_s=0)


def test_a_command_that_is_ended_halfway_leaves_nothing(gateway, tmp_path):
    gateway.faults = iter([200, *[503] * 10_000])
    source = write(tmp_path / "in", table())
    with subprocess.Popen([*EDGE, "score", "iris", source, tmp_path / "out", "--url", gateway.url]) as process:
        wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob(".out.*.partial")), "the first rows")
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, list(tmp_path.iterdir())) == (130, [source])


def test_known_answers_and_columns_are_checked_at_load(server, store):
    assert [server.is_ready(name) for name in ("iris", "wrong", "short")] == [True, False, False]
    assert "rose" in server.wait_for_log("warmup.json: output 'output_label'.*")[0]
    assert "columns has 3 names, but input 'X' has shape [-1, 4]" in server.log
    call = next(_guesses(read(store / "iris")[0], ()))
    assert (call.path, json.loads(call.body)) == ("/predictions/iris", RECORDS[:1])
