"""The native codec against `json` and numpy."""

import json
import math
import random
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge._native.tensor_json import check_binary, check_text, count_elements, parse, scan, write
from edge.core.tensors import ITEM_BYTES, numpy_dtype, pack_strings

INTEGERS = [name for name in ITEM_BYTES if "INT" in name]
FLOATS = ["FP16", "BF16", "FP32", "FP64"]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["data", "inputs", "\n", "é"]), inner),
    max_leaves=6,
)


def read(text, datatype, shape):
    body = b'{"inputs":[{"data":%s}]}' % (text.encode() if isinstance(text, str) else text)
    return parse(body, json.loads(scan(body))["inputs"][0]["data"], datatype, tuple(shape))


def read_floats(texts, datatype):
    return np.frombuffer(read(f"[{','.join(texts)}]", datatype, [len(texts)]), numpy_dtype(datatype))


def random_array(datatype, shape, seed=0):
    """Random bit patterns, with one NaN standing for all, since JSON has only one."""
    rng = np.random.default_rng(seed)
    if datatype == "BOOL":
        return np.asarray(rng.random(shape) < 0.5)
    array = np.frombuffer(rng.bytes(math.prod(shape) * ITEM_BYTES[datatype]), numpy_dtype(datatype)).copy()
    if datatype in FLOATS:
        with np.errstate(invalid="ignore"):
            array[np.isnan(array)] = np.nan
    return array.reshape(shape)


@seeded
@given(
    st.sampled_from(["BOOL", *INTEGERS, *FLOATS]),
    st.lists(st.integers(0, 3), max_size=4),
    st.integers(0, 2**32),
    st.booleans(),
    st.sampled_from([None, 0, "\t"]),
)
def test_reads_what_json_writes_flat_or_nested(datatype, shape, seed, nested, indent):
    array = random_array(datatype, shape, seed)
    text = json.dumps((array if nested else array.ravel()).tolist(), indent=indent)
    assert read(text, datatype, shape) == array.tobytes()


@pytest.mark.parametrize("datatype", ["BOOL", *INTEGERS, *FLOATS])
@pytest.mark.parametrize("size", [0, 1, 10, 40_000])
def test_json_and_numpy_read_back_exactly_what_is_written(datatype, size):
    array = random_array(datatype, [size])
    text = write(array.tobytes(), datatype)
    assert np.array(json.loads(text), array.dtype).tobytes() == array.tobytes()
    assert read(text, datatype, [size]) == array.tobytes()


@pytest.mark.parametrize("datatype", ["FP32", "FP64"])
def test_floats_are_written_as_floats_that_survive_being_read_as_doubles(datatype):
    array = np.array([-0.0, 3, 1e10, -1.2345678901234567e21, 7.038531e-26, 0], numpy_dtype(datatype))
    array[-1] = np.array(0x15AE43FD, np.uint32).view(np.float32)
    values = json.loads(write(array.tobytes(), datatype))
    assert all(isinstance(value, float) for value in values)
    assert np.array(values, array.dtype).tobytes() == array.tobytes()


@pytest.mark.parametrize("datatype", ["FP32", "FP64"])
def test_decimals_of_any_length_round_as_python_and_numpy_do(datatype):
    rng = random.Random(1)
    texts = [
        f"{rng.choice(['', '-'])}{rng.randrange(10 ** rng.randint(1, 6))}.{rng.randrange(10**digits):0{digits}}"
        + rng.choice(["", f"e{rng.randint(-55, 30)}", f"E+{rng.randint(0, 9)}"])
        for digits in rng.choices(range(1, 26), k=20_000)
    ]
    texts += ["5e-324", "2e-324", "2.2250738585072011e-308", "-1e-999", "0e999999999999", "0." + "0" * 40 + "1"]
    assert read_floats(texts, datatype).tobytes() == np.array(list(map(float, texts)), numpy_dtype(datatype)).tobytes()


def test_decimals_next_to_half_way_between_two_floats_round_as_numpy_does():
    low = np.random.default_rng(2).uniform(0.001, 1000, 3000).astype(np.float32)
    middles = (low.astype(np.float64) + np.nextafter(low, np.float32(np.inf))) / 2
    texts = []
    for digits in (15, 16, 17, 18, 19, 30):
        with localcontext(prec=digits):
            texts += [str(+Decimal(middle)) for middle in middles.tolist()]
    assert read_floats(texts, "FP32").tobytes() == np.array(list(map(float, texts)), np.float32).tobytes()


@pytest.mark.parametrize(("datatype", "infinity"), [("FP16", 0x7C00), ("BF16", 0x7F80)])
def test_every_16_bit_float_is_exact_and_ties_go_to_even(datatype, infinity):
    bits = np.arange(infinity, dtype=np.uint16)
    values = bits.view(numpy_dtype(datatype)).astype(np.float64)
    middles = (values[:-1] + values[1:]) / 2

    def rounded(doubles):
        return read_floats(list(map(repr, doubles.tolist())), datatype).view(np.uint16)

    assert np.array_equal(rounded(-values), bits | 0x8000)
    assert np.array_equal(rounded(np.nextafter(middles, 0)), bits[:-1])
    assert np.array_equal(rounded(np.nextafter(middles, np.inf)), bits[1:])
    assert np.array_equal(rounded(middles), bits[1:] & 0xFFFE)
    assert read(write(bits.tobytes(), datatype), datatype, bits.shape) == bits.tobytes()


@pytest.mark.parametrize(
    ("datatype", "largest", "too_large"),
    [
        ("FP16", "65519.9", "65520"),
        ("BF16", "3.39e38", "3.4e38"),
        ("FP32", "3.4028235e38", "3.4028236e38"),
        ("FP64", "1.7976931348623157e308", "1.7976931348623159e308"),
    ],
)
def test_a_finite_number_never_becomes_an_infinity(datatype, largest, too_large):
    assert np.isfinite(read_floats([largest, f"-{largest}"], datatype)).all()
    for text in (too_large, f"-{too_large}", "1e99999999999999999999"):
        with pytest.raises(ValueError, match=f"a number in range for {datatype}"):
            read_floats([text], datatype)


@pytest.mark.parametrize("datatype", FLOATS)
def test_non_finite_values_are_bare_words_both_ways(datatype):
    data = np.array([np.nan, np.inf, -np.inf], numpy_dtype(datatype)).tobytes()
    assert write(data, datatype) == b"[NaN,Infinity,-Infinity]"
    assert read("[NaN, Infinity, -Infinity]", datatype, [3]) == data


@pytest.mark.parametrize("datatype", INTEGERS)
@pytest.mark.parametrize("form", ["{}", "{}.0", "{}.000e0", "{}.0000000000000000000000000", "{}.0E+0"])
def test_integers_are_exact_to_the_ends_of_their_range(datatype, form):
    limits = np.iinfo(numpy_dtype(datatype))
    for value in (limits.min, limits.max):
        assert read(form.format(value), datatype, []) == np.array(value, limits.dtype).tobytes()
    for value in (limits.min - 1, limits.max + 1, 2**64 + 1, 10**30):
        with pytest.raises(ValueError, match=f"from {limits.min} to {limits.max} for {datatype}"):
            read(form.format(value), datatype, [])


@pytest.mark.parametrize(("text", "value"), [("1e3", 1000), ("1.5e1", 15), ("1200e-2", 12), ("-0", 0), ("0e-9", 0)])
def test_a_whole_number_is_an_integer_however_it_is_written(text, value):
    assert read(text, "UINT16", []) == value.to_bytes(2, "little")


@pytest.mark.parametrize("text", ["1.5", "15e-1", "1e-400", "1.0000000000000000000000001", "1e400", "NaN", "Infinity"])
def test_nothing_is_rounded_to_an_integer(text):
    with pytest.raises(ValueError, match="expected an integer"):
        read(f"[{text}]", "INT64", [1])


@pytest.mark.parametrize("datatype", ["INT32", "FP32"])
@pytest.mark.parametrize(
    "text",
    ["01", "+1", "1.", ".5", "1e", "1e+", "-", "0x1", "1 2", "nan", "inf", "-NaN", "1,", ",1", "0." + "0" * 3000],
)
def test_numbers_follow_the_json_grammar(datatype, text):
    with pytest.raises(ValueError, match="at byte"):
        read(f"[{text}]", datatype, [text.count(",") + 1])


@seeded
@given(st.lists(st.text(), max_size=4), st.booleans())
def test_strings_are_exact_both_ways(strings, escaped):
    data = pack_strings(string.encode() for string in strings)
    assert read(json.dumps(strings, ensure_ascii=escaped), "BYTES", [len(strings)]) == data
    assert json.loads(write(data, "BYTES")) == strings


def test_the_writer_has_room_for_a_string_of_control_characters():
    assert json.loads(write(pack_strings([b"\x01" * 50_000, b""]), "BYTES")) == ["\x01" * 50_000, ""]


@pytest.mark.parametrize("text", [r"\ud800", r"\udc00", r"\ud800\u0041", r"\u12", r"\x41", "\t"])
def test_bad_escapes_are_refused(text):
    with pytest.raises(ValueError, match="at byte 21 "):
        read(f'["{text}"]', "BYTES", [1])


def test_text_is_utf8_exactly_when_python_says_so():
    edges = [0x41, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0]
    for lead in (0x80, 0xC1, 0xC2, 0xDF, 0xE0, 0xE1, 0xED, 0xEF, 0xF0, 0xF4, 0xF5, 0xFF):
        for second in edges:
            for tail in (b"", b"\x80", b"A", b"\x80\x80", b"\x80A"):
                element = bytes([lead, second]) + tail
                if element.decode(errors="ignore").encode() == element:
                    check_text(pack_strings([element]))
                    assert read(b'"%s"' % element, "BYTES", []) == pack_strings([element])
                    continue
                with pytest.raises(ValueError, match="element 1 is not UTF-8"):
                    check_text(pack_strings([b"", element]))
                with pytest.raises(ValueError, match="not UTF-8"):
                    read(b'"%s"' % element, "BYTES", [])


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("[[1,2],[3]]", [2, 2]),
        ("[[1],[2,3,4]]", [2, 2]),
        ("[[1,2,3],[4,5,6]]", [3, 2]),
        ("[[1,2],3,4]", [2, 2]),
        ("[1,2,[3,4]]", [2, 2]),
        ("[[1,2],[3,4]]", [4]),
        ("[[1,2],[3,4]]", [1, 4]),
        ("[[[1,2]],[3,4]]", [2, 2]),
        ("[[[1,2]],[[3],[4]]]", [2, 1, 2]),
        ("[[[1,2,3],[4,5,6]]]", [3, 2]),
        ("[[1,2],[3,4],]", [2, 2]),
        ("[[1,2] [3,4]]", [2, 2]),
        ("[[1,2],[3,4],[]]", [2, 2]),
        ("[[]]", [2, 0]),
        ("[[1,2]]", []),
    ],
)
def test_nesting_is_flat_or_the_shape(text, shape):
    with pytest.raises(ValueError, match="at byte"):
        read(text, "INT8", shape)


@pytest.mark.parametrize("nesting", [(2, 3), (1, 2, 3), (2, 1, 3), (2, 3, 1), (1, 1, 2, 1, 3, 1)])
@pytest.mark.parametrize("shape", [(2, 3), (1, 2, 3), (2, 3, 1), (1, 2, 1, 3)])
def test_axes_of_size_one_may_differ_between_the_nesting_and_the_shape(nesting, shape):
    assert read(json.dumps(np.arange(6).reshape(nesting).tolist()), "INT8", shape) == bytes(range(6))


@pytest.mark.parametrize("datatype", ["FP64", "BYTES"])
def test_nothing_is_allocated_for_a_shape_that_the_data_does_not_fill(datatype):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="needs 100000000 values, but data has 0"):
            read("[]", datatype, [10_000, 10_000])
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "shape", [(-1, 4), (-1, -1), (2**32, 2**32), (0, 2**32, 2**32), (2**64,), (2**31, 0), (1,) * 33]
)
def test_impossible_shapes_are_refused(shape):
    with pytest.raises(ValueError, match="shape"):
        count_elements(shape)


@seeded
@given(json_values, st.booleans())
def test_the_envelope_keeps_all_but_the_tensors_data(value, escaped):
    document = {"parameters": {"data": value}, "inputs": [{"parameters": {"data": value}, "data": [1, "]"]}]}
    body = json.dumps(document, ensure_ascii=escaped).encode()
    envelope = json.loads(scan(body))
    start, end, values = envelope["inputs"][0]["data"]
    assert (body[start:end], values) == (b'[1, "]"]', 2)
    envelope["inputs"][0]["data"] = [1, "]"]
    assert envelope == document


def test_every_truncation_of_a_body_is_refused_with_a_position():
    body = '{"id":"é\\ud83d\\ude00","x":[true,-1.5e3,{}],"inputs":[{"data":[[1,"a"],[]]},{"data":NaN}]}'.encode()
    scan(body)
    for length in range(len(body)):
        with pytest.raises(ValueError, match="at byte"):
            scan(np.frombuffer(body[:length], np.uint8).copy())


def test_a_span_cannot_reach_outside_its_body_or_overfill_its_tensor():
    with pytest.raises(ValueError, match="outside the body"):
        parse(b"[1]", [0, 4, 1], "INT8", (1,))
    with pytest.raises(ValueError, match="data has 3"):
        parse(b"[1,2,3]", [0, 7, 1], "INT64", (1,))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xff\xff\xff\xffab", "length as 4294967295 bytes, but 2 are left"),
        (pack_strings([b"a"]) + b"\0", "element 1 ends inside"),
        (pack_strings([b"a", b""]), "needs 1 elements, but the data has 2"),
        (b"", "needs 1 elements, but the data has 0"),
    ],
)
def test_binary_strings_must_fill_their_buffer_exactly(data, message):
    with pytest.raises(ValueError, match=message):
        check_binary(data, "BYTES", 1)


@pytest.mark.parametrize("step", ["scan", "parse", "write"])
def test_other_threads_run_during_large_work(step):
    array = random_array("FP32", [200_000])
    body = b'{"inputs":[{"data":%s}]}' % write(array, "FP32")
    span = json.loads(scan(body))["inputs"][0]["data"]
    work = {
        "scan": lambda: scan(body),
        "parse": lambda: parse(body, span, "FP32", array.shape),
        "write": lambda: write(array, "FP32"),
    }[step]
    go, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran.set())
    interval = sys.getswitchinterval()
    # With no forced switches, the other thread runs only if the codec gives up the GIL.
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        assert any(work() and ran.is_set() for _ in range(5000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_threads_do_not_disturb_each_other():
    def round_trip(seed):
        data = random_array("FP32", [20_000], seed).tobytes()
        text = write(data, "FP32")
        with pytest.raises(ValueError, match="needs 20001 values"):
            read(text, "FP32", [20_001])
        return read(text, "FP32", [20_000]) == data

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(round_trip, range(16)))


@pytest.mark.parametrize("decimals", [0, 1, 7, 8, 9, 15, 16, 17, 20, 23, 24, 30])
def test_floats_next_to_half_way_round_as_through_a_double_at_any_length(decimals):
    """A long flat array takes the parser's quick way, which reads only the first 16 decimals."""
    rng = np.random.default_rng(decimals)
    low = (rng.standard_normal(4000) * 10.0 ** rng.integers(-7, 4, 4000)).astype(np.float32)
    half_way = (low.astype(np.float64) + np.nextafter(low, np.float32(np.inf))) / 2
    texts = [f"{value:.{decimals}f}" for value in half_way * (1 + rng.integers(-2, 3, 4000) * 2.0**-45)]
    expected = np.float32([float(text) for text in texts])
    for separator in (",", ", "):
        assert read(f"[{separator.join(texts)}]".encode(), "FP32", expected.shape) == expected.tobytes()
