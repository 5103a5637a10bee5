"""tritonclient's protobuf message classes, without its client, which imports numpy and grpc."""

import importlib
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pool, message_factory


def _load(module: str, proto_file: bytes) -> Any:
    """The messages of one generated module, built from the descriptor that is a constant in its code.

    The module is not run, since importing it or its sibling would run the package's `__init__`. protobuf gives the
    same classes to an ordinary import before or after.
    """
    name, root = f"tritonclient.grpc.{module}", find_spec("tritonclient")
    folders = [f"{folder}/grpc" for folder in (root and root.submodule_search_locations) or ()]
    spec: Any = PathFinder.find_spec(name, folders)
    constants = spec.loader.get_code(name).co_consts if spec else ()
    # A serialised descriptor opens with a tag, a length and its file's name.
    serialized = next((each for each in constants if isinstance(each, bytes) and each.startswith(proto_file, 2)), None)
    if serialized is None:
        # A frozen build may keep its modules in an archive.
        return importlib.import_module(name)
    file = descriptor_pool.Default().AddSerializedFile(serialized)
    classes = {key: message_factory.GetMessageClass(each) for key, each in file.message_types_by_name.items()}
    return SimpleNamespace(DESCRIPTOR=file, **classes)


model_config_pb2 = _load("model_config_pb2", b"model_config.proto")
service_pb2 = _load("service_pb2", b"grpc_service.proto")
