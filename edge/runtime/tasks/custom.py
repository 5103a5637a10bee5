"""Loads a user's handler from a Python file beside the model."""

import ast
import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType

from edge.core.errors import LoadError, quoted
from edge.core.spec import ModelSpec
from edge.handler import Context, Handler
from edge.runtime.tasks.sidecars import Sidecars

_PORTING = "Edge does not run TorchServe handlers; docs/torchserve.md shows how to port one to edge.handler.Handler"
#: Not the file's own name, which could shadow a library that the worker has imported.
_MODULE_NAME = "edge_model_handler"


def load_custom(spec: ModelSpec) -> Handler:
    name = spec.settings.handler or ""
    # The front has checked the name, but the file may have gone since.
    if (path := Sidecars.of(spec).find(name)) is None:
        raise LoadError(f"handler {quoted(name)} is not in the model's folder")
    try:
        tree = ast.parse(path.read_bytes(), str(path))
        _refuse_torchserve(tree, name)
        handler_class = _only_handler(_execute(tree, path), name)
        return handler_class(Context(folder=path.parent, options=spec.settings.handler_options))
    except LoadError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "ts":
            raise LoadError(f"{name} needs `ts`. {_PORTING}") from error
        traceback.print_exception(error)
        raise LoadError(_described(error, name, path)) from error


def _refuse_torchserve(tree: ast.Module, name: str) -> None:
    """It reads the source, because running a TorchServe handler would stop at `import torch` with no useful advice."""
    packages, functions = set[str](), set[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            packages |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            packages.add(node.module.partition(".")[0])
        elif isinstance(node, ast.FunctionDef):
            functions.add(node.name)
    if "ts" in packages:
        raise LoadError(f"{name} imports `ts`. {_PORTING}")
    if "edge" not in packages and functions & {"handle", "initialize"}:
        raise LoadError(f"{name} has TorchServe's handle(data, context) or initialize(context). {_PORTING}")


def _execute(tree: ast.Module, path: Path) -> ModuleType:
    # The handler may import its neighbours. A __pycache__ beside them would look like a change to the model.
    sys.dont_write_bytecode = True
    sys.path.append(str(path.parent))
    module = sys.modules[_MODULE_NAME] = ModuleType(_MODULE_NAME)
    module.__file__ = str(path)
    exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
    return module


def _only_handler(module: ModuleType, name: str) -> type[Handler]:
    classes = {item for item in vars(module).values() if inspect.isclass(item) and issubclass(item, Handler)}
    # A base class that the file imports or defines for its handler is not a second handler.
    leaves = classes - {base for item in classes for base in item.__mro__[1:]} - {Handler}
    if len(leaves) != 1:
        found = ", ".join(sorted(item.__name__ for item in leaves)) or "none"
        raise LoadError(f"{name} must hold one subclass of edge.handler.Handler; found {found}")
    return leaves.pop()


def _described(error: BaseException, name: str, path: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    place = f"{name}, line {lines[-1]}" if lines else name
    text = str(error).replace(f"{path.parent}/", "")
    return f"{place}: {type(error).__name__}: {text}"
