import contextlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.core.errors import BadRequest, LoadError
from edge.core.spec import ModelSettings, ModelSpec, TensorRT
from edge.repository.config.settings import resolve_handler, with_overrides
from tests.support.model_folders import lay_out, read, write

CLEAN = "batchSize: 10\nmaxBatchDelay: 2.5\ndeviceType: gpu\ntensorrt:\n  precision: fp16\n"
SPEC = ModelSpec(name="m", version="1", path="model.onnx")


@pytest.fixture
def load(tmp_path):
    def load(content, file="model-config.yaml"):
        write(lay_out(tmp_path, "model.onnx") / file, content)
        return read(tmp_path)[0]

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("  ", "\t").replace("\n", "\r\n\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("  ", "\t").replace(": ", ":\t"),
        CLEAN.replace("10", '"10"').replace("2.5", "'2.5'"),
        CLEAN.replace("10", "010").replace("2.5", "25e-1"),
        CLEAN.replace("10", "10.0"),
        CLEAN.replace("gpu", "GPU").replace("fp16", "FP16"),
        f"---\n{CLEAN}---\n",
    ],
)
def test_files_as_people_save_them_read_the_same(load, content):
    expected = ModelSettings(batch_size=10, max_batch_delay_ms=2.5, device_type="gpu", tensorrt=TensorRT("fp16"))
    assert load(content).settings == expected


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "---\n"])
def test_an_empty_file_gives_the_defaults(load, content):
    assert load(content).settings == ModelSettings()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("batch_size: 4", "unknown key 'batch_size'; did you mean batchSize"),
        ("minWorker: 4", "did you mean minWorkers"),
        ("max batch delay: 4", "unknown key 'max batch delay'; did you mean maxBatchDelay"),
        ("timeout: 4", "did you mean responseTimeout"),
        ("device: cpu", "did you mean deviceType"),
        ("memoryLimit: 200", "unknown key 'memoryLimit'; did you mean memoryLimitMB"),
        ("max_memory_mb: 200", "did you mean memoryLimitMB"),
        ("gpuMemoryLimit: 200", "did you mean gpuMemoryLimitMB"),
        (CLEAN.encode("utf-16-be"), "looks like UTF-16"),
        ("batchSize: 4\x1b", "control character U.001B"),
        ("colour: red", "unknown key 'colour'.*handlerOptions"),
        ("tensorrt: {precison: fp16}", "tensorrt: unknown key 'precison'; did you mean precision"),
        ("batchSize: 4\nbatchSize: 8", "line 2: 'batchSize' is also set on line 1"),
        ("batchSize: True", "batchSize: expected a whole number from 0 to 65536, got 'True'"),
        ("batchSize: 1.5", "batchSize: expected a whole number"),
        ("batchSize: -1", "batchSize: expected a whole number"),
        ("batchSize:4", "note the space"),
        ("tensorrt:", "'tensorrt' has no value"),
        ("maxBatchDelay: 5ms", "maxBatchDelay: expected a number.*got '5ms'"),
        ("responseTimeout: 1:30", "got '1:30'"),
        ("responseTimeout: .inf", "responseTimeout: expected a number"),
        ("responseTimeout: .nan", "responseTimeout: expected a number"),
        ("deviceType: cuda", "expected one of auto, cpu, gpu"),
        ("deviceIds: 0,1", "expected a list"),
        ("minWorkers: 3\nmaxWorkers: 2", r"maxWorkers \(2\) is less than minWorkers \(3\)"),
        ("deviceType: cpu\ntensorrt: {}", "tensorrt needs a GPU"),
        ("batchSize: 4\npreferredBatchSizes: [8]", "over the batch size"),
        ("batchSize: 0\npadBatchTo: [8]", "needs batching"),
        ("maxBatchDelay: 100\nclientTimeoutInMills: 50", "a lone request would expire"),
        ("padding: {buckets: [8, 4], inputs: {x: {}}}", "rising lengths"),
        ("padding: {buckets: [8]}", "inputs is missing"),
        ("handler: ../other.py", "a .py file beside the model"),
        ("handler: handler.py:entry", "a .py file beside the model"),
        ("handler: image_clasifier", "expected image_classifier"),
        ("padding: {buckets: [8], inputs: {}}", "padding.inputs is empty"),
        ("handler: gone.py", "not in the model's folder"),
        ("handler: {size: 3}", "handlerOptions"),
        ("sequenceBatching: true", "sequenceBatching is not supported"),
        ("tensorrt:\n\tprecision: fp16\n  options: {}", "both tabs and spaces"),
        ("minWorkers:\u00a02\nbatchSize: 4", "line 1 has a no-break"),
        ("batchSize: [1", "line 1: not valid YAML"),
        ("batchSize: 1\n---\nbatchSize: 2", "a second document"),
        ("batchSize: !!python/name:os.getcwd x", "tag"),
        ("handlerOptions: &a {again: *a}", "line 1: more than 200000 values"),
        ("a0: &a0 {k: 1}" + "".join(f"\na{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}" for n in range(40)), "more than"),
        ("handlerOptions: " + "[" * 2000, "nested too deeply"),
        ("handlerOptions: {a: !!binary aGk=}", "the tag 'binary' is not supported"),
        ("padding: {buckets: [8], inputs: {x: {axis: 0}}}", "padding.inputs.x.axis: expected a whole number.*got '0'"),
        ("jobQueueSize: 2147483648", "from 1 to 2147483647"),
        (b"handler: caf\xe9.py", "save the file as UTF-8"),
    ],
)
def test_a_fault_names_the_file_and_the_cause(load, content, cause):
    with pytest.raises(LoadError, match=f"^model-config.yaml.*{cause}"):
        load(content)


def test_ignored_torchserve_keys_are_warnings(load):
    spec = load("useJobTicket: true\nsequenceBatching: False\nminWorkers: 2", "model-config.yml")
    assert spec.settings.min_workers == 2
    assert [warning.split()[1] for warning in spec.warnings] == ["useJobTicket", "sequenceBatching"]


@pytest.mark.parametrize(
    ("name", "right_name"),
    [
        ("model_config.yaml", "model-config.yaml"),
        ("Model-Config.YAML", "model-config.yaml"),
        ("config.pbtxt.txt", "config.pbtxt"),
        ("Warmup.json", "warmup.json"),
        ("warmup.json.txt", "warmup.json"),
        ("warm-up.json", "warmup.json"),
        ("warmup (1).json", "warmup.json"),
        ("Index_To_Name.json", "index_to_name.json"),
        ("preprocessor_config.json.txt", "preprocessor_config.json"),
    ],
)
def test_a_misnamed_file_is_pointed_out(load, name, right_name):
    (warning,) = load("{}", name).warnings
    assert warning.startswith(f"'{name}' is not read") and f" {right_name}" in warning


def test_a_warmup_file_that_leads_nowhere_fails_the_load(tmp_path):
    (lay_out(tmp_path, "model.onnx") / "warmup.json").symlink_to("gone")
    with pytest.raises(LoadError, match=r"'warmup.json' is not a file, or is a broken link"):
        read(tmp_path)


def test_handler_options_are_free_form_and_reach_a_worker(load):
    spec = load("handlerOptions: {mean: [0.5, 1], since: 2024-01-02, flip: True, by: {1: a}}")
    assert spec.settings.handler_options == {"mean": [0.5, 1], "since": "2024-01-02", "flip": True, "by": {"1": "a"}}
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=ModelSpec) == spec


def test_a_versions_own_file_wins_key_by_key(tmp_path):
    lay_out(tmp_path, "1/model.onnx", "2/model.onnx")
    write(tmp_path / "model-config.yaml", "batchSize: 4\nminWorkers: 2")
    write(tmp_path / "2/model-config.yaml", "batchSize: 8")
    assert [(spec.settings.batch_size, spec.settings.min_workers) for spec in read(tmp_path)] == [(4, 2), (8, 2)]


def test_overrides_change_only_their_keys_and_get_the_same_checks(load):
    spec = load("minWorkers: 2\npadding: {buckets: [4], inputs: {x: {value: -.inf}}}")
    assert with_overrides(spec, {}) == spec
    changed = with_overrides(spec, {"maxWorkers": "3"})
    assert changed.settings == msgspec.structs.replace(spec.settings, max_workers=3)
    with pytest.raises(BadRequest, match="less than minWorkers"):
        with_overrides(spec, {"maxWorkers": 1})
    with pytest.raises(BadRequest, match="did you mean maxWorkers"):
        with_overrides(spec, {"max_worker": 3})


KEYS = [field.encode_name for field in msgspec.structs.fields(ModelSettings)]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("1e.-ax", max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["buckets", "options", "a"]), inner),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(KEYS), VALUES)
def test_any_override_is_a_bad_request_or_a_spec_that_a_worker_can_decode(key, value):
    with contextlib.suppress(BadRequest):
        sent = msgspec.msgpack.encode(with_overrides(SPEC, {key: value}))
        assert msgspec.msgpack.encode(msgspec.msgpack.decode(sent, type=ModelSpec)) == sent


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("some/path/image_classifier.py:handle", "image_classifier"),
        ("ts.torch_handler.image_classifier", "image_classifier"),
        ("/home/me/mine.py:handle", "mine.py"),
        ("mine", "mine.py"),
        ("code/inner.py", "code/inner.py"),
        ("text_embedder", "text_embedder"),
        ("text_embedder.py", "text_embedder.py"),
        ("../mine.py", "../mine.py"),
        ("absent.py", "absent.py"),
    ],
)
def test_a_handlers_name_means_the_models_own_file_or_else_a_built_in_handler(tmp_path, given, meant):
    for name in ("mine.py", "code/inner.py", "text_embedder.py"):
        write(tmp_path / name, "")
    assert resolve_handler(given, [str(tmp_path)]) == meant
