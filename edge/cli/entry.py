"""The program's entry point, which is also how its child processes start."""

import importlib
import sys

from edge.host.program import CHILD_ARGUMENT, FORK_SERVER_ARGUMENT
from edge.ipc.parent import join_parent

#: The supervised roles. Each module has `run`, and `preload` too if its processes are forked.
_ROLES = {"worker": "edge.runtime.main", "payloads": "edge.payloads.host", "traces": "edge.telemetry.tracing.host"}


def main() -> None:
    # Imports wait until the role is known: a worker must not pay for the web stack, nor the front load ONNX Runtime.
    if sys.argv[1:2] != [CHILD_ARGUMENT]:
        from edge.cli import commands

        commands.run()
        return
    role = sys.argv[2]
    if role == "diagnosis":
        from edge.runtime import diagnosis

        diagnosis.run()
    if role == "weight-files":
        from edge.runtime.load.graph import print_weight_files

        print_weight_files(sys.argv[3])
    if sys.argv[3] == FORK_SERVER_ARGUMENT:
        from edge.processes import fork_server

        module = importlib.import_module(_ROLES[role])
        parent = join_parent(*fork_server.serve(role, module.preload, *map(int, sys.argv[4:])))
    else:
        parent = join_parent(*map(int, sys.argv[3:]))
        module = importlib.import_module(_ROLES[role])
    module.run(parent)
