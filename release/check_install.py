"""Installs one form of Edge into a new environment outside the checkout, and checks that it serves."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from release.examples import CHECKOUT, check_examples
from tests.support.server import Server


def install(python: str, environment: Path, requirement: str, offline: Path | None) -> None:
    subprocess.run([python, "-m", "venv", environment], check=True)
    command = [str(environment / "bin/pip"), "install", "--quiet", "--no-compile", requirement]
    if offline:
        # With no settings, pip cannot find a wheel that the bundle lacks anywhere else.
        options = ["--no-index", "--no-cache-dir", "--find-links", str(offline)]
        subprocess.run([*command, *options], check=True, env={"PIP_CONFIG_FILE": os.devnull})
    else:
        subprocess.run([*command, "--constraint", str(CHECKOUT / "constraints.txt")], check=True)


def check_files(environment: Path) -> None:
    """Stubs, the status page's files and lazily imported modules could all be missing from a server that starts."""
    (site,) = environment.glob("lib/python*/site-packages")
    listed = subprocess.check_output(["git", "ls-files", "edge"], cwd=CHECKOUT, text=True).splitlines()
    (licences,) = site.glob("edge_infer-*.dist-info/licenses")
    listed += ["edge/_native/libnghttp2.so.14", str(licences / "release/nghttp2.LICENSE")]
    missing = [name for name in listed if not (site / name).exists()]
    assert listed and not missing, f"not installed: {missing}"


def check_serving(environment: Path) -> None:
    with Server(command=["env", "-C", environment, "-u", "PYTHONPATH", environment / "bin/edge"]) as server:
        check_examples(server)
        assert server.stop() == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requirement", help="what pip is given: a wheel, an sdist or a git+file:// address")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--offline", type=Path, metavar="DIR", help="install from this folder of wheels alone")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="edge-install-") as folder:
        environment, started = Path(folder), time.monotonic()
        install(arguments.python, environment, arguments.requirement, arguments.offline)
        install_s = time.monotonic() - started
        size_bytes = sum(path.lstat().st_size for path in (environment / "lib").rglob("*"))
        check_files(environment)
        check_serving(environment)
    print(f"{arguments.requirement} serves on {arguments.python}: {size_bytes / 1e6:.0f} MB in {install_s:.0f} s")


if __name__ == "__main__":
    main()
