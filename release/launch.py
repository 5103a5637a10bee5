"""The single file's entry point.

PyInstaller's launcher unpacks the file into a temporary folder, starts this script as its child, passes signals on to
it, and removes the folder when it ends. Workers run the same file, find the folder there, and have no launcher.
"""

import fcntl
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from edge._native.state_table import die_with_parent
from edge.cli.entry import main


def is_launcher(pid: int) -> bool:
    """False once it has ended, reaped or not."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes() == Path("/proc/self/cmdline").read_bytes()
    except OSError:
        return False


def remove_after_exit(folder: str, launcher: int) -> None:
    """Leaves a process behind to do it, since a launcher that was killed cannot."""
    watched, held = os.pipe()
    if os.fork():
        os.close(watched)
        return
    try:
        os.setsid()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        os.close(held)
        os.read(watched, 1)
        # A launcher that still lives does the work, and complains if files go from under it.
        while is_launcher(launcher):
            time.sleep(0.02)
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os._exit(0)


def follow_launcher() -> None:
    remove_after_exit(sys._MEIPASS, os.getppid())
    # systemd clears old files out of /tmp, but spares a folder that is locked. Workers need these files months later.
    fcntl.flock(os.open(sys._MEIPASS, os.O_RDONLY), fcntl.LOCK_SH)
    # In the launcher's group, Ctrl-C would arrive twice, directly and passed on, and cut a clean-up short.
    os.setsid()
    die_with_parent()
    # It may have been killed before this point.
    if not is_launcher(os.getppid()):
        sys.exit("edge: the launcher has ended, or /proc is not mounted")


# Descendants inherit the mark, and leave the folder to the process that set it.
if os.environ.get("_EDGE_UNPACKED") != sys._MEIPASS:
    os.environ["_EDGE_UNPACKED"] = sys._MEIPASS
    follow_launcher()
# A frozen interpreter ignores the variable, which is how a `python:` payload processor is found.
sys.path += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
main()
