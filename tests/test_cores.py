"""The default thread count, from the topology, the affinity and the cgroups' CPU quotas."""

import os
import sys

import pytest

from lowbit.core import machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's sysfs layout")


def write_files(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.fixture
def host_root(tmp_path):
    """64 cores, where CPUs n and n + 64 are siblings."""
    path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write_files(tmp_path, {path.format(cpu): f"{cpu % 64},{cpu % 64 + 64}" for cpu in range(128)})
    return tmp_path


@pytest.mark.parametrize(
    ("affinity", "expected"),
    [({*range(8), *range(64, 72)}, 8), (set(range(8)), 8), ({3, 67, 70}, 2), (set(range(128)), 64)],
)
def test_usable_cores_counts_physical_cores_in_affinity(host_root, monkeypatch, affinity, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: affinity)
    assert machine.count_usable_cores(host_root) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/slice/unit", {"slice/cpu.max": "250000 100000", "slice/unit/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "100000", "cpu/job/cpu.cfs_period_us": "50000"}, 2),
        ("3:cpu,cpuacct:/\n2:cpuset:/a", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_usable_cores_obeys_lowest_cgroup_quota(host_root, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(128)))
    write_files(host_root, {"proc/self/cgroup": membership})
    write_files(host_root / "sys/fs/cgroup", files)
    assert machine.count_usable_cores(host_root) == expected


def test_usable_cores_obeys_affinity_without_topology(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert machine.count_usable_cores(tmp_path) == 1
