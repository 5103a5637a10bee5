"""The single file's entry point.

PyInstaller's launcher unpacks the file into a temporary folder, starts this script as its child, passes signals on to
it, and removes the folder when it ends. Workers run the same file, find the folder there, and have no launcher.
"""

import os
import shutil
import signal
import sys

from edge._native.state_table import die_with_parent
from edge.cli.entry import main
from edge.ipc.parent import CHILD_ARGUMENT


def remove_after_exit(folder: str) -> None:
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
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os._exit(0)


def follow_launcher() -> None:
    remove_after_exit(sys._MEIPASS)
    # In the launcher's group, Ctrl-C would arrive twice, directly and passed on, and the second skips the drain.
    os.setsid()
    die_with_parent()
    # It may have been killed before this point.
    try:
        if os.path.samefile(f"/proc/{os.getppid()}/exe", "/proc/self/exe"):
            return
    except OSError:
        pass
    sys.exit("edge: the launcher has ended, or /proc is not mounted")


if sys.argv[1:2] != [CHILD_ARGUMENT]:
    follow_launcher()
# A frozen interpreter ignores the variable, which is how a `python:` payload processor is found.
sys.path += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
main()
