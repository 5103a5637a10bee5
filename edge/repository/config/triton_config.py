"""Reads Triton's model configuration: which files and versions, and the tensors and warm-ups that it declares."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any, cast

from google.protobuf import json_format, text_format
from msgspec import structs

from edge.core.errors import LoadError, quoted
from edge.core.spec import DeclaredTensor, ModelSpec, Warmup, WarmupInput
from edge.core.tensors import ITEM_BYTES, Datatype, Shape
from edge.repository.config import python_model, triton_tuning
from edge.repository.config.op_libraries import refuse_absolute
from edge.repository.config.schema import nearest_key
from edge.repository.config.settings import ENSEMBLE_KEYS, Layer
from edge.repository.config.triton_ensemble import read_ensemble
from edge.repository.config.triton_files import check_file_name, read_checksums, read_labels, verify
from edge.repository.config.triton_sequences import read_sequencing
from edge.repository.folders import TRITON_FILE
from edge.repository.names import version_order
from edge.repository.text_file import read_text
from edge.wire.triton_messages import model_config_pb2

PLATFORM = "onnxruntime_onnx"
BACKEND = "onnxruntime"
_OVERRIDE = "the config override"
_UNKNOWN_FIELD = re.compile(r'Message type "([\w.]+)" has no field named')


class TritonConfig:
    """A `ModelConfig` message that has been checked against the model's folder, and what it says in Edge's terms."""

    def __init__(self, message: Any, label: str, name: str, root: Path) -> None:
        self.ensemble = read_ensemble(message, name)
        self.is_python = not self.ensemble and python_model.is_python(message, root)
        if self.is_python:
            python_model.complete(message)
        if fields := list(_unsupported(message)):
            verb, them = ("is", "it") if len(fields) == 1 else ("are", "them")
            listed = ", ".join(fields)
            raise LoadError(f"{listed} {verb} not supported, and the model would answer differently without {them}")
        if message.max_batch_size < 0:
            raise LoadError(f"max_batch_size: expected 0 or more, got {message.max_batch_size}")
        self.message, self.is_override = message, label == _OVERRIDE
        self.file_name: str = message.default_model_filename
        check_file_name("default_model_filename", self.file_name)
        self.checksums = read_checksums(message, root)
        for checksum in self.checksums:
            verify(checksum, Path(checksum.path))
        policy = message.version_policy
        # Written out, so that `/config` shows it even for an empty file.
        if policy.WhichOneof("policy_choice") in (None, "latest"):
            policy.latest.num_versions = policy.latest.num_versions or 1
        values, self.session, warnings = (python_model.read_tuning if self.is_python else triton_tuning.read)(message)
        self.levels = triton_tuning.read_levels(message)
        if self.ensemble:
            values = {key: value for key, value in values.items() if key in ENSEMBLE_KEYS}
        if libraries := _libraries(message):
            values["customOps"] = libraries
        if message.name and message.name != name:
            warnings.append(f"name {quoted(message.name)} is ignored; the model is served as {name}")
        self.warmups = tuple(_warmups(message, root, warnings))
        self.inputs, self.outputs = declared_tensors(message, root)
        self.declared_batch_size = message.max_batch_size or (0 if self.inputs and self.outputs else None)
        self.sequencing = None
        if message.HasField("sequence_batching"):
            self.sequencing = read_sequencing(message, root, _datatype)
        self.layer = Layer(label, values, tuple(f"{label}: {each}" for each in warnings), _why_unbatched(message))

    def select_versions(self, present: Sequence[str]) -> list[str]:
        ordered = sorted(present, key=version_order)
        policy = self.message.version_policy
        if policy.HasField("all"):
            return ordered
        if not policy.HasField("specific"):
            return ordered[-policy.latest.num_versions :]
        wanted = {str(version) for version in policy.specific.versions}
        if not wanted or not wanted <= set(present):
            raise LoadError(
                f"{self.layer.label}: version_policy asks for the versions [{', '.join(sorted(wanted))}], "
                f"but the model has [{', '.join(ordered)}]"
            )
        return [version for version in ordered if version in wanted]

    def leaving_batching_open(self) -> "TritonConfig":
        """With a scalar or a moved batch axis, `/config` says `max_batch_size: 0` even for a model that batches."""
        if self.declared_batch_size != 0:
            return self
        other = copy(self)
        values = {key: value for key, value in self.layer.values.items() if key != "batchSize"}
        other.layer, other.declared_batch_size = structs.replace(self.layer, values=values), None
        return other

    def describe(self, spec: ModelSpec) -> ModelSpec:
        """Adds all that is not a setting."""
        message = self.message.SerializeToString(deterministic=True)
        spec = structs.replace(spec, session=self.session, checksums=self.checksums, triton_config=message)
        spec = structs.replace(spec, levels=self.levels)
        if self.is_python:
            spec = structs.replace(spec, backend="python")
        if self.ensemble:
            spec = structs.replace(spec, backend="ensemble", ensemble=self.ensemble)
        if self.sequencing and (spec.settings.handler or spec.settings.padding):
            raise LoadError(f"{self.layer.label}: sequence_batching cannot be combined with a handler or padding")
        triton_tuning.check_cache(self.message, spec.settings)
        # A handler model's `/config` shows the handler's one input, of files, which the graph does not have.
        if self.is_override and spec.settings.handler and [item.datatype for item in self.inputs] == ["BYTES"]:
            return spec
        return structs.replace(
            spec,
            inputs=self.inputs,
            outputs=self.outputs,
            warmups=self.warmups,
            sequencing=self.sequencing,
            declared_batch_size=self.declared_batch_size,
        )


def read(name: str, root: Path, config_json: str | None) -> TritonConfig:
    """The override in `config_json`, or else the `config.pbtxt` in `root`. Raises LoadError."""
    label = TRITON_FILE if config_json is None else _OVERRIDE
    message = _own_message(root) if config_json is None else _parse_override(config_json, root)
    try:
        if config_json is not None and python_model.is_python(message, root):
            python_model.check_override(message, _own_message(root), root)
        return TritonConfig(message, label, name, root)
    except LoadError as error:
        raise LoadError(f"{label}: {error}") from None


def declared_tensors(message: Any, root: Path) -> tuple[tuple[DeclaredTensor, ...], tuple[DeclaredTensor, ...]]:
    """Its inputs and its outputs. Raises LoadError."""
    return _tensors(message, "input", root), _tensors(message, "output", root)


def _own_message(root: Path) -> Any:
    """A Python model may do without the file."""
    file = root / TRITON_FILE
    return _parse(file) if os.path.lexists(file) else model_config_pb2.ModelConfig()


def _parse(file: Path) -> Any:
    text = read_text(file, file.name)
    try:
        return text_format.Parse(text, model_config_pb2.ModelConfig())
    except text_format.ParseError as error:
        number = error.GetLine()
        where = f", line {number}" if number else ""
        raise LoadError(f"{file.name}{where}: {_explain(error, text)}") from None


def _explain(error: text_format.ParseError, text: str) -> str:
    """protobuf's message, unless that is about an unknown field, of which it gives only the first word."""
    problem, line, column = str(error).split(" : ", 1)[-1], error.GetLine(), error.GetColumn()
    unknown = _UNKNOWN_FIELD.search(problem)
    key = unknown and line and column and re.match(r"\w[\w \t.-]*", text.split("\n")[line - 1][column - 1 :])
    if not (unknown and key):
        return _one_line(problem)
    fields = model_config_pb2.DESCRIPTOR.pool.FindMessageTypeByName(unknown[1]).fields_by_name
    nearest = nearest_key(key[0], fields, cutoff=0.7)
    advice = f"did you mean {nearest}?" if nearest else f"the fields here are {', '.join(fields)}"
    return f"unknown field {quoted(key[0].rstrip())}; {advice}"


def _parse_override(text: str, root: Path) -> Any:
    if not text.lstrip().startswith("{"):
        raise LoadError(f"{_OVERRIDE}: expected a JSON object, got {quoted(text)}")
    try:
        message = json_format.Parse(text, model_config_pb2.ModelConfig())
    except json_format.ParseError as error:
        raise LoadError(f"{_OVERRIDE}: {_one_line(str(error))}") from None
    # What `/config` shows can be sent back, with the paths that the operator wrote.
    if outside := [path for path in _libraries(message) if os.path.isabs(path)]:
        own = _libraries(_parse(root / TRITON_FILE)) if (root / TRITON_FILE).is_file() else []
        refuse_absolute((path for path in outside if path not in own), _OVERRIDE)
    return message


def _libraries(message: Any) -> list[str]:
    return list(message.model_operations.op_library_filename)


def _one_line(text: str) -> str:
    line = text.partition("\n")[0]
    return ascii(line[:300])[1:-1].replace("\\'", "'")


def _why_unbatched(message: Any) -> str:
    """For a config whose batch size comes out as 0."""
    if size := message.max_batch_size:
        return f"the Triton config has max_batch_size {size} but no dynamic_batching; add 'dynamic_batching {{}}' to it"
    return "the Triton config has a max_batch_size of 0, or none"


def _unsupported(message: Any) -> Iterator[str]:
    is_python = message.backend == python_model.BACKEND
    is_onnx = not (is_python or message.HasField("ensemble_scheduling"))
    for field, expected in (("platform", PLATFORM), ("backend", BACKEND)) if is_onnx else ():
        if getattr(message, field) not in ("", expected):
            raise LoadError(
                f"{field} {quoted(getattr(message, field))} is not supported; Edge serves only ONNX ('{expected}') "
                "and Python models"
            )
    used = {
        "batch_input": message.batch_input,
        "batch_output": message.batch_output,
        "cc_model_filenames": message.cc_model_filenames,
        "model_transaction_policy.decoupled": message.model_transaction_policy.decoupled and not is_python,
    }
    yield from (field for field, value in used.items() if value)
    for tensor in (*message.input, *message.output):
        for field in ("allow_ragged_batch", "is_shape_tensor", "is_non_linear_format_io"):
            if getattr(tensor, field, False) and not (is_python and field == "allow_ragged_batch"):
                yield f"{field} (on {quoted(tensor.name)})"


def _tensors(message: Any, kind: str, root: Path) -> tuple[DeclaredTensor, ...]:
    batch_axis = (-1,) if message.max_batch_size else ()
    tensors: dict[str, DeclaredTensor] = {}
    for item in getattr(message, kind):
        where = f"{kind} {quoted(item.name)}"
        if not item.name or item.name in tensors:
            raise LoadError(f"{where}: each {kind} needs a name of its own")
        dims, reshape = _shape(where, item.dims, least=-1), None
        if item.HasField("reshape"):
            reshape = _shape(where, item.reshape.shape, least=-1)
            # With the same number of -1 axes, the products are equal exactly when the fixed sizes agree.
            if math.prod(dims) != math.prod(reshape) or dims.count(-1) != reshape.count(-1):
                raise LoadError(f"{where}: dims {list(dims)} and reshape {list(reshape)} hold different sizes")
        label_file = getattr(item, "label_filename", "")
        tensors[item.name] = DeclaredTensor(
            item.name,
            _datatype(where, item.data_type),
            batch_axis + dims,
            reshape=None if reshape is None else batch_axis + reshape,
            optional=getattr(item, "optional", False),
            labels=read_labels(root, label_file, dims) if label_file else None,
        )
    return tuple(tensors.values())


def _shape(where: str, dims: Sequence[int], *, least: int) -> Shape:
    if any(size < least for size in dims):
        raise LoadError(f"{where}: expected sizes of {least} or more, got {list(dims)}")
    return tuple(dims)


def _datatype(where: str, number: int) -> Datatype:
    known = model_config_pb2.DESCRIPTOR.enum_types_by_name["DataType"].values_by_number.get(number)
    name = known.name.removeprefix("TYPE_").replace("STRING", "BYTES") if known else ""
    if name not in ITEM_BYTES:
        raise LoadError(f"{where}: data_type is missing or unknown; expected one such as TYPE_FP32")
    return cast(Datatype, name)


def _warmups(message: Any, root: Path, warnings: list[str]) -> Iterator[Warmup]:
    for entry in message.model_warmup:
        where = f"model_warmup {quoted(entry.name)}"
        if not entry.batch_size:
            warnings.append(f"{where} is skipped, as in Triton, because it has no batch_size")
        elif not message.max_batch_size and not message.input:
            warnings.append(f"{where} is skipped; give max_batch_size or the inputs, so that its dims are clear")
        elif entry.batch_size > max(message.max_batch_size, 1):
            raise LoadError(f"{where}: batch_size {entry.batch_size} is over max_batch_size {message.max_batch_size}")
        else:
            batch_axis = (entry.batch_size,) if message.max_batch_size else ()
            inputs = [
                WarmupInput(
                    name,
                    _datatype(where, item.data_type),
                    batch_axis + _shape(where, item.dims, least=0),
                    _warmup_source(where, item, root),
                )
                for name, item in sorted(entry.inputs.items())
            ]
            yield Warmup(entry.name, tuple(inputs), max(entry.count, 1))


def _warmup_source(where: str, item: Any, root: Path) -> str:
    kind = item.WhichOneof("input_data_type")
    if kind is None:
        raise LoadError(f"{where}: each input needs zero_data, random_data or input_data_file")
    if kind != "input_data_file":
        return "zeros" if kind == "zero_data" else "random"
    check_file_name(kind, item.input_data_file)
    file = root / "warmup" / item.input_data_file
    if not file.is_file():
        raise LoadError(f"{where}: {quoted(file.relative_to(root))} is missing")
    return str(file)
