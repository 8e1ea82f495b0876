"""A CPU quota is obeyed wherever Linux keeps it. Each test lays out its own `/proc` and `/sys`."""

import os
import sys

import pytest

from xattn._frameworks import cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")

CORES = 64
V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


@pytest.fixture
def cores_under(tmp_path, monkeypatch):
    """Give a function of the process's groups, the mounted group and the quotas by folder."""

    def usable_cores(groups, mounted, file_system, quotas):
        tree = tmp_path / "cpu tree"
        for name, quota in quotas.items():
            (folder := tree / name).mkdir(parents=True, exist_ok=True)
            if file_system == V2:
                (folder / "cpu.max").write_text(f"{quota} 50000\n")
            else:
                (folder / "cpu.cfs_quota_us").write_text(f"{quota}\n")
                (folder / "cpu.cfs_period_us").write_text("50000\n")
        mount_point = str(tree).replace(" ", r"\040")
        (tmp_path / "cgroup").write_text(f"{groups}\n")
        (tmp_path / "mountinfo").write_text(
            "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"37 22 0:33 {mounted} {mount_point} rw,relatime shared:9 - {file_system}\n"
        )
        return cores.usable_cores()

    monkeypatch.setattr(cores, "_PROC", tmp_path)
    monkeypatch.setattr(cores, "_cpu_quota", cores._cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(CORES)))
    return usable_cores


@pytest.mark.parametrize(
    ("file_system", "prefix", "no_quota"),
    [(V1, "5:memory:/other\n4:cpu,cpuacct:", -1), (V2, "0::", "max")],
    ids=["v1", "v2"],
)
@pytest.mark.parametrize(
    ("group", "mounted", "quotas", "expected"),
    [
        pytest.param("/", "/", {"": None}, CORES, id="no quota"),
        pytest.param("/", "/", {"": 150_000}, 3, id="a container with its own namespace"),
        pytest.param("/docker/a", "/docker/a", {"": 100_000}, 2, id="a container without"),
        pytest.param("/docker/a/b", "/docker/a", {"": None, "b": 100_000}, 2, id="inside that"),
        pytest.param("/a/b:c", "/", {"a": None, "a/b:c": 200_000}, 4, id="a systemd unit"),
        pytest.param("/a/b", "/", {"a": 100_000, "a/b": 200_000}, 2, id="a tighter parent"),
        pytest.param("/a", "/", {"a": None, "b": 50_000}, CORES, id="another group's"),
        pytest.param("/", "/", {"": 1_000}, 1, id="part of a core"),
        pytest.param("/", "/", {"": 10**9}, CORES, id="more than the machine"),
    ],
)
def test_the_least_quota_counts(
    cores_under, file_system, prefix, no_quota, group, mounted, quotas, expected
):
    quotas = {folder: quota or no_quota for folder, quota in quotas.items()}
    assert cores_under(prefix + group, mounted, file_system, quotas) == expected


def test_a_system_with_no_cgroups(cores_under):
    assert cores.usable_cores() == CORES


@pytest.mark.parametrize("quota", ["", "many"])
def test_a_quota_that_cannot_be_read_is_no_limit(cores_under, quota):
    assert cores_under("0::/", "/", V2, {"": quota}) == CORES
