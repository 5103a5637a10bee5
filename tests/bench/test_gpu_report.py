"""`make gpu-report` is run so rarely that it is kept working here, on the test rig."""

import subprocess
import sys
from pathlib import Path

from tests.support.cuda_rig import Rig, needs_rig


def report(rig, folder):
    options = ["--models", "small", "--no-tests", "--rounds", "1", "--seconds", "0.2", "--output", folder]
    command = [sys.executable, "-m", "bench.gpu_report", *options]
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=rig.env, capture_output=True, text=True)


@needs_rig
def test_it_runs_every_case_names_the_card_and_fails_on_wrong_answers(tmp_path):
    rig = Rig(tmp_path, blank=True)
    del rig.env["RIG_TRACE"]
    assert report(rig, tmp_path).returncode == 1
    page = (tmp_path / "gpu-report.md").read_text()
    assert "## Test rig 8.6" in page
    rows = [line for line in page.splitlines() if line.startswith("| Small MLP")]
    assert (len(rows), sum("wrong answer" in row for row in rows)) == (8, 6)
    assert [" overlapped" in rows[2], " graph" in rows[3]] == [True, True]


@needs_rig
def test_without_a_card_it_says_so(tmp_path):
    assert report(Rig(tmp_path, gpus=0), tmp_path).stderr.startswith("This needs an NVIDIA GPU")
