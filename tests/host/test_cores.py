import os
from types import SimpleNamespace

import pytest

from edge.core.spec import ModelSettings, ModelSpec
from edge.host.cores import usable_cores
from edge.serving.resources import Machine


def version_1(folder, quota_us):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota_us}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


TREES = {
    "no cgroups": ("", {}, 64),
    "no quota": ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
    "container": ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
    "a fraction is rounded down": ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
    "less than one": ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
    "more than the host has": ("0::/\n", {"cpu.max": "10000000 100000\n"}, 64),
    "a tighter parent": ("0::/a/b:c\n", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "800000 100000"}, 3),
    "a sibling's quota": ("0::/a\n", {"b/cpu.max": "100000 100000"}, 64),
    "version 1, no quota": ("1:cpu:/\n", version_1("cpu", -1), 64),
    "version 1, host": ("2:cpuset:/x\n1:cpu,cpuacct:/a\n0::/\n", version_1("cpu,cpuacct/a", 400000), 4),
    "version 1, container": ("1:cpu,cpuacct:/docker/0123\n", version_1("cpu,cpuacct", 200000), 2),
    "version 1, other order": ("1:cpuacct,cpu:/a\n", version_1("cpu/a", 200000), 2),
}


@pytest.mark.parametrize(("membership", "files", "expected"), TREES.values(), ids=TREES)
def test_a_64_core_host_is_cut_down_to_the_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    for name, text in [("proc/self/cgroup", membership), *((f"sys/fs/cgroup/{x}", files[x]) for x in files)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected


@pytest.mark.parametrize(
    ("cores", "models", "expected"),
    [
        (2, [{}], (2, False)),
        (2, [{}, {}, {}], (1, False)),
        (8, [{"min_workers": 2}, {"max_workers": 2}], (2, False)),
        (8, [{"intra_op_threads": 4}], (4, True)),
        (8, [{"intra_op_threads": 4}, {}], (4, False)),
    ],
)
def test_cores_are_shared_out_and_threads_spin_only_if_one_is_left_for_the_front(cores, models, expected):
    specs = [
        ModelSpec(name=str(index), version="1", path="", settings=ModelSettings(**settings))
        for index, settings in enumerate(models)
    ]
    machine = Machine(None, cores, 1 << 30, "")
    machine.pools = [SimpleNamespace(spec=spec, workers=["one"]) for spec in specs]
    assert machine.share_cores(specs[0]) == expected
