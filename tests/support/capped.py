"""A real server under a real cap on its memory."""

import os

import psutil

from bench.memory_cap import MemoryCap, limit_descriptors, pss_bytes, with_descendants
from tests.support.server import EDGE, Server


class CappedServer(Server):
    """Leaving it fails the test if the server has passed its limit. `descriptors` is a hard limit on those too.

    With a `prelude`, even an empty one, it is forked. Its imports then lie outside the cap, so that is only for a test
    that stays far below it.
    """

    def __init__(self, limit_bytes, *arguments, descriptors=None, command=EDGE, prelude=None, **options):
        self.cap = MemoryCap(limit_bytes)
        if prelude is None:
            options["command"] = [
                *self.cap.launcher,
                *(limit_descriptors(descriptors) if descriptors else []),
                *command,
            ]
        else:
            members = str(self.cap.cgroup.folder / "cgroup.procs") if self.cap.cgroup else os.devnull
            options["prelude"] = f"with open({members!r}, 'w') as members: members.write('0')\n{prelude}"
        super().__init__(*arguments, *self.cap.flags, **options)
        if not self.cap.cgroup:
            self.cap.watch(self.process.pid)

    def __exit__(self, kind, *rest):
        super().__exit__(kind, *rest)
        assert not self._problems

    @property
    def http(self):
        return self.ports["http"]

    def check(self):
        """For the end of each test that shares it."""
        assert not self.cap.problems()
        assert self.process.poll() is None, "the front died"

    def pss_bytes(self):
        return pss_bytes(with_descendants(psutil.Process(self.process.pid)))

    def status_of(self, model):
        return next(each for each in self.client.get("/status").json()["models"] if each["name"] == model)

    def lost_workers(self, model):
        return sum(self.status_of(model)["restarts"].values())

    def _end(self):
        try:
            self._problems = self.cap.problems()
            return super()._end()
        finally:
            self.cap.close()
