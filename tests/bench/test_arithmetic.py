"""The benchmarks' own sums, and the checks that keep a wrong or missing answer from counting."""

import json
from array import array

import pytest

from bench.figures import Run, number, spread
from bench.h2load import read_rate
from bench.host import BenchError
from bench.options import in_turn
from bench.report import Series, judge
from bench.samples import Body, Sample, Tensor, check_reply

SAMPLE = Sample((), Tensor("y", "FP32", (1, 2), array("f", [1.5, -2]).tobytes()))
H2LOAD = """finished in 20.00ms, 5000.00 req/s, 1.2MB/s
requests: 100 total, 100 started, 100 done, {succeeded} succeeded, 0 failed, 0 errored, 0 timeout
traffic: 9.9KB (9900) total, 300B (300) headers (space savings 90.00%), 4.2KB ({data}) data"""


def series(server, rates, workload="small-64"):
    runs = [Run(rate=rate, p50_ms=1, p99_ms=1, cpu_us=1, pss_mb=1) for rate in rates]
    return Series(workload, server, server, [], runs)


def json_reply(shape, data):
    return Body(json.dumps({"outputs": [{"shape": shape, "data": data}]}).encode())


def binary_reply(values):
    head = b'{"outputs":[{"shape":[1,2]}]}'
    return Body(head + array("f", values).tobytes(), len(head))


@pytest.mark.parametrize(
    ("value", "text"), [(72003.4, "72,003"), (99.96, "100"), (99.94, "99.9"), (1, "1.00"), (0.098, "0.0980"), (0, "0")]
)
def test_a_figure_has_three_digits_and_no_exponent(value, text):
    assert number(value) == text


def test_a_spread_is_the_median_and_both_ends():
    assert spread([9, 1, 2]) == "2.00 (1.00 to 9.00)"


def test_ratios_are_taken_within_a_round_and_judged_by_their_median():
    # The ratio of the medians would be 2.5.
    results = [
        series("edge", [100, 250, 420]),
        series("other", [50, 100, 200]),
        series("triton-native", [40, 125, 300]),
    ]
    assert [(each.goal, each.measured, each.met) for each in judge(results)] == [
        ("2.2x", "2.10 (2.00 to 2.50)", False),
        ("2.0x", "2.00 (1.40 to 2.50)", True),
    ]


def test_a_server_with_no_goal_is_only_reported_and_workloads_do_not_mix():
    results = [series("edge", [10]), series("mosec", [5]), series("other", [1], "wide"), series("edge-padding", [1])]
    assert [(each.goal, each.measured, each.met) for each in judge(results)] == [("", "2.00", None)]


def test_every_other_round_runs_backwards():
    assert [in_turn("abc", index) for index in range(3)] == ["abc", "cba", "abc"]


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (json_reply([1, 2], [1.5, -2.00001]), None),
        (binary_reply([1.5, -2]), None),
        (json_reply([1, 2], [1.5, -2.01]), "element 1"),
        (json_reply([2, 1], [1.5, -2]), "shape"),
        (json_reply([1, 2], [1.5]), "1 values"),
        (binary_reply([float("nan"), -2]), "element 0"),
        (binary_reply([]), "0 values"),
        (Body(b'{"error": "no"}'), "unreadable"),
    ],
)
def test_only_the_right_answer_passes(reply, fault):
    if fault is None:
        assert check_reply(SAMPLE, reply) is None
    else:
        with pytest.raises(BenchError, match=fault):
            check_reply(SAMPLE, reply)


def test_a_grpc_run_counts_only_if_every_call_had_its_whole_reply():
    assert read_rate(H2LOAD.format(succeeded=100, data=4200), 100, 42) == 5000
    for output in (H2LOAD.format(succeeded=100, data=4158), H2LOAD.format(succeeded=99, data=4200), ""):
        with pytest.raises(BenchError):
            read_rate(output, 100, 42)
