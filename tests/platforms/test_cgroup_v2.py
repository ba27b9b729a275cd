"""cgroup v2, on Debian's 6.1 kernel."""

import shlex

import pytest
from guest import ebbtide_run
from jobs import SMALL_JOB, assert_intact, assert_like_stock, findings_of

from support import MIB

pytestmark = [pytest.mark.platform, pytest.mark.timeout(3600)]

# Nothing can page shared memory.
OUTGROWS_ANY_LIMIT = """
import mmap
kept = []
while True:
    kept.append(mmap.mmap(-1, 8 << 20, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE))
"""


def in_new_group(name, settings, command, *, hidden=False):
    """With `hidden`, the command is in a child of that group, as the root of a namespace."""
    group = f"/sys/fs/cgroup/{name}"
    lines = [
        f"mkdir {group}",
        *(f"echo {value} > {group}/{key}" for key, value in settings.items()),
    ]
    if hidden:
        lines += [f"echo +memory > {group}/cgroup.subtree_control", f"mkdir {group}/inner"]
        group += "/inner"
        remount = f"umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; exec {command}"
        command = f"unshare --cgroup --mount sh -ec {shlex.quote(remount)}"
    return "\n".join([*lines, f"(echo $BASHPID > {group}/cgroup.procs; exec {command}) || exit"])


def test_doctor_passes(guest):
    findings = findings_of(guest.run_limited(256, "ebbtide doctor --json --spill-dir /scratch"))
    assert "Linux 6.1." in findings["installation"]["detail"]
    assert findings["memory limit"]["detail"].startswith("256 MiB, from cgroup v2")
    assert {findings[topic]["verdict"] for topic in ("system calls", "round trip")} == {"ok"}


@pytest.mark.parametrize("case", ["file_save_load", "fork_isolation", "mapping_memmap_copy"])
def test_a_case_gives_stocks_digest_with_memory_max_as_its_budget(guest, case):
    outcome = guest.run_limited(
        256, f"env TMPDIR=/scratch {ebbtide_run(f'/payload/cases/{case}.py')}"
    )
    assert_like_stock(outcome, case)
    assert outcome.stats["budget_bytes"] == 256 * MIB


def test_memory_high_is_the_budget(guest):
    assert_intact(guest.run_limited(1024, ebbtide_run("-c", SMALL_JOB), "MemoryHigh=128M"), 128)


def test_page_cache_in_the_charge_costs_no_frames(guest):
    fill = "head -c 200M /dev/zero > /scratch/cached"
    script = f"{fill}; {ebbtide_run('-c', SMALL_JOB)}; rm /scratch/cached"
    outcome = guest.run_limited(128, f"sh -ec {shlex.quote(script)}")
    assert_intact(outcome, 128)
    assert outcome.stats["peak_job_bytes"] > 96 * MIB


def test_kernel_memory_in_the_charge_takes_the_place_of_frames(guest):
    fills_pipes = """
import fcntl, os
for _ in range(48):
    _, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 1 << 20)))
"""
    assert_intact(guest.run_limited(128, ebbtide_run("-c", fills_pipes + SMALL_JOB)), 128)


def test_a_limit_above_the_namespace_holds_when_it_is_given_as_the_budget(guest):
    command = ebbtide_run("--budget=128M", "-c", SMALL_JOB)
    assert_intact(
        guest.run(in_new_group("told", {"memory.max": "128M"}, command, hidden=True)), 128
    )


def test_a_limit_above_the_namespace_is_named_before_and_after_a_kill(guest):
    doctor = "ebbtide doctor --spill-dir /missing"  # so that it ends before its round trip
    said = guest.run(in_new_group("asked", {"memory.max": "1G"}, doctor, hidden=True)).stdout
    assert "a limit outside this container could not be seen" in said
    command = ebbtide_run("-c", SMALL_JOB)
    outcome = guest.run(in_new_group("untold", {"memory.max": "128M"}, command, hidden=True))
    assert (outcome.status, outcome.stats["budget_held"]) == (137, False)
    assert "A limit outside this container cannot be seen" in outcome.stderr


def test_a_kill_of_one_process_is_explained_afterwards(guest):
    command = ebbtide_run("--", "choom", "-n", "1000", "--", "python3", "-c", OUTGROWS_ANY_LIMIT)
    outcome = guest.run_limited(128, command)
    assert (outcome.status, outcome.stats["exit_status"]) == (137, 137)
    assert "the kernel killed a process in the job's cgroup" in outcome.stderr


def test_a_kill_of_the_whole_group_is_explained_beforehand(guest):
    settings = {"memory.max": "128M", "memory.oom.group": 1}
    outcome = guest.run(in_new_group("doomed", settings, ebbtide_run("-c", OUTGROWS_ANY_LIMIT)))
    assert (outcome.status, outcome.stats["exit_status"]) == (137, None)
    assert "memory.oom.group" in outcome.stats["out_of_memory_warning"]
    assert outcome.stats["out_of_memory_warning"] in outcome.stderr


def test_a_job_that_fits_hears_nothing_of_that(guest):
    settings = {"memory.max": "128M", "memory.oom.group": 1}
    outcome = guest.run(in_new_group("spared", settings, ebbtide_run("-c", SMALL_JOB)))
    assert_intact(outcome, 128)
    assert outcome.stats["out_of_memory_warning"] is None
