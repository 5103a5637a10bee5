"""A child process that lists a graph's external weight files for the front, which parses no graph itself."""

import json
import sys
from pathlib import Path
from typing import NoReturn

from edge.core.errors import LoadError
from edge.runtime.load.graph import read_graph


def run(graph: str) -> NoReturn:
    """Prints a JSON list of paths, relative to the graph's folder."""
    try:
        names = list(read_graph(Path(graph)).weight_files)
    except LoadError:
        names = []  # Its worker will report the same fault.
    print(json.dumps(names))
    sys.exit(0)
