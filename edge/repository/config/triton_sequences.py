"""Reads `sequence_batching` of a Triton configuration, and writes it for `/config`. Errors have Triton's fragments."""

import struct
from collections import Counter
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import Any, cast

from edge.core.errors import LoadError, quoted
from edge.core.sequences import Control, ControlKind, Sequencing, State
from edge.core.spec import DEFAULT_BATCH_SIZE, LARGEST_NUMBER, ModelSpec
from edge.core.tensors import ITEM_BYTES, Datatype, Shape, pack_strings, unpack_strings
from edge.repository.config.triton_files import check_file_name

#: Takes where a `data_type` stands, and its number. Raises LoadError.
ReadDatatype = Callable[[str, int], Datatype]
_FLAG_FORMS: dict[str, tuple[Datatype, str]] = {
    "int32_false_true": ("INT32", "<i"), "fp32_false_true": ("FP32", "<f"), "bool_false_true": ("BOOL", "?"),
}  # fmt: skip
_FLAG_FIELDS = "'int32_false_true', 'fp32_false_true' or 'bool_false_true'"
_ID_DATATYPES = ("UINT64", "INT64", "UINT32", "INT32", "BYTES")
_DEFAULT_IDLE_S = 1.0


def read_sequencing(message: Any, root: Path, datatype: ReadDatatype) -> Sequencing:
    """Raises LoadError."""
    batching = message.sequence_batching
    if batching.iterative_sequence:
        raise LoadError("iterative_sequence is not supported, and the model would answer differently without it")
    if batching.state and message.model_transaction_policy.decoupled:
        raise LoadError("sequence_batching.state is not supported for a decoupled model; keep the state in the model")
    if not 0 <= (share := batching.direct.minimum_slot_utilization) <= 1:
        raise LoadError(f"sequence batching minimum slot utilization must be in the range [0, 1], got {share:g}")
    controls = tuple(_control(item.name, each, datatype) for item in batching.control_input for each in item.control)
    states = tuple(_state(item, bool(message.max_batch_size), root, datatype) for item in batching.state)
    for kind in _repeated([control.kind for control in controls]):
        raise LoadError(f"sequence batching specifies multiple CONTROL_SEQUENCE_{kind} tensors")
    for name in _repeated([control.name for control in controls]):
        raise LoadError(f"sequence batching control tensor {quoted(name)} is specified for multiple control kinds")
    for name in _repeated([*(control.name for control in controls), *(state.input_name for state in states)]):
        raise LoadError(f"state input name {quoted(name)} is specified more than once")
    slots = max(message.max_batch_size, 1)
    if batching.HasField("oldest"):
        slots = max(batching.oldest.max_candidate_sequences, 0) or slots
    return Sequencing(controls, states, slots, keeps_rows=not batching.HasField("oldest"))


def sequence_settings(message: Any) -> dict[str, Any]:
    """Under their camelCase keys. Both strategies batch up to `max_batch_size`."""
    batching, size = message.sequence_batching, min(message.max_batch_size, 65536)
    idle_s = min(batching.max_sequence_idle_microseconds / 1e6, LARGEST_NUMBER)
    values: dict[str, Any] = {"sequenceIdleTimeout": idle_s or _DEFAULT_IDLE_S}
    if not size and message.input and message.output:
        return values | {"batchSize": 0}
    values |= {"batchSize": size} if size else {}
    most, delay_us = size or DEFAULT_BATCH_SIZE, batching.oldest.max_queue_delay_microseconds
    preferred = {rows for rows in batching.oldest.preferred_batch_size if 1 <= rows < most}
    if share := batching.direct.minimum_slot_utilization:
        # The batch leaves with this many rows, or with any more.
        preferred, delay_us = (
            set(range(max(1, round(share * most)), most)),
            batching.direct.max_queue_delay_microseconds,
        )
    values |= {"preferredBatchSizes": sorted(preferred)} if preferred else {}
    return values | {"maxBatchDelay": min(delay_us / 1000, LARGEST_NUMBER)}


def show_sequencing(config: Any, given: Any, spec: ModelSpec) -> None:
    """Fills in a `ModelConfig` for `/config`. The states of `model-config.yaml` have no form in it, and stay out."""
    batching, settings = config.sequence_batching, spec.settings
    batching.CopyFrom(given.sequence_batching)
    batching.max_sequence_idle_microseconds = round(settings.sequence_idle_timeout_s * 1e6)
    if not given.HasField("sequence_batching"):
        batching.oldest.max_candidate_sequences = settings.max_sequences
    if batching.HasField("oldest") and config.max_batch_size:
        batching.oldest.preferred_batch_size[:] = settings.preferred_batch_sizes or [config.max_batch_size]
        batching.oldest.max_queue_delay_microseconds = round(settings.max_batch_delay_ms * 1000)


def _repeated(names: list[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _control(name: str, control: Any, datatype: ReadDatatype) -> Control:
    if not name:
        raise LoadError("sequence batching control tensor must have a name")
    known = control.DESCRIPTOR.enum_types_by_name["Kind"].values_by_number.get(control.kind)
    if known is None:
        raise LoadError(f"control input {quoted(name)}: expected a kind such as CONTROL_SEQUENCE_START")
    kind, where = cast(ControlKind, known.name.rpartition("_")[2]), f"for {known.name} of {quoted(name)}"
    fields = [field for field in _FLAG_FORMS if getattr(control, field)]
    if kind == "CORRID":
        if fields:
            raise LoadError(f"sequence batching must not specify either {_FLAG_FIELDS} {where}")
        if (id_datatype := datatype(f"control input {quoted(name)}", control.data_type)) not in _ID_DATATYPES:
            raise LoadError(f"unexpected control data type {where}; expected a 32- or 64-bit integer, or TYPE_STRING")
        return Control(name, kind, id_datatype)
    if len(fields) != 1:
        problem = "specifies more than one from" if fields else "must specify either"
        raise LoadError(f"sequence batching {problem} {_FLAG_FIELDS} {where}")
    (flag_datatype, form), values = _FLAG_FORMS[fields[0]], getattr(control, fields[0])
    if len(values) != 2:
        raise LoadError(f"sequence batching control '{fields[0]}' must have exactly 2 entries {where}")
    return Control(name, kind, flag_datatype, struct.pack(form, values[0]), struct.pack(form, values[1]))


def _state(item: Any, has_batch_axis: bool, root: Path, datatype: ReadDatatype) -> State:
    where, dims = f"state {quoted(item.input_name)}", tuple(item.dims)
    if not (item.input_name and item.output_name) or min(dims, default=0) < -1:
        raise LoadError(f"{where}: expected an input_name, an output_name, and dims of -1 or more")
    own_datatype, initial_dims, data = datatype(where, item.data_type), tuple(map(abs, dims)), None
    if len(item.initial_state) > 1:
        raise LoadError(f"{where}: initial_state must contain exactly one or zero element")
    for initial in item.initial_state:
        initial_dims = tuple(initial.dims)
        if initial.data_type != item.data_type:
            raise LoadError(f"{where}: the data type used for 'initial_state' does not match the state data type")
        if not initial.name:
            raise LoadError(f"{where}: Field 'name' must be set when using initial_state")
        if min(initial_dims, default=0) < 0:
            raise LoadError(f"{where}: initial_state contains variable dimensions")
        if len(dims) != len(initial_dims) or any(a not in (-1, b) for a, b in zip(dims, initial_dims, strict=True)):
            raise LoadError(f"{where}: the dims {list(initial_dims)} of initial_state do not fit {list(dims)}")
        if initial.WhichOneof("state_data") == "data_file":
            data = _initial_data(where, root, initial.data_file, own_datatype, initial_dims)
    shape, initial_shape = (-1,) * has_batch_axis + dims, (1,) * has_batch_axis + initial_dims
    return State(item.input_name, item.output_name, own_datatype, shape, initial_shape, data)


def _initial_data(where: str, root: Path, file_name: str, datatype: Datatype, shape: Shape) -> bytes:
    check_file_name("data_file", file_name)
    label, count = quoted(f"initial_state/{file_name}"), prod(shape)
    try:
        data = (root / "initial_state" / file_name).read_bytes()
    except OSError as error:
        raise LoadError(f"{where}: {label} cannot be read: {error.strerror}") from None
    if datatype != "BYTES":
        if len(data) != (size_bytes := count * ITEM_BYTES[datatype]):
            raise LoadError(f"{where}: initial_state setting expects {size_bytes} bytes, but {label} has {len(data)}")
        return data
    try:
        elements = unpack_strings(data)
    except struct.error:
        elements = []
    if len(elements) != count or pack_strings(elements) != data:
        raise LoadError(f"{where}: initial_state setting expects {count} strings in {label}, each after its length")
    return data
