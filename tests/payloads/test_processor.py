"""The public interface for processors."""

import subprocess
import sys


def test_the_interface_imports_nothing_heavy():
    script = "import sys, edge.payloads as p; print(p.__all__, {'numpy', 'asyncio', 'edge.serving'} & set(sys.modules))"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "['Context', 'Payload', 'PayloadProcessor'] set()\n"
