"""Reads a handler's name as TorchServe's register call spells it: a path or a module, and perhaps a function."""

import os
from collections.abc import Sequence
from pathlib import PurePosixPath


def resolve_handler(given: str, folders: Sequence[str], built_in: Sequence[str]) -> str:
    """The `handler` setting that it means, or `given` itself if it means none. The model's own file comes first."""
    path = PurePosixPath(given.partition(":")[0].removesuffix(".py"))
    if ".." in path.parts:
        return given
    # TorchServe keeps only the last part of a path, because the archiver puts every file at the top.
    files = [f"{path.name}.py"] if path.is_absolute() else [f"{path}.py", f"{path.name}.py"]
    for file in files if given not in built_in else ():
        if any(os.path.isfile(os.path.join(folder, file)) for folder in folders):
            return file
    module = path.name.removeprefix("ts.torch_handler.")
    return module if module in built_in else given
