"""The `edge` command itself."""

import os
import re
import subprocess

from tests.support.server import EDGE


def test_the_help_lists_each_command_by_its_name():
    text = subprocess.check_output([*EDGE, "--help"], text=True, env=os.environ | {"COLUMNS": "200"})
    names = re.findall(r"(?m)^\W ([a-z]+) {2,}[A-Z]", text)
    assert names == ["serve", "check", "doctor", "status", "bench", "replay", "score", "rollout"]
