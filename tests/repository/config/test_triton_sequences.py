import pytest

from edge.core.errors import LoadError
from edge.core.sequences import State
from tests.support.model_folders import lay_out, read, write

START = "kind: CONTROL_SEQUENCE_START"
FLAG = "int32_false_true: [0, 1]"
STATE = 'input_name: "h" output_name: "hn" data_type: TYPE_FP32 dims: [-1, 2]'
INITIAL = 'name: "i" data_type: TYPE_FP32 dims: [1, 2]'


def load(root, batching, head="max_batch_size: 4"):
    write(lay_out(root, "1/model.onnx") / "config.pbtxt", f"{head} sequence_batching {{ {batching} }}")
    write(root / "initial_state" / "short", b"1234")
    return read(root)[0]


def control(body, name="c"):
    return f'control_input {{ name: "{name}" control {{ {body} }} }}'


def initial(*bodies):
    return f"state {{ {STATE} {' '.join(f'initial_state {{ {body} }}' for body in bodies)} }}"


def test_both_strategies_batch_and_an_idle_sequence_lasts_a_second(tmp_path):
    spec = load(tmp_path, initial())
    assert (spec.settings.batch_size, spec.settings.sequence_idle_timeout_s, spec.sequencing.slots) == (4, 1, 4)
    assert spec.sequencing.states == (State("h", "hn", "FP32", (-1, -1, 2), (1, 1, 2)),)
    direct = load(tmp_path, "direct { max_queue_delay_microseconds: 2000 minimum_slot_utilization: 0.5 }").settings
    assert (direct.max_batch_delay_ms, direct.preferred_batch_sizes) == (2, (2, 3))
    assert load(tmp_path, "direct { max_queue_delay_microseconds: 2000 }").settings.max_batch_delay_ms == 0
    oldest = load(tmp_path, "oldest { max_candidate_sequences: 9 max_queue_delay_microseconds: 500 }")
    assert (oldest.sequencing.slots, oldest.settings.max_batch_delay_ms) == (9, 0.5)


@pytest.mark.parametrize(
    ("batching", "fragment"),
    [
        (control(f"{START} {FLAG}", ""), "control tensor must have a name"),
        (control(f"{START} {FLAG}") + control(f"kind: CONTROL_SEQUENCE_END {FLAG}"), "for multiple control kinds"),
        (control(f"{START} {FLAG}") + control(f"{START} {FLAG}", "d"), "specifies multiple CONTROL_SEQUENCE_START"),
        (control(START), "must specify either"),
        (control(f"{START} {FLAG} fp32_false_true: [0, 1]"), "specifies more than one from"),
        (control(f"{START} int32_false_true: [1]"), "must have exactly 2 entries"),
        (control(f"kind: CONTROL_SEQUENCE_CORRID {FLAG}"), "must not specify either"),
        (control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_FP32"), "unexpected control data type"),
        ("direct { minimum_slot_utilization: 2 }", "minimum slot utilization"),
        (initial() * 2, "specified more than once"),
        (initial(INITIAL, INITIAL), "must contain exactly one or zero element"),
        (initial(INITIAL.replace("FP32", "INT32")), "does not match the state data type"),
        (initial(INITIAL.replace('"i"', '""')), "Field 'name' must be set"),
        (initial(INITIAL.replace("[1", "[-1")), "contains variable dimensions"),
        (initial(INITIAL.replace("2]", "3]")), "do not fit"),
        (initial(f'{INITIAL} data_file: "short"'), "initial_state setting expects 8 bytes"),
        (initial(f'{INITIAL} data_file: "missing"'), "cannot be read"),
        (initial(f'{INITIAL} data_file: "../../x"'), "inside the model's folder"),
    ],
)
def test_a_mistake_is_refused_in_tritons_words(tmp_path, batching, fragment):
    with pytest.raises(LoadError, match=fragment):
        load(tmp_path, batching)
