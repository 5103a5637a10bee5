"""Server reflection, from which tools such as grpcurl learn the services. Its two versions differ only in name."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from edge.api.grpc.control import SERVICE
from edge.api.grpc.health import HEALTH_SERVICE

_NOT_FOUND, _UNIMPLEMENTED = 5, 12
# As much of reflection.proto as is used: for each message, its fields' numbers, names and types. `*` repeats.
_MESSAGES = {
    "ServerReflectionRequest": ["1 host string", "3 filename string", "4 symbol string", "7 list_services string"],
    "Response": ["1 host string", "2 request ServerReflectionRequest", "4 files Files", "6 list List", "7 error Error"],
    "Files": ["1 descriptors *bytes"],
    "List": ["1 services *Service"],
    "Service": ["1 name string"],
    "Error": ["1 code int32", "2 message string"],
}


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="reflection.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, kind in map(str.split, fields):
            label = "LABEL_REPEATED" if kind.startswith("*") else "LABEL_OPTIONAL"
            kind = kind.lstrip("*")
            types: dict[str, Any] = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(number=int(number), name=name, label=label, **types)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _message_classes()
ReflectionRequest = _CLASSES["ServerReflectionRequest"]


async def reflect(request: Any) -> Any:
    pool: Any = descriptor_pool.Default()
    try:
        if request.HasField("list_services"):
            answer: Any = {"list": {"services": [{"name": HEALTH_SERVICE}, {"name": SERVICE}]}}
        elif request.HasField("filename"):
            answer = _with_imports(pool.FindFileByName(request.filename))
        elif request.HasField("symbol"):
            # The pool knows a method only by its service.
            owner = request.symbol.rpartition(".")[0]
            answer = _with_imports(
                pool.FindFileContainingSymbol(owner if owner in (HEALTH_SERVICE, SERVICE) else request.symbol)
            )
        else:
            answer = {"error": {"code": _UNIMPLEMENTED, "message": "no message here has extensions"}}
    except (KeyError, TypeError):
        answer = {"error": {"code": _NOT_FOUND, "message": "no such file or symbol"}}
    return _CLASSES["Response"](host=request.host, request=request, **answer)


def _with_imports(file: Any) -> Any:
    return {"files": {"descriptors": [each.serialized_pb for each in (file, *file.dependencies)]}}
