"""The JSON shapes of the Open Inference Protocol, for decoding, encoding and the OpenAPI document."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from edge.core.tensors import Datatype

# Tensor values never become Python objects. In a decoded Struct this field holds the span that `tensor_json.scan` left
# in their place, and in one that is about to be encoded it holds their JSON as `msgspec.Raw`.
TensorData = Annotated[
    list[bool | int | float | str | list[Any]] | None,
    Meta(
        description="The values in row-major order, flat or nested as `shape` is but for axes of size 1: booleans for "
        "BOOL, strings for BYTES and numbers otherwise, with `NaN`, `Infinity` and `-Infinity` as bare words. Replies "
        "are flat. Left out when the tensor is binary."
    ),
]
TensorName = Annotated[str, Meta(description="The tensor's name in the model's metadata.")]
TensorShape = Annotated[tuple[int, ...], Meta(description="The size of each axis; empty for a scalar.")]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class SharedMemoryParameters(Struct, frozen=True, gc=False, omit_defaults=True):
    shared_memory_region: Annotated[
        str | None, Meta(description="The registered region that holds this tensor's bytes, in place of the body.")
    ] = None
    shared_memory_byte_size: Annotated[Count | None, Meta(description="Its size there, or the room for it.")] = None
    shared_memory_offset: Annotated[Count | None, Meta(description="Where it starts in the region.")] = None


class TensorParameters(SharedMemoryParameters, frozen=True):
    """Other keys are ignored."""

    binary_data_size: Annotated[
        Count | None, Meta(description="In place of `data`: the number of this tensor's bytes after the JSON.")
    ] = None


class OutputParameters(SharedMemoryParameters, frozen=True):
    """Other keys are ignored."""

    binary_data: Annotated[bool | None, Meta(description="Send this output as bytes after the JSON.")] = None
    classification: Annotated[
        Count | None, Meta(description="Send this many top classes, each as `value:index[:label]`, in its place.")
    ] = None


class RequestParameters(Struct, frozen=True, gc=False, omit_defaults=True):
    """Other keys are passed on to a Python model, and else ignored."""

    binary_data_output: Annotated[bool | None, Meta(description="The default for each output's `binary_data`.")] = None
    timeout: Annotated[Count | None, Meta(description="Longest wait in the queue, in microseconds.")] = None
    priority: Annotated[
        Annotated[int, Meta(ge=0)] | None, Meta(description="The level in a model that has them; 1 is served first.")
    ] = None
    sequence_id: Annotated[
        Annotated[int, Meta(ge=0)] | str | None, Meta(description="The sequence that this request is a step of.")
    ] = None
    sequence_start: Annotated[bool | None, Meta(description="It is the sequence's first step.")] = None
    sequence_end: Annotated[bool | None, Meta(description="It is the sequence's last step.")] = None


class InferenceTensor(Struct, frozen=True, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    """An input of a request, or an output of a reply."""

    name: TensorName
    datatype: Datatype
    shape: TensorShape
    data: TensorData = None
    parameters: TensorParameters | None = None


class RequestOutput(Struct, frozen=True, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    """An output that the reply should hold."""

    name: TensorName
    parameters: OutputParameters | None = None
    datatype: Annotated[str | None, Meta(description="Ignored.")] = None
    shape: Annotated[tuple[int, ...] | None, Meta(description="Ignored.")] = None


class InferenceRequest(Struct, frozen=True, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    inputs: list[InferenceTensor]
    id: Annotated[str | None, Meta(description="Repeated in the reply.")] = None
    outputs: Annotated[list[RequestOutput] | None, Meta(description="Default: all of the model's outputs.")] = None
    parameters: RequestParameters | None = None
    model_name: Annotated[str | None, Meta(description="Ignored: the URL names the model.")] = None
    name: Annotated[str | None, Meta(description="Ignored: the URL names the model.")] = None
    model_version: Annotated[str | int | None, Meta(description="Ignored: the URL names the version.")] = None


class InferenceResponse(Struct, frozen=True, gc=False, omit_defaults=True):
    model_name: str
    model_version: Annotated[str, Meta(description="The version that answered.")]
    outputs: list[InferenceTensor]
    id: Annotated[str, Meta(description="The request's `id`, if it had one.")] = ""


class ErrorResponse(Struct, frozen=True):
    error: Annotated[str, Meta(description="What is wrong, and what was expected.")]


class ServerMetadata(Struct, frozen=True):
    name: str
    version: str
    extensions: Annotated[list[str], Meta(description="The protocol extensions that this server supports.")]


class TensorMetadataParameters(Struct, frozen=True, omit_defaults=True):
    classes: Annotated[
        tuple[str | int, ...] | None, Meta(description="The class of each position along the last axis.")
    ] = None
    columns: Annotated[tuple[str, ...], Meta(description="The names that the model's `columns` key gives.")] = ()


class TensorMetadata(Struct, frozen=True, omit_defaults=True):
    name: str
    datatype: Datatype
    shape: Annotated[tuple[int, ...], Meta(description="The size of each axis; -1 for any size.")]
    parameters: TensorMetadataParameters | None = None


class ModelMetadata(Struct, frozen=True):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    properties: Annotated[
        dict[str, str], Meta(description="Further facts, such as the model's content hash and the device in use.")
    ] = {}
