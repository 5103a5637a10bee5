"""What the checks share. They run in the reference environment, and start Edge in its own."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build" / "references"
# Last, so that the packages which come with the clients replace none of the references'.
sys.path.append(str(FOLDER / "clients"))


def exported(name, script, *arguments):
    """The model folder that a script in models/ writes. It is kept for the next run."""
    folder = FOLDER / "models" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            subprocess.run([sys.executable, ROOT / "models" / script, *arguments, f"{scratch}/{name}"], check=True)
            Path(scratch, name).rename(folder)
    return folder


@contextlib.contextmanager
def serving(*arguments):
    """Gives the URL of an `edge serve` on loopback, once its models have loaded."""
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        command = [os.environ["SERVER_PYTHON"], "-m", "edge", "serve", *map(str, arguments), "--no-allow-grpc"]
        environment = os.environ | {"EDGE_HTTP_PORT": "0", "EDGE_METRICS_PORT": "0", "XDG_STATE_HOME": scratch}
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd=ROOT)
        try:
            while not (found := re.search(r"Edge is serving at (\S+)\n", said := Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(said)
                time.sleep(0.1)
            yield found[1]
        finally:
            process.terminate()
            process.wait()


def compare(what, served, expected, tolerance):
    """Prints the largest difference, and ends the check if that is too large."""
    served, expected = np.asarray(served, np.float64), np.asarray(expected, np.float64)
    assert served.shape == expected.shape and served.size, (what, served.shape, expected.shape)
    difference = np.abs(served - expected).max()
    print(f"{difference:9.2e}  {what}", flush=True)
    if not difference <= tolerance:
        sys.exit(f"that is over {tolerance}")
