"""gVisor, the sandbox of Cloud Run and GKE Sandbox."""

import sys

import pytest
from host import require_programs
from jobs import DEVICE_JOB, findings_of

from support import EBBTIDE, MIB, Outcome, code, read_stats, require, run, run_stock
from support.parity import CASES, assert_paged

pytestmark = [pytest.mark.platform, pytest.mark.timeout(3600)]

RUNSC = ("runsc", "--rootless", "--network=none", "--ignore-cgroups", "do")
# The kernel charges gVisor's own memory to the limit too, and nothing inside can see it.
SANDBOX_MIB = 64


@pytest.fixture(scope="module", autouse=True)
def _gvisor():
    require_programs({"runsc": "runsc"})
    require(*RUNSC, "true")


def sandboxed(*command, overlay=False, **options):
    """Without the overlay in RAM, the sandbox writes to this machine's disks."""
    return run([*RUNSC, f"--force-overlay={overlay}", *command], timeout=900, **options)


@pytest.fixture
def run_within(tmp_path):
    def run_within(mib, *program):
        flags = [f"--budget={mib}M", "--stats", tmp_path / "stats.json"]
        done = sandboxed(*EBBTIDE, "run", *flags, *program, cap_mib=mib + SANDBOX_MIB)
        return Outcome(done.status, done.stdout, done.stderr, read_stats(tmp_path / "stats.json"))

    return run_within


def test_doctor_passes_and_says_what_is_missing():
    findings = findings_of(sandboxed(*EBBTIDE, "doctor", "--json"))
    assert {findings[topic]["verdict"] for topic in ("spill directory", "round trip")} == {"ok"}
    assert {findings[topic]["verdict"] for topic in ("system calls", "measurement")} == {"warning"}
    assert "a file each" in findings["process locks"]["detail"]


def test_objects_beyond_the_budget_are_reported():
    program = code("import time; kept = [bytes(999) for _ in range(150_000)]; time.sleep(2)")
    outcome = sandboxed(*EBBTIDE, "run", "--budget=96M", *program).succeeded()
    assert "NOT held to the budget" in outcome.stderr


def test_a_device_spills_and_reads_back():
    assert int(sandboxed(sys.executable, "-c", DEVICE_JOB).succeeded().stdout) >= 64 * MIB


def test_an_overlay_in_ram_is_no_spill_directory():
    outcome = sandboxed(*EBBTIDE, "run", "--spill-dir=/var/tmp", "-c", "pass", overlay=True)
    assert outcome.status == 2
    assert "/var/tmp is in RAM (an overlay on tmpfs)" in outcome.stderr


@pytest.mark.parametrize(
    "case",
    ["signals_faulthandler_masked", "alloc_zeros_resize", "file_save_load", "fork_isolation"],
)
def test_a_case_gives_stocks_digest(run_within, case):
    outcome = run_within(256, CASES / f"{case}.py").succeeded()
    assert outcome.stdout == run_stock(CASES / f"{case}.py").succeeded().stdout
    assert_paged(outcome)
    assert "pages large blocks only" in outcome.stderr
    assert outcome.stats["peak_job_bytes"] > 160 * MIB
