"""Tables on /predictions: their forms, names, missing values, and CSV as spreadsheets save it."""

import csv
import io
import json
import math
import re
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.core.call import Call
from edge.core.errors import BadRequest, EdgeError, TooLarge
from edge.core.inference import BACKGROUND, Batching, ModelFacts
from edge.core.spec import ModelSpec
from edge.core.tensors import Signature, TensorSpec, from_array, to_array
from edge.wire.predictions import PredictionsEndpoint, decode_body
from edge.wire.tables.bodies import encode_table
from edge.wire.torchserve import Form

CHURN = Signature(
    (
        TensorSpec("Monthly_Charges", "FP64", (-1, 1)),
        TensorSpec("plan", "BYTES", (-1, 1)),
        TensorSpec("_2nd_line", "INT64", (-1,)),
    ),
    (TensorSpec("label", "BYTES", (-1,)), TensorSpec("p", "FP32", (-1, 2), classes=("no", "yes"))),
)
MATRIX = Signature((TensorSpec("X", "FP32", (-1, 3)),), ())
NAMES = ("age", "is new", "spend")
RECORDS = [
    {"id": 7, "Monthly Charges": 1234.5, "plan": "bäsic", "2nd line": 0},
    {"2nd line": -3, "plan": "pro", "Monthly Charges": -0.25, "id": {"nested": [8]}},
]
CLEAN = "id,Monthly Charges,plan,2nd line\n7,1234.5,bäsic,0\n8,-0.25,pro,-3\n"
VALUES = {"Monthly_Charges": [[1234.5], [-0.25]], "plan": [["bäsic".encode()], [b"pro"]], "_2nd_line": [0, -3]}


def decode(body, content_type="", signature=CHURN, columns=(), query=b""):
    body = body if isinstance(body, bytes) else (body if isinstance(body, str) else json.dumps(body)).encode()
    tensors, form = decode_body(body, content_type, signature, None, query, columns)
    return {tensor.name: to_array(tensor).tolist() for tensor in tensors}, form


def charges(*cells, delimiter=";", content_type="text/csv"):
    rows = [["Monthly Charges", "plan", "2nd line"], *([cell, "a", "1"] for cell in cells)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return [row[0] for row in decode(text.getvalue(), content_type)[0]["Monthly_Charges"]]


def reply(form, labels=("no", "yes"), scores=((0.75, 0.25), (-0.5, math.nan))):
    outputs = [from_array("label", "BYTES", np.array(labels, object)), from_array("p", "FP32", np.float32(scores))]
    made = encode_table(outputs, ModelFacts(CHURN, "", Batching(32, "")), form)
    return b"".join(made.chunks if made.pieces is None else made.pieces).decode()


@pytest.mark.parametrize(
    ("body", "form"),
    [
        (RECORDS, Form(True, 2, table="list")),
        ("\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)), Form(True, 2, table="lines")),
        ({"instances": RECORDS}, Form(True, 2)),
        (CLEAN, Form(True, 2, table="csv")),
    ],
)
def test_every_form_takes_training_names_and_extra_columns(body, form):
    assert decode(body) == (VALUES, form)


def test_one_record_alone_keeps_the_plain_reply():
    assert decode(RECORDS[0]) == ({name: rows[:1] for name, rows in VALUES.items()}, Form(True, one_row=True))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\n" + CLEAN.replace("\n", "\n\n  \n") + ",,,\n\n,,,\n",
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace(".", ","),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", ").replace("pro", '"pro"'),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("Monthly Charges", '"Monthly\nCharges"'),
        'The 5" range\n' + CLEAN,
        "Churn; by plan,,,\nexported today\n\n" + CLEAN,
        CLEAN.replace("7,", '"line\r\nbreak, and ""quotes""",'),
        CLEAN.replace("1234.5", "+1.2345E+03").replace("-0.25", " \u2212.25 ").replace("-3", "-003.0"),
        CLEAN.replace("1234.5", '"1234,5"').replace("-0.25", '"-0,25"').replace(",0\n", ",FALSE\n"),
    ],
)
def test_csv_as_people_save_it_gives_the_same_values(text):
    assert decode(text)[0] == VALUES


@pytest.mark.parametrize("gap", [",,", " , ,", '"","",""'])
def test_a_row_that_may_be_all_missing_never_shifts_the_answers_below_it(gap):
    with pytest.raises(BadRequest, match="row 3 has only empty cells"):
        decode(f"age,is new,spend\n1,2,3\n{gap}\n\n,,\n4,5,6\n", "", MATRIX, NAMES)
    rows = decode("age,is new,spend\n1,2,3\nNA,,\n4,5,6\n", "", MATRIX, NAMES)[0]["X"]
    np.testing.assert_equal(rows, [[1, 2, 3], [math.nan] * 3, [4, 5, 6]])


def test_a_blank_line_in_a_single_column_may_be_a_missing_value():
    single = Signature((TensorSpec("age", "FP32", (-1,)),), ())
    with pytest.raises(BadRequest, match="row 3 has only empty cells"):
        decode("age\n1\n\n2\n", "text/csv", single)
    np.testing.assert_equal(decode('age\n1\n""\n2\n\n', "text/csv", single)[0]["age"], [1, math.nan, 2])


def test_csv_may_be_a_file_in_a_form():
    body = f'--b\r\nContent-Disposition: form-data; name="data"; filename="a.csv"\r\n\r\n{CLEAN}\r\n--b--\r\n'
    assert decode(body, "multipart/form-data; boundary=b")[0] == VALUES


def test_a_mark_before_three_digits_is_settled_by_the_file_or_the_caller():
    assert charges("1,234") == charges("1.234", delimiter=",") == [1.234]
    assert charges("1.234", content_type="text/csv; decimal=point") == [1.234]
    assert charges(*["1.234"] * 600, "0.5")[0] == 1.234


@pytest.mark.parametrize(
    ("cells", "delimiter", "words"),
    [
        (["12", "1.234"], ";", "row 3, column 'Monthly Charges': the point in '1.234' may mark decimals or thousands"),
        (["1,234"], ",", "the comma in '1,234' may mark"),
        (["1,234"], "\t", "the comma in '1,234' may mark"),
        (["1.234", *["7"] * 600, "2,5"], ";", "row 603, column 'Monthly Charges': '2,5' has a comma, but row 2"),
        (["0.5", "1,234"], ",", "'1,234' has a comma"),
        (["1.234,5"], ";", "without separators of thousands"),
        (["1\u00a0234"], ";", "without separators of thousands"),
        *(
            ([cell], ";", "expected a number")
            for cell in ("45%", "$5", "1_0", "[1]", "1\n2", "-", "1e", "\u0663", "(5)")
        ),
        (["1e999"], ";", "a number in range"),
    ],
)
def test_a_number_is_never_guessed(cells, delimiter, words):
    with pytest.raises(BadRequest, match=re.escape(words)):
        charges(*cells, delimiter=delimiter)


def test_missing_values_are_nan_and_empty_text():
    assert all(map(math.isnan, charges("", " ", "NA", "NaN", "#N/A", "NULL", "\\N")))
    values, _ = decode([{"Monthly Charges": None, "plan": None, "2nd line": 1}, {"2nd line": True}])
    assert np.isnan(values["Monthly_Charges"]).all()
    assert (values["plan"], values["_2nd_line"]) == ([[b""], [b""]], [1, 1])


@pytest.mark.parametrize("table", ["list", "lines"])
def test_a_column_that_no_record_has_is_refused_unless_they_leave_out_nulls(table):
    records = [{"price": 5, "plan": "a", "2nd line": 1}] * 2
    body = records if table == "list" else "\n".join(map(json.dumps, records))
    with pytest.raises(BadRequest, match=r"no record has 'Monthly_Charges'; .* null, or add \?sparse=true"):
        decode(body, query=b"sparse=false")
    values, form = decode(body, query=b"a=b&sparse=true")
    assert (np.isnan(values["Monthly_Charges"]).tolist(), form.table) == ([[True], [True]], table)


def test_a_lone_record_may_leave_out_nulls_in_the_same_way():
    for content_type, table in (("", ""), ("application/x-ndjson", "lines")):
        values, form = decode({"_2nd_line": 1}, content_type, query=b"sparse=true")
        assert (math.isnan(values["Monthly_Charges"][0][0]), values["plan"], form.table) == (True, [[b""]], table)
    with pytest.raises(BadRequest, match="no record has 'is new', 'spend'"):
        decode({"age": 1}, "", MATRIX, NAMES)
    with pytest.raises(BadRequest, match="'spend' is missing"):
        decode({"age": 1, "Spend": 2}, "", MATRIX, NAMES, b"sparse=true")


def test_a_name_with_other_signs_is_another_column():
    names = ("age>30", "rate_%", "2 x")
    wanted = {"X": [[1, 2, 3]]}
    for header in ("age>30,rate %,2\u00a0x,age<30", "age_30,rate__,_2_x,rate $"):
        assert decode(f"{header}\n1,2,3,4", "", MATRIX, names)[0] == wanted
    with pytest.raises(BadRequest, match="lacks the column 'age>30', but has 'age<30'"):
        decode("age<30,rate %,2 x\n1,2,3", "", MATRIX, names)


def test_columns_name_the_one_tensor():
    wanted = {"X": [[40, 1, 2.5], [30, 0, 8]]}
    records = [{"spend": 2.5, "is new": True, "age": 40}, {"age": 30, "id": "x", "is_new": 0, "spend": 8}]
    for body in (records, {"instances": records}, "spend;id;age;is new\n2,5;a;40;True\n8;b;30;0", wanted["X"], wanted):
        assert decode(body, "", MATRIX, NAMES)[0] == wanted
    with pytest.raises(BadRequest, match="row 3, column 'is new': expected a number"):
        decode("spend,age,is new\n1,2,3\n4,5,x", "", MATRIX, NAMES)
    for body in (records, "age\n1"):
        with pytest.raises(BadRequest, match="name its columns with `columns`"):
            decode(body, "text/csv", MATRIX)


def test_an_optional_input_is_a_column_of_every_row_or_of_none():
    signature = Signature((TensorSpec("x", "FP32", (-1,)), TensorSpec("weight", "FP32", (-1,), optional=True)), ())
    assert decode([{"x": 1}], "", signature)[0] == decode("x\n1", "", signature)[0] == {"x": [1]}
    assert decode("weight,x\n2,1", "", signature)[0] == {"x": [1], "weight": [2]}
    for body in ([{"x": 1, "weight": 2}, {"x": 1}], {"x": 1, "wieght": 2}, "x,Weight\n1,2"):
        with pytest.raises(BadRequest, match="'weight'"):
            decode(body, "", signature)


@pytest.mark.parametrize(
    "slip",
    [
        "monthly charges",
        "MonthlyCharges",
        "Montly Charges",
        "Monthly Chagres",
        "Monthly Charges ($)",
        "Monthly Charges USD",
    ],
)
def test_a_near_miss_is_refused_only_where_its_column_is_missing(slip):
    with pytest.raises(BadRequest, match=re.escape(f"row 2, column {slip!r}") + ".*'Monthly_Charges' is missing"):
        decode([RECORDS[0], {slip: 1, "plan": "a", "2nd line": 0}])
    with pytest.raises(BadRequest, match=re.escape(f"lacks the column 'Monthly_Charges', but has {slip!r}")):
        decode(CLEAN.replace("Monthly Charges", slip))
    assert decode([record | {slip: 1} for record in RECORDS])[0] == VALUES


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ([RECORDS[0], RECORDS[0] | {"Monthly Charges": "1"}], "row 2, column 'Monthly Charges': expected a number"),
        ([RECORDS[0] | {"2nd line": None}], "row 1, column '2nd line': the value is missing, which INT64 cannot hold"),
        ([RECORDS[0] | {"2nd line": 1.5}], "column '2nd line': expected an integer"),
        ([RECORDS[0] | {"plan": ["a"]}], "column 'plan': expected one value"),
        ([RECORDS[0] | {"Monthly_Charges": 1}], "it is given twice"),
        ([RECORDS[0], {"id": 1}], "row 2: it has none of the model's columns"),
        ([RECORDS[0], 5], "row 2: expected an object"),
        (f"{json.dumps(RECORDS[0])}\n\n{{oops}}", "row 3: expected a key"),
        ([{str(number): 1 for number in range(5000)}], "different keys"),
        # The plain forms keep their own rules.
        ({"id": 1, "plan": "a", "2nd line": 0}, "column 'Monthly_Charges': the record lacks it"),
        ({"Monthly_Charges": True, "plan": "a", "_2nd_line": 0}, "input 'Monthly_Charges': expected a number"),
        (CLEAN.replace(",-3", ","), "row 3, column '2nd line': the value is missing"),
        (CLEAN.replace(",-3", ",1.23457E+15"), "a spreadsheet has rounded"),
        ("\n" + CLEAN.replace("7,", '"a\nb",').replace("-3", "x"), "row 4, column '2nd line'"),
        (CLEAN.replace("-0.25", "-0,25"), "row 3 has 5 cells, but the header has 4"),
        (CLEAN[:-4], "row 3 has 3 cells"),
        (CLEAN.replace("pro", '"pro'), "row 3: unexpected end of data"),
        (CLEAN.replace("plan", "tariff"), "lacks 'plan'"),
        (CLEAN.replace("id", "plan"), "both 'plan' and 'plan'"),
        (CLEAN.partition("\n")[0], "no rows"),
        (CLEAN.partition("\n")[2], "expected a header with the columns 'Monthly_Charges'"),
        (CLEAN.encode("cp1252"), "line 2 is not UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (b"PK\3\4\x14\0", "a workbook"),
        (CLEAN + '"\n",' * 70_000, "row 4 is over 262144 characters"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_an_error_gives_the_row_the_column_and_the_cause(body, words):
    with pytest.raises(BadRequest, match=re.escape(words)):
        decode(body, "text/csv")


def test_csv_with_no_content_type_gets_a_tables_errors_and_other_text_does_not():
    for body, signature, words in [
        (CLEAN.upper(), CHURN, "lacks the column 'Monthly_Charges', but has 'MONTHLY CHARGES'"),
        (CLEAN.replace("id", "nº").encode("cp1252"), CHURN, "line 1 is not UTF-8"),
        (CLEAN, MATRIX, "with `columns`"),
        ("Dear Sir,\nthank you.", CHURN, "no handler"),
    ]:
        with pytest.raises(BadRequest, match=words):
            decode(body, "", signature)


def test_the_reply_has_the_form_of_the_table():
    rows = ['{"label":"no","p":{"no":0.75,"yes":0.25}}', '{"label":"yes","p":{"no":-0.5,"yes":NaN}}']
    assert reply(decode(RECORDS)[1]) == f"[{rows[0]},{rows[1]}]"
    assert reply(decode("\n".join(map(json.dumps, RECORDS)))[1]) == f"{rows[0]}\n{rows[1]}\n"
    german = decode(CLEAN.replace(",", ";").replace(".", ","))[1]
    assert reply(german, ("=1+1", "a.b")) == "label;p_no;p_yes\r\n'=1+1;0,75;0,25\r\na.b;-0,5;\r\n"
    with pytest.raises(BadRequest, match="not one answer for each of the 3 rows"):
        reply(Form(True, 3, table="list"))


@pytest.mark.parametrize("table", ["list", "lines", "csv"])
def test_a_long_reply_has_every_row_in_order(table):
    count = 5000 if table == "csv" else 90_000
    labels = list(map(str, range(count)))
    text = reply(Form(True, count, table=table), labels, np.zeros((count, 2)))
    if table == "csv":
        records = csv.DictReader(io.StringIO(text))
    else:
        records = json.loads(text) if table == "list" else map(json.loads, text.splitlines())
    assert [record["label"] for record in records] == labels


def test_a_table_of_some_kilobytes_is_read_off_the_loop_and_a_tensor_is_not():
    spec = ModelSpec(name="m", version="1", path="")
    bodies = CLEAN * 100, json.dumps(RECORDS * 100), json.dumps({"x": [0.5] * 5000})
    assert [PredictionsEndpoint("").is_slow_to_decode(body.encode(), spec) for body in bodies] == [True, True, False]


def test_empty_cells_take_no_more_memory_than_is_charged():
    names = tuple(f"c{number}" for number in range(100))
    signature = Signature((TensorSpec("X", "FP64", (-1, 100)),), ())
    body = (";".join(names) + ("\n1" + ";" * 99) * 2000).encode()
    tracemalloc.start()
    try:
        (tensor,), _ = decode_body(body, "", signature, None, columns=names)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(tensor.data) < peak < PredictionsEndpoint("").decoding_bytes(Call({}, "m", ""), body)
    with pytest.raises(TooLarge, match="leave out most of the model's 100 columns"):
        decode([{"c1": 1}] * 2000, "", signature, names)


PIECES = [*'[]{},;:"\n\r .-e1', '"plan"', '"instances"', "null", "\0", "é", json.dumps(RECORDS[0]), CLEAN]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.sampled_from(["text/csv", "application/jsonl"]))
def test_any_text_is_a_whole_table_or_a_refusal(text, content_type):
    try:
        values, form = decode(text, content_type)
    except EdgeError:
        return
    assert not form.table or [len(rows) for rows in values.values()] == [form.instances] * 3


@pytest.mark.parametrize(("header", "priority"), [(b"u=7", BACKGROUND), (b"i, u=7", BACKGROUND), (b"u=1, i", 0)])
def test_the_least_urgency_is_background_work(header, priority):
    call = SimpleNamespace(headers={b"priority": header}, model="m", version="", method=b"POST")
    call.target = SimpleNamespace(query=b"")
    model = ModelSpec(name="m", version="1", path=""), ModelFacts(CHURN, "", Batching(0, ""))
    assert PredictionsEndpoint("").decode(call, CLEAN.encode(), model).priority == priority
