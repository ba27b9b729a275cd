"""When the disk or the kernel fails, a job ends with the right bytes or with the cause named."""

import collections
import itertools
import os
import re
import resource
import signal
import sys
from pathlib import Path

import pytest

from support import (
    EBBTIDE,
    MIB,
    WITHOUT_TRAPS,
    Outcome,
    code,
    process_state,
    read_stats,
    run_ebbtide,
    started,
    wait_until,
)
from support.c_programs import library, program, run_paged

STOPPED = 74
OUT_OF_MEMORY = 3  # the spiller's own status, after a call has failed with ENOMEM

CAUSES = {
    "mapping": "the kernel refused a memory mapping",
    "read": "cannot read the spill file",
    "write": "cannot write to the spill file",
    "growth": "cannot write to the spill file",
    "flipped_bit": "fails its checksum",
    "lost_write": "fails its checksum",
}
SWEPT = [(kind, sticky) for kind in ("mapping", "read", "write") for sticky in (False, True)]


def run_with_fault(kind: str, nth: int, sticky: bool, scene: str = "spill") -> Outcome:
    """In the scene that splits pages, only the calls for subpages can fail."""
    largest = MIB // 16 if scene == "scatter" else sys.maxsize
    settings = [f"LD_PRELOAD={library('fault_shim')}", f"FAULT={kind} {nth} {sticky:d} {largest}"]
    # Which calls are made must not depend on the disk's speed.
    flags = ["--no-compress"]
    return run_paged("env", *settings, program("spiller"), scene, torture=False, flags=flags)


def has_fired(outcome: Outcome) -> bool:
    return "fault fired" in outcome.stderr


def check_stop(outcome: Outcome, cause: str, option: str = "--spill-dir") -> None:
    assert (outcome.status, outcome.stdout) == (STOPPED, ""), outcome.stderr
    [line] = [line for line in outcome.stderr.splitlines() if line.startswith("ebbtide: stopped: ")]
    assert cause in line
    assert re.search(r"\d (bytes|[KMG]iB)", line)
    if "spill file" in line:
        assert outcome.stats["spill_dir"] in line
        assert option in line
    assert outcome.stats["exit_status"] == STOPPED


def ending_of(outcome: Outcome, kind: str, sticky: bool) -> str:
    """Fails on any ending that this fault does not allow."""
    if outcome.status == 0:
        assert outcome.stdout == "right\n"
        return "right"
    assert sticky or kind != "write", f"one failed write ended the job\n{outcome.stderr}"
    if outcome.status == OUT_OF_MEMORY and kind == "mapping":
        return "ENOMEM"
    check_stop(outcome, CAUSES[kind])
    return "stopped"


@pytest.mark.parametrize(("kind", "sticky"), SWEPT)
def test_some_calls_fail(kind, sticky):
    for nth in (1, 16, 40, 120) if kind == "mapping" else (1, 6):
        outcome = run_with_fault(kind, nth, sticky)
        assert has_fired(outcome), nth
        ending_of(outcome, kind, sticky)


@pytest.mark.long
@pytest.mark.parametrize(("kind", "sticky"), SWEPT)
def test_each_call_fails_in_turn(kind, sticky):
    endings = collections.Counter()
    for nth in itertools.count(1):
        outcome = run_with_fault(kind, nth, sticky)
        if not has_fired(outcome):
            break
        print(nth, end=" ")
        endings[ending_of(outcome, kind, sticky)] += 1
    print(f"\n{kind}, {sticky=}: {dict(endings)}")
    assert outcome.succeeded().stdout == "right\n"
    assert endings.total() >= 10


@pytest.mark.parametrize(("kind", "ending"), [("write", "right"), ("flipped_bit", "stopped")])
def test_a_call_for_a_subpage_fails(kind, ending):
    outcome = run_with_fault(kind, 10, False, "scatter")
    assert has_fired(outcome), outcome.stderr
    assert ending_of(outcome, kind, False) == ending


@pytest.mark.parametrize("percent", [10, 2000])
def test_pages_split_on_a_processor_of_any_speed(percent):
    """The scene fails unless its pages split."""
    assert run_with_fault("clock", percent, False, "scatter").succeeded().stdout == "right\n"


def test_the_engine_checks_its_records_inside_the_tests_jobs():
    assert os.environ["_EBBTIDE_CHECKS"]
    outcome = run_paged(
        program("spiller"), "spill", torture=False, env={"_EBBTIDE_CHECKS": "verbose"}
    )
    assert "the engine's records are sound" in outcome.succeeded().stderr


@pytest.mark.long
@pytest.mark.parametrize(("kind", "sticky"), SWEPT)
def test_calls_for_subpages_fail(kind, sticky):
    """There are thousands, and they repeat every few calls."""
    for nth in (*range(30, 36), *range(20000, 20006)) if kind == "mapping" else (1, 2, 500):
        outcome = run_with_fault(kind, nth, sticky, "scatter")
        assert has_fired(outcome), nth
        ending_of(outcome, kind, sticky)


@pytest.mark.parametrize(("kind", "sticky"), [("interruption", False), ("short", True)])
def test_interrupted_and_short_transfers_are_finished(kind, sticky):
    outcome = run_with_fault(kind, 3, sticky).succeeded()
    assert has_fired(outcome)
    assert outcome.stdout == "right\n"


@pytest.mark.parametrize("kind", ["growth", "flipped_bit", "lost_write"])
def test_a_full_or_lying_disk_stops_the_job(kind):
    check_stop(run_with_fault(kind, 1, sticky=True), CAUSES[kind])


def test_the_spill_limit_gives_a_memory_error_and_the_job_goes_on():
    outcome = run_ebbtide(
        *code("""
            blocks = []
            try:
                while len(blocks) < 100:
                    blocks.append(bytearray([len(blocks)]) * (8 << 20))
            except MemoryError:
                print(all(block.count(index) == 8 << 20 for index, block in enumerate(blocks)))
        """),
        budget="64M",
        flags=["--spill-limit", "64M"],
    ).succeeded()
    assert outcome.stdout == "True\n"
    assert 0 < outcome.stats["peak_spill_bytes"] <= 64 * MIB
    [line] = [line for line in outcome.stderr.splitlines() if "refused to allocate 8" in line]
    assert outcome.stats["spill_dir"] in line
    assert "--spill-limit" in line


def limit_file_size() -> None:
    resource.setrlimit(resource.RLIMIT_FSIZE, (32 * MIB, 32 * MIB))


@pytest.mark.parametrize(
    ("limit", "option", "remedy"),
    [
        ({"flags": ["--spill-limit", "32M"]}, "--spill-dir", "or --spill-limit."),
        ({"preexec_fn": limit_file_size}, "ulimit -f", "Raise ulimit -f"),
    ],
    ids=["option", "ulimit"],
)
def test_lazy_zeros_that_outgrow_the_disk_stop_the_job_past_a_closed_stderr(limit, option, remedy):
    job = code("""
        import ctypes, os

        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        zeros = bytes(256 << 20)
        ctypes.memset(zeros, 1, len(zeros))
    """)
    outcome = run_ebbtide(*job, budget="64M", **limit)
    check_stop(outcome, "is full at its limit of 32", option)
    assert remedy in outcome.stderr


def test_descriptors_replaced_unseen_stop_the_job_and_spare_the_file(tmp_path):
    file = tmp_path / "users-file"
    outcome = run_paged(program("descriptors"), "replacing_them_unseen", file, env=WITHOUT_TRAPS)
    assert outcome.status == STOPPED, outcome.stderr
    assert "ebbtide: stopped: " in outcome.stderr
    assert file.read_bytes() == bytes(range(1, 101))


@pytest.mark.parametrize("victim", ["program", "launcher"])
def test_a_kill_leaves_no_file_and_current_stats(tmp_path, victim):
    stats = tmp_path / "stats.json"
    job = code("""
        import os, sys

        blocks = [bytearray([index]) * (8 << 20) for index in range(10)]
        print(os.getpid(), flush=True)
        sys.stdin.read()
    """)
    with started([*EBBTIDE, "run", "--budget", "64M", "--stats", stats, *job]) as process:
        pid = int(process.stdout.readline())
        wait_until(lambda: read_stats(stats).get("peak_live_bytes", 0) >= 80 * MIB)
        # A file with no name cannot be left behind.
        files = [link.stat() for link in Path(f"/proc/{pid}/fd").iterdir() if link.is_file()]
        assert max(files, key=lambda file: file.st_size).st_size > 16 * MIB
        assert all(file.st_nlink == 0 for file in files if file.st_size > 0)
        os.kill(pid if victim == "program" else process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
        wait_until(lambda: process_state(pid) in (None, "Z"))
    assert read_stats(stats)["spill_written_bytes"] > 0
    assert read_stats(stats)["exit_status"] == (137 if victim == "program" else None)
