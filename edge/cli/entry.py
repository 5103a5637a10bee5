"""The program's entry point, which is also how its child processes start."""

import sys

from edge.host.program import CHILD_ARGUMENT
from edge.ipc.parent import join_parent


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
    parent = join_parent(sys.argv[3:])
    if role == "worker":
        from edge.runtime import main as worker

        worker.run(parent)
    else:
        from edge.payloads import host

        host.run(parent)
