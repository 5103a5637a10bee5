"""A handler that sleeps or leaks as its file says, and answers with the file: `sleep SECONDS ...` or `leak MIB ...`."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from edge.handler import Context, Handler


class Wasteful(Handler):
    """It takes as many MiB at load as its option `ballast_mib` says, which no look at its files can foretell."""

    def __init__(self, context: Context) -> None:
        self._kept = [b"x" * (context.options.get("ballast_mib", 0) << 20)]

    def preprocess(self, data: bytes) -> Mapping[str, Any]:
        verb, amount, *_ = data.split()
        if verb == b"leak":
            self._kept.append(b"x" * (int(amount) << 20))
        else:
            time.sleep(float(amount))
        return {"x": np.zeros((1, 1), np.float32), "_file": data}

    def postprocess(self, outputs: Mapping[str, Any]) -> object:
        return outputs["_file"]
