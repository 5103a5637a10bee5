import hashlib
import json
import shutil
from pathlib import Path

import pytest
from msgspec import structs

from edge.core.errors import LoadError
from edge.core.inference import Batching, ModelFacts
from edge.core.spec import DeclaredTensor, QueuePolicy, SessionOptions, TensorRT, Warmup, WarmupInput
from edge.core.tensors import Signature, TensorSpec
from edge.repository.config.triton_view import model_config, model_config_json
from edge.repository.sources.layout import examples_path
from tests.support.model_folders import GRAPH, lay_out, read, write
from tests.support.worker import Worker, start_message

TENSORS = """
input [{name: "x" data_type: TYPE_FP32 dims: [4]}]
output [{name: "y" data_type: TYPE_FP32 dims: [3]}]
"""
FULL = """
name: "m"
platform: "onnxruntime_onnx"
max_batch_size: 8
default_model_filename: "net.onnx"
version_policy { all {} }
input [
  {name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [1] reshape {shape: []}},
  {name: "tag" data_type: TYPE_STRING dims: [-1] optional: true}
]
output [{name: "y" data_type: TYPE_FP32 dims: [3] label_filename: "labels.txt"}]
instance_group [{kind: KIND_GPU count: 2 gpus: [0, 1]}]
dynamic_batching {
  preferred_batch_size: [4, 8]
  max_queue_delay_microseconds: 1500
  default_queue_policy {max_queue_size: 7 default_timeout_microseconds: 250000}
}
model_warmup [{name: "w" batch_size: 2 count: 3
  inputs {key: "x" value {data_type: TYPE_FP32 dims: [1] input_data_file: "x.raw"}}}]
parameters {key: "intra_op_thread_count" value {string_value: "2"}}
parameters {key: "execution_mode" value {string_value: "1"}}
parameters {key: "enable_mem_arena" value {string_value: "0"}}
parameters {key: "cudnn_conv_algo_search" value {string_value: "1"}}
parameters {key: "gpu_mem_limit" value {string_value: "1073741824"}}
optimization {
  graph {level: 2}
  execution_accelerators {gpu_execution_accelerator [{name: "tensorrt"
    parameters {key: "precision_mode" value: "FP16"} parameters {key: "max_workspace_size_bytes" value: "1024"}}]}
}
"""


@pytest.fixture
def root(tmp_path):
    return lay_out(tmp_path / "m", "1/model.onnx", "1/net.onnx")


def load(root, text):
    write(root / "config.pbtxt", text)
    return read(root)[-1]


@pytest.fixture
def full(root):
    write(root / "labels.txt", "cat\r\ndog\r\nbird\r\n".encode("utf-8-sig"))
    write(root / "warmup/x.raw", bytes(4))
    return load(root, FULL.replace("\n", "\r\n").encode("utf-8-sig"))


def facts(inputs, outputs, size):
    return ModelFacts(Signature(tuple(inputs), tuple(outputs)), "hash", Batching(size, ""))


def test_every_supported_field_reaches_the_spec(root, full):
    assert full.path == str(root / "1/net.onnx")
    assert full.inputs == (
        DeclaredTensor("x", "FP32", (-1, 1), reshape=(-1,)),
        DeclaredTensor("tag", "BYTES", (-1, -1), optional=True),
    )
    assert full.outputs == (DeclaredTensor("y", "FP32", (-1, 3), labels=("cat", "dog", "bird")),)
    assert full.warmups == (Warmup("w", (WarmupInput("x", "FP32", (2, 1), str(root / "warmup/x.raw")),), 3),)
    assert full.session == SessionOptions(graph_level="disabled", parallel=True, memory_arena=False)
    assert full.warnings == ()
    assert full.settings == type(full.settings)(
        min_workers=4,
        batch_size=8,
        preferred_batch_sizes=(4, 8),
        max_batch_delay_ms=1.5,
        job_queue_size=7,
        client_timeout_ms=250,
        device_type="gpu",
        device_ids=(0, 1, 0, 1),
        gpu_memory_limit_mb=1024,
        cuda_options={"cudnn_conv_algo_search": "HEURISTIC"},
        tensorrt=TensorRT("fp16", {"trt_max_workspace_size": "1024"}),
        intra_op_threads=2,
    )


@pytest.mark.parametrize(
    ("text", "batch_size", "declared"),
    [
        ("", None, None),
        ("dynamic_batching {}", None, None),
        ("max_batch_size: 8", 8, 8),
        ("max_batch_size: 1", 0, 1),
        ("max_batch_size: 8" + TENSORS, 0, 8),
        ("max_batch_size: 8 dynamic_batching {}" + TENSORS, 8, 8),
        (TENSORS, 0, 0),
        ("dynamic_batching {}" + TENSORS, 0, 0),
    ],
)
def test_requests_share_a_run_only_where_triton_would_let_them(root, text, batch_size, declared):
    spec = load(root, text)
    assert (spec.settings.batch_size, spec.declared_batch_size) == (batch_size, declared)


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", ["10"]),
        ("version_policy {latest {num_versions: 2}}", ["2", "10"]),
        ("version_policy {all {}}", ["1", "2", "10"]),
        ("version_policy {specific {versions: [10, 1]}}", ["1", "10"]),
    ],
)
def test_the_version_policy_selects(root, policy, versions):
    write(lay_out(root, "2/model.onnx", "10/model.onnx", "11.0/model.onnx") / "config.pbtxt", policy)
    assert [spec.version for spec in read(root)] == versions


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sequence_batching {iterative_sequence: true}", "iterative_sequence is not supported"),
        ('backend: "pytorch"', "backend 'pytorch' is not supported"),
        ('input {name: "x" data_type: TYPE_FP32 dims: -1 allow_ragged_batch: true}', "allow_ragged_batch"),
        ("model_transaction_policy {decoupled: true}", "decoupled"),
        ('batch_input {target_name: "n"}', "batch_input"),
        ("\nmax_batchsize: 4", "line 2: unknown field 'max_batchsize'; did you mean max_batch_size"),
        ("max batch size : 4", "unknown field 'max batch size'; did you mean max_batch_size"),
        ("Dynamic Batching {}", "unknown field 'Dynamic Batching'; did you mean dynamic_batching"),
        ('input {name: "x"\n\tdata-type: TYPE_FP32}', "line 2: unknown field 'data-type'; did you mean data_type"),
        ("version_policy {my own key: 1}", "unknown field 'my own key'; the fields here are latest, all, specific"),
        ("max_batch_size: 4".encode("utf-16"), "looks like UTF-16"),
        ("max_batch_size: 4".encode("utf-16-le"), "looks like UTF-16"),
        ("\n# caf\u00e9".encode("cp1252"), "line 2: not valid UTF-8"),
        ('model_repository_agents {agents {name: "decrypt"}}', "'decrypt' is not supported"),
        ("max_batch_size: 4 max_batch_size: 8", "multiple"),
        ("max_batch_size: -1", "max_batch_size"),
        ('input {name: "x" dims: 1}', "data_type is missing"),
        ('input {name: "x" data_type: TYPE_FP32 dims: 4 reshape {shape: [3]}}', "different sizes"),
        ('output {name: "y" data_type: TYPE_FP32 dims: 1 label_filename: "../x"}', "inside the model's folder"),
        ('output {name: "y" data_type: TYPE_FP32 dims: 1 label_filename: "x"}', "'x': missing"),
        ('default_model_filename: "../../model.onnx"', "inside the model's folder"),
        ("version_policy {specific {versions: 5}}", r"\[5\], but the model has \[1\]"),
    ],
)
def test_what_would_change_answers_fails_by_name(root, text, cause):
    with pytest.raises(LoadError, match=f"^config.pbtxt.*{cause}"):
        load(root, text)


def parameter(key, text):
    return f'parameters {{key: "{key}" value {{string_value: "{text}"}}}}'


def accelerator(text):
    return f"optimization {{execution_accelerators {{gpu_execution_accelerator {{{text}}}}}}}"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("max_batch_size: 4 dynamic_batching {preferred_batch_size: [2, 8]}", "preferred_batch_size 8"),
        ("dynamic_batching {preferred_batch_size: 64}", "preferred_batch_size 64"),
        (
            "dynamic_batching {max_queue_delay_microseconds: 9 default_queue_policy {default_timeout_microseconds: 9}}",
            "max_queue_delay_microseconds",
        ),
        ("dynamic_batching {priority_queue_policy {key: 1 value {}}}", "priority_queue_policy"),
        ("instance_group {kind: KIND_CPU gpus: 0}", "gpus"),
        ("optimization {graph {level: 3}}", "level 3"),
        (parameter("intra_op_thread_count", "-1"), "'intra_op_thread_count', set to '-1'"),
        (parameter("intra_op_thread_count", "5000"), "'intra_op_thread_count'"),
        (parameter("execution_mode", "parallel"), "'execution_mode'"),
        (parameter("enable_mem_arena", "maybe"), "'enable_mem_arena'"),
        (parameter("gpu_mem_limit", "2GB"), "'2GB'"),
        (accelerator('name: "auto_mixed_precision"'), "'auto_mixed_precision'"),
        (accelerator('name: "tensorrt" parameters {key: "minimum_segment_size" value: "3"}'), "minimum_segment_size"),
    ],
)
def test_tuning_that_cannot_be_used_is_a_warning(root, text, named):
    (warning,) = load(root, text).warnings
    assert named in warning and warning.endswith("is ignored")


def test_numbers_that_stand_for_no_limit_are_capped(root):
    policy = f"default_queue_policy {{max_queue_size: {2**32 - 1} default_timeout_microseconds: {2**64 - 1}}}"
    settings = load(root, f"max_batch_size: 1000000 dynamic_batching {{{policy}}}").settings
    assert (settings.batch_size, settings.job_queue_size, settings.client_timeout_ms) == (65536, 2**31 - 1, 2**31 - 1)


def test_a_key_that_needs_batching_is_told_why_there_is_none(root):
    write(root / "model-config.yaml", "padBatchTo: [4]")
    with pytest.raises(LoadError, match=r"padBatchTo needs batching, but .* max_batch_size 8 but no dynamic_batching"):
        load(root, "max_batch_size: 8" + TENSORS)
    write(root / "model-config.yaml", "batchSize: 0")
    assert read(root)[0].unbatched_reason == ""


def test_a_parameter_names_a_built_in_handler_but_never_code(root):
    write(root / "own.py", "")
    assert load(root, parameter("handler", "text_embedder")).settings.handler == "text_embedder"
    spec = load(root, parameter("handler", "own.py"))
    assert spec.settings.handler is None and "is ignored" in spec.warnings[0]


def checksum(key, digest):
    return f'model_repository_agents {{agents {{name: "checksum" parameters {{key: "{key}" value: "{digest}"}}}}}}'


def test_checksums_are_verified_and_shown(root):
    assert load(root, checksum("sha256:1/net.onnx", hashlib.sha256(GRAPH).hexdigest().upper())).warnings == ()
    digest = hashlib.md5(GRAPH).hexdigest()
    view = model_config_json(load(root, checksum("MD5:1/model.onnx", digest)), facts([], [], 0))
    assert view["model_repository_agents"]["agents"][0]["parameters"] == {"MD5:1/model.onnx": digest}
    write(root / "1/model.onnx", GRAPH + b"\0")
    for key, cause in [
        ("MD5:1/model.onnx", f"does not match: expected '{digest}'"),
        ("MD5:2/model.onnx", "the file is missing"),
        ("MD5:../m/1/net.onnx", "inside the model's folder"),
        ("CRC:1/net.onnx", "one of MD5"),
        ("1/net.onnx", "expected a key such as"),
    ]:
        with pytest.raises(LoadError, match=f"^config.pbtxt: the checksum '{key}'.*{cause}"):
            load(root, checksum(key, digest))


def labelled(root, content, dims=3):
    write(root / "labels.txt", content)
    return load(root, f'output {{name: "y" data_type: TYPE_FP32 dims: {dims} label_filename: "labels.txt"}}')


@pytest.mark.parametrize("dims", [3, [-1, 3], [3, 1, 1]])
@pytest.mark.parametrize(
    "content",
    [
        "cat\ndog\nbird",
        "\ufeffcat\r\ndog\r\nbird\r\n\r\n",
        "cat\rdog\rbird\r",
        "cat\r\r\ndog\r\r\nbird\r\r\n",
        "\ncat \n\n\tdog\n \nbird\n",
    ],
)
def test_label_files_as_people_save_them_read_the_same(root, content, dims):
    spec = labelled(root, content, dims)
    assert (spec.outputs[0].labels, spec.warnings) == (("cat", "dog", "bird"), ())


def test_a_blank_line_is_a_class_only_where_the_count_says_so(root):
    assert labelled(root, "cat\n\nbird\n").outputs[0].labels == ("cat", "", "bird")
    for dims in (4, -1):
        with pytest.raises(LoadError, match=r"'labels.txt', line 2: a blank line"):
            labelled(root, "cat\n\nbird\n", dims)


def test_a_label_file_that_does_not_fit_or_cannot_be_read_says_why(root):
    for count, content in ((4, "background\ncat\ndog\nbird\n"), (2, "dog\nbird\n")):
        with pytest.raises(LoadError, match=rf"has {count} labels for the dims \[3\]"):
            labelled(root, content)
    assert labelled(root, "dog\nbird\n\n").outputs[0].labels == ("dog", "bird")
    with pytest.raises(LoadError, match=r"'labels.txt': looks like UTF-16"):
        labelled(root, "cat\ndog\nbird\n".encode("utf-16"))
    (root / "labels.txt").rename(root / "Labels.TXT")
    with pytest.raises(LoadError, match=r"missing; the folder has 'Labels.TXT'"):
        read(root)


def test_hints_are_warnings_and_are_not_claimed(root):
    spec = load(root, 'name: "other" runtime: "mine" optimization {eager_batching: true}')
    assert [text.split()[1] for text in spec.warnings] == ["runtime", "optimization.eager_batching", "name"]
    assert not model_config_json(spec, facts([], [], 0))["runtime"]


@pytest.mark.parametrize(
    ("text", "yaml"),
    [
        ('backend: "python" model_transaction_policy {decoupled: true} response_cache {enable: true}', "{}"),
        ("sequence_batching {}", "responseCache: true"),
        ("response_cache {enable: true}", "state: {h: hn}"),
    ],
)
def test_a_model_with_state_or_many_responses_cannot_be_cached(root, text, yaml):
    write(root / "1" / "model.py", "")
    write(root / "model-config.yaml", yaml)
    with pytest.raises(LoadError, match="Response Cache does not currently support"):
        load(root, text)


LEVELS = """priority_levels: 3 default_priority_level: 2
default_queue_policy {timeout_action: DELAY default_timeout_microseconds: 5000 max_queue_size: 9}
priority_queue_policy {key: 1 value {allow_timeout_override: true}}"""


@pytest.mark.parametrize("size", [0, 8])
def test_levels_are_shown_as_they_apply_and_load_back(root, size):
    spec = load(root, f"max_batch_size: {size} {TENSORS} dynamic_batching {{{LEVELS}}}")
    assert not spec.warnings and spec.levels.default_under(spec.settings) == QueuePolicy(9, 5, True, False)
    assert spec.levels.policies == {1: QueuePolicy(1024, 300_000)}
    view = model_config_json(spec, facts([], [], size))
    assert view["dynamic_batching"]["default_queue_policy"]["timeout_action"] == "DELAY"
    assert read(root, config_json=json.dumps(view))[0].levels == spec.levels
    write(root / "model-config.yaml", "clientTimeoutInMills: 70\njobQueueSize: 4")
    assert spec.levels.default_under(read(root)[0].settings) == QueuePolicy(4, 70, False, False)


@pytest.mark.parametrize(
    ("text", "fragment"),
    [
        ("priority_levels: 2", "default priority level must be in range"),
        ("priority_levels: 2 default_priority_level: 3", "default priority level must be in range"),
        (LEVELS + " priority_queue_policy {key: 4 value {}}", "policy must have priority level in range"),
        (LEVELS + " preserve_ordering: true", "Only one priority level is allowed"),
        ("preserve_ordering: true default_queue_policy {timeout_action: DELAY}", "can not have DELAY"),
    ],
)
def test_levels_that_triton_refuses_are_refused(root, text, fragment):
    with pytest.raises(LoadError, match=fragment):
        load(root, f"dynamic_batching {{{text}}}")


def test_the_yaml_wins_over_the_file_and_an_override_over_both(root, full):
    write(root / "model-config.yaml", "deviceType: cpu\nbatchSize: 2\nmaxWorkers: 1")
    settings = read(root)[0].settings
    assert (settings.batch_size, settings.min_workers, settings.max_batch_delay_ms) == (2, 1, 1.5)
    assert (settings.tensorrt, settings.device_ids, settings.preferred_batch_sizes) == (None, (), ())
    settings = read(root, config_json='{"max_batch_size": "16"}')[0].settings
    assert (settings.batch_size, settings.device_type, settings.max_batch_delay_ms) == (16, "cpu", 0)


@pytest.mark.parametrize(
    "text", ["", "[]", "{", '{"nope": 1}', '{"input": 3}', '{"input": [null]}', '{"name": "\\ud800"}', '{"a":' * 5000]
)
def test_a_bad_override_is_a_load_error(root, text):
    with pytest.raises(LoadError, match=r"^the config override"):
        read(root, config_json=text)


def test_the_json_view_is_tritons_and_loads_back_unchanged(root, full):
    tensors = [TensorSpec(item.name, item.datatype, item.shape, item.optional) for item in full.inputs + full.outputs]
    view = model_config_json(full, facts(tensors[:2], tensors[2:], 8))
    assert view["max_batch_size"] == 8
    assert view["input"][0] | {"dims": [1], "format": "FORMAT_NCHW", "reshape": {"shape": []}} == view["input"][0]
    assert view["dynamic_batching"]["max_queue_delay_microseconds"] == 1500
    assert view["model_warmup"][0]["inputs"]["x"]["dims"] == [1]
    assert view["batch_input"] == []
    assert not {"sequence_batching", "response_cache", "model_transaction_policy"} & set(view)
    (again,) = read(root, config_json=json.dumps(view))
    settings = structs.replace(again.settings, device_ids=(0, 1, 0, 1))
    assert sorted(again.settings.device_ids) == [0, 0, 1, 1]
    assert structs.replace(again, triton_config=full.triton_config, settings=settings) == full


@pytest.mark.parametrize(
    ("shape", "size", "max_batch_size", "dims"),
    [((-1, 4), 32, 32, [4]), ((-1,), 32, 32, []), ((-1, 4), 0, 0, [-1, 4]), ((), 0, 0, []), ((1, 4), 0, 0, [1, 4])],
)
def test_a_model_without_a_config_keeps_its_shapes_and_versions_when_sent_back(root, shape, size, max_batch_size, dims):
    spec = read(lay_out(root, "2/net.onnx"))[-1]
    found = facts([TensorSpec("x", "FP32", shape)], [TensorSpec("y", "BYTES", shape)], size)
    config = model_config(spec, found)
    assert (config.max_batch_size, list(config.input[0].dims)) == (max_batch_size, dims)
    assert config.HasField("dynamic_batching") == bool(size)
    _, again = read(root, config_json=json.dumps(model_config_json(spec, found)))
    assert (again.inputs[0].shape, again.outputs[0].datatype, again.settings.batch_size) == (shape, "BYTES", size)


def test_a_handlers_signature_is_not_declared_for_its_graph(root):
    write(root / "model-config.yaml", "handler: text_embedder")
    found = facts([TensorSpec("data", "BYTES", (-1,))], [TensorSpec("result", "BYTES", (-1,))], 32)
    (again,) = read(root, config_json=json.dumps(model_config_json(read(root)[0], found)))
    assert (again.inputs, again.outputs, again.settings.handler) == ((), (), "text_embedder")


def test_an_output_that_cannot_be_written_is_not_hidden_when_sent_back(root):
    found = facts([TensorSpec("x", "FP32", (-1,))], [TensorSpec("y", "FP32", (-1,)), TensorSpec("z", "FP32", None)], 0)
    (again,) = read(root, config_json=json.dumps(model_config_json(read(root)[0], found)))
    assert (len(again.inputs), again.outputs) == (1, ())


def test_tritons_engine_cache_gives_way_to_edges(root):
    accelerator = '{name: "tensorrt" parameters {key: "trt_engine_cache_enable" value: "true"}}'
    spec = load(root, f"optimization {{execution_accelerators {{gpu_execution_accelerator {accelerator}}}}}")
    assert spec.settings.tensorrt == TensorRT()
    assert "trt_engine_cache_enable" in spec.warnings[0]


@pytest.mark.parametrize(
    ("example", "text"),
    [
        ("iris", None),
        (
            "half_plus_two",
            """max_batch_size: 4 dynamic_batching {}
            input {name: "x" data_type: TYPE_FP32 dims: 1 reshape {}}
            model_warmup {batch_size: 2 inputs {key: "x" value {data_type: TYPE_FP32 dims: 1 random_data: true}}}""",
        ),
    ],
)
def test_a_real_worker_serves_the_same_signature_from_its_own_config(tmp_path, example, text):
    def loaded(spec):
        with Worker(structs.replace(start_message(Path(spec.path)), spec=spec)) as worker:
            return worker.report.facts

    root = shutil.copytree(Path(examples_path(), example), tmp_path / "m")
    spec = load(root, text) if text else read(root)[0]
    first = loaded(spec)
    second = loaded(read(root, config_json=json.dumps(model_config_json(spec, first)))[0])
    assert second.signature == first.signature
    assert second.batching.size == first.batching.size > 0
