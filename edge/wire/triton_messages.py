"""tritonclient's protobuf message classes, without its client."""

import builtins
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from typing import Any

_PACKAGE = "tritonclient.grpc"


def _load(name: str, **siblings: Any) -> Any:
    """Runs one generated module of the package, but not the package's `__init__`, which imports numpy and grpc.

    `sys.modules` is left alone, and protobuf gives the same classes to an ordinary import before or after.
    """

    def import_module(wanted: str, *arguments: Any) -> Any:
        return SimpleNamespace(**siblings) if wanted == _PACKAGE else builtins.__import__(wanted, *arguments)

    root = find_spec("tritonclient")
    folders = [f"{folder}/grpc" for folder in (root and root.submodule_search_locations) or ()]
    spec = PathFinder.find_spec(f"{_PACKAGE}.{name}", folders)
    if spec is None or spec.loader is None:
        # A frozen build keeps its modules in an archive.
        return getattr(builtins.__import__(_PACKAGE, fromlist=[name]), name)
    module = module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_module}
    spec.loader.exec_module(module)
    return module


model_config_pb2 = _load("model_config_pb2")
service_pb2 = _load("service_pb2", model_config_pb2=model_config_pb2)
