"""A real disk that is small, full or read-only: a tmpfs in namespaces of its own, which needs no root."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

_MOUNT_AND_STAY = 'mount -t tmpfs -o "size=$1" tmpfs "$0" && echo mounted && exec cat'
_ENTER = """
import ctypes, os
folder = os.getcwd()
for namespace in [open(f"/proc/{pid}/ns/{{kind}}") for kind in ("user", "mnt")]:
    with namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
os.chdir(folder)
"""


class Disk:
    """A server that is given this `prelude` has the disk at `path`. The test has it at `seen`."""

    def __init__(self, path, holder_pid):
        self.path, self.seen = path, Path(f"/proc/{holder_pid}/root{path}")
        enter = ["nsenter", "--target", str(holder_pid), "--user", "--mount", "--preserve-credentials"]
        self._inside = [*enter, "env", "--chdir", os.getcwd()]
        self.prelude = _ENTER.format(pid=holder_pid)

    @property
    def free_bytes(self):
        return shutil.disk_usage(self.seen).free

    def leave_free(self, size_bytes):
        """Grows or shrinks a file that stands for everyone else's."""
        with (self.seen / "filler").open("ab", buffering=0) as filler:
            filled_bytes = filler.tell() + self.free_bytes - size_bytes
            filler.truncate(filled_bytes)
            os.posix_fallocate(filler.fileno(), 0, filled_bytes)

    def make_read_only(self):
        subprocess.run([*self._inside, "mount", "-o", "remount,bind,ro", self.path], check=True)


@contextlib.contextmanager
def small_disk(path, size_bytes):
    path.mkdir()
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", _MOUNT_AND_STAY, path, str(size_bytes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip(f"a tmpfs cannot be mounted in a user namespace here: {holder.stderr.read().decode()}")
        yield Disk(path, holder.pid)
