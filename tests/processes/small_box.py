"""Run inside new namespaces: makes every mount read-only, /dev/shm tiny and loopback the only network, then execs."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

assert os.getpid() == 1, "this must run in namespaces of its own"
for line in Path("/proc/self/mounts").read_text().splitlines():
    folder = line.split()[1]
    if not folder.startswith(("/proc", "/sys", "/dev")):
        subprocess.run(["mount", "-o", "remount,bind,ro", folder], check=folder == "/", capture_output=True)
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", "/dev/shm"], check=True)
with socket.socket() as control:
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
assert not any(os.access(folder, os.W_OK) for folder in ("/", "/tmp", os.environ.get("XDG_STATE_HOME", "/")))
os.execvp(sys.argv[1], sys.argv[1:])
