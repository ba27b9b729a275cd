"""An `ebbtide run` within another keeps both promises."""

import pytest

from support import EBBTIDE, MIB, PAGING_JOB, code, read_stats, run, run_ebbtide
from support.parity import assert_paged


@pytest.mark.parametrize("flags", [(), ("--budget=1G",)], ids=["default", "larger"])
def test_a_run_that_asks_for_as_much_becomes_part_of_the_outer_job(flags):
    outcome = run_ebbtide("--", *EBBTIDE, "run", *flags, *code(PAGING_JOB)).succeeded()
    assert_paged(outcome)
    assert "already in a job with a budget of 256 MiB" in outcome.stderr


def test_a_run_that_asks_for_less_is_a_job_of_its_own(tmp_path):
    inner = [*EBBTIDE, "run", "--budget=128M", "--stats", tmp_path / "inner.json"]
    outcome = run_ebbtide("--", *inner, *code(PAGING_JOB), cap_mib=256).succeeded()
    stats = read_stats(tmp_path / "inner.json")
    assert stats["budget_held"]
    assert stats["spill_written_bytes"] > 384 * MIB
    assert outcome.stats["budget_held"]


def test_a_job_that_has_ended_encloses_nothing():
    reference = run_ebbtide("--", "printenv", "EBBTIDE_JOB").succeeded().stdout.strip()
    outcome = run([*EBBTIDE, "run", "--budget=300M", "--", "true"], env={"EBBTIDE_JOB": reference})
    assert "within the budget of 300 MiB" in outcome.succeeded().stderr
