"""Limit detection against imitations of /proc and /sys/fs/cgroup, and the budget that follows."""

import os
from pathlib import Path

import pytest

from ebbtide._base.console import Console, UsageError
from ebbtide._launcher.budget import choose_budget
from ebbtide._system.limits import (
    CgroupLimit,
    MemoryLimits,
    OwnGroup,
    detect_limits,
    find_own_group,
)
from ebbtide._system.slurm import tasks_on_this_node
from support import GIB, MIB

V1_UNLIMITED = 9223372036854771712


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{text}\n")


@pytest.fixture
def groups(tmp_path):
    return tmp_path / "control groups"


@pytest.fixture
def detect(tmp_path, groups):
    def detect(version, own_group, files, mount_root="/"):
        point = str(groups).replace(" ", r"\040")
        kind = {1: "cgroup cgroup rw,memory", 2: "cgroup2 cgroup2 rw"}[version]
        membership = {1: f"5:cpu,cpuacct:/other\n4:memory:{own_group}", 2: f"0::{own_group}"}
        proc_files = {
            "meminfo": "MemTotal: 16777216 kB\nMemFree: 1024 kB\nMemAvailable: 8388608 kB",
            "self/cgroup": membership[version],
            "self/mountinfo": "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"2 1 0:30 {mount_root} {point} rw shared:9 - {kind}",
        }
        write_files(tmp_path / "proc", proc_files)
        write_files(groups, files)
        return detect_limits(tmp_path / "proc")

    return detect


@pytest.mark.parametrize(("version", "name"), [(1, "memory.limit_in_bytes"), (2, "memory.max")])
@pytest.mark.parametrize(
    ("outer", "inner", "tightest"), [(1, 2, "pod"), (2, 1, "pod/job"), (1, 1, "pod")]
)
def test_the_tightest_nested_limit_wins(detect, groups, version, name, outer, inner, tightest):
    files = {f"pod/{name}": outer * GIB, f"pod/job/{name}": inner * GIB, f"other/{name}": MIB}
    assert detect(version, "/pod/job", files).cgroup == CgroupLimit(GIB, groups / tightest, version)


@pytest.mark.parametrize(
    ("version", "files"),
    [(1, {"job/memory.limit_in_bytes": V1_UNLIMITED}), (2, {"job/memory.max": "max"}), (2, {})],
)
def test_without_a_limit_the_machine_is_all_there_is(detect, version, files):
    assert detect(version, "/job", files) == MemoryLimits(16 * GIB, 8 * GIB, None)


def test_throttling_counts_as_a_limit(detect):
    files = {"job/memory.max": 2 * GIB, "job/memory.high": GIB}
    assert detect(2, "/job", files).cgroup.limit == GIB


def test_a_container_that_has_only_its_own_group_mounted(detect, groups):
    limits = detect(1, "/docker/abc", {"memory.limit_in_bytes": GIB}, mount_root="/docker/abc")
    assert limits.cgroup == CgroupLimit(GIB, groups, 1)


def test_a_cgroup_namespace_has_its_limit_at_the_root(detect, groups):
    assert detect(2, "/", {"memory.max": GIB}).cgroup == CgroupLimit(GIB, groups, 2)


def test_a_cgroup_namespace_that_kept_the_hosts_mount(detect, groups):
    files = {
        "pod/job/cgroup.procs": os.getpid(),
        "pod/job/memory.max": GIB,
        "pod/other/cgroup.procs": "",
        "pod/other/memory.max": MIB,
    }
    limits = detect(2, "/", files, mount_root="/../..")
    assert limits.cgroup == CgroupLimit(GIB, groups / "pod/job", 2)


@pytest.mark.parametrize(("root_files", "is_hidden"), [({}, False), ({"memory.max": "max"}, True)])
def test_a_group_knows_how_it_is_killed_and_what_it_cannot_see(
    detect, groups, tmp_path, root_files, is_hidden
):
    files = {"pod/memory.max": "max", "pod/memory.oom.group": 1, "pod/job/memory.max": "max"}
    detect(2, "/pod/job", files | root_files)
    assert find_own_group(tmp_path / "proc") == OwnGroup(groups / "pod/job", True, is_hidden)


@pytest.mark.parametrize(
    ("node", "counts", "tasks"),
    [("0", "4", 4), ("2", "2(x3),5", 2), ("3", "2(x3),5", 5), ("0", "", 1), ("", "4", 1)],
)
def test_slurms_tasks_are_counted_for_this_node(node, counts, tasks):
    assert tasks_on_this_node({"SLURM_NODEID": node, "SLURM_STEP_TASKS_PER_NODE": counts}) == tasks


def test_version_1_reveals_the_limit_of_a_hidden_ancestor(detect):
    files = {
        "memory.limit_in_bytes": V1_UNLIMITED,
        "memory.stat": f"hierarchical_memory_limit {GIB}",
    }
    assert detect(1, "/", files).cgroup.limit == GIB


@pytest.mark.parametrize(
    ("version", "stat"),
    [
        (1, "rss 5\ntotal_cache 9000\ntotal_rss 100\ntotal_shmem 11"),
        (2, "anon 100\nfile 9000\nshmem 10\nslab_reclaimable 9000\nslab_unreclaimable 1"),
        (2, "anon 100\nkernel 9011\nkernel_stack 2\nslab_reclaimable 9000\nslab_unreclaimable 1"),
    ],
)
def test_caches_are_not_unreclaimable(groups, version, stat):
    write_files(groups, {"memory.stat": stat})
    assert CgroupLimit(GIB, groups, version).unreclaimable_bytes() == 111


@pytest.mark.parametrize(
    ("version", "files"),
    [
        (1, {"memory.oom_control": "oom_kill 1", "job/memory.oom_control": "oom_kill 2"}),
        (2, {"memory.events": "oom 7\noom_kill 3", "job/memory.events": "oom_kill 2"}),
    ],
)
def test_kills_in_nested_groups_count_once(groups, version, files):
    write_files(groups, files)
    assert CgroupLimit(GIB, groups, version).oom_kills() == 3


def budget_for(request, cgroup_limit):
    cgroup = None if cgroup_limit is None else CgroupLimit(cgroup_limit, Path("/job"), 2)
    return choose_budget(request, "--budget", MemoryLimits(16 * GIB, 8 * GIB, cgroup), Console())


@pytest.mark.parametrize(
    ("request_", "cgroup_limit", "budget", "lowered"),
    [
        (None, GIB, GIB, False),
        (None, None, 8 * GIB, False),
        ("50%", GIB, 512 * MIB, False),
        ("50%", None, 4 * GIB, False),
        ("64M", GIB, 64 * MIB, False),
        ("1G", GIB, GIB, False),
        ("12G", None, 12 * GIB, False),
        ("2G", GIB, GIB, True),
        ("150%", GIB, GIB, True),
        ("1T", None, 16 * GIB, True),
    ],
)
def test_the_budget_stays_within_the_real_limit(capfd, request_, cgroup_limit, budget, lowered):
    assert budget_for(request_, cgroup_limit) == budget
    assert ("budget lowered" in capfd.readouterr().err) == lowered


@pytest.mark.parametrize("request_", [None, "1G"])
def test_a_limit_below_the_smallest_budget_is_named_as_the_cause(request_):
    with pytest.raises(UsageError, match="limit of cgroup /job is 48 MiB"):
        budget_for(request_, 48 * MIB)
