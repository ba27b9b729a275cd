"""Jobs on this machine, with what a sandbox lacks switched off."""

import pytest

from support import MIB, code, require, run_ebbtide

# Each child dies holding 64 MiB, so the disk is soon full unless their rows are cleared.
FORKS_AND_KILLS = """
import os, signal
kept = [bytes([index]) * (8 << 20) + os.urandom(1) for index in range(12)]
for _ in range(4):
    if (child := os.fork()) == 0:
        more = bytearray(b"01234567x") * (7 << 20)
        os.kill(os.getpid(), signal.SIGKILL if kept[0].count(0) >= 8 << 20 else signal.SIGTERM)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
assert all(block.count(index) >= 8 << 20 for index, block in enumerate(kept))
"""


@pytest.mark.parametrize("missing", ["byte_locks,direct_io,growth_timers", "process_counters"])
def test_a_job_forks_and_pages_without(missing):
    outcome = run_ebbtide(
        *code(FORKS_AND_KILLS),
        budget="128M" if "locks" in missing else "2G",
        flags=["--spill-limit=192M"],
        env={"_EBBTIDE_WITHOUT": missing},
    ).succeeded()
    assert outcome.stats["processes"] == 5
    assert outcome.stats["peak_job_bytes"] > 64 * MIB


def test_a_job_that_a_process_could_not_join_is_not_said_to_be_within_its_budget():
    require("prlimit", "--version")
    # The ledger takes two descriptors for a moment, and only one is left.
    outcome = run_ebbtide("--", "prlimit", "--nofile=4", "dd", "bs=16M").succeeded()
    assert "cannot join the job" in outcome.stderr
    assert "NOT enforced: a process could not join the job" in outcome.stderr
    assert not outcome.stats["budget_held"]
