"""The real frameworks on a real NVIDIA GPU: each program prints what it prints without ebbtide."""

import sys

import pytest
from gpu_check import SKIPPED_STATUS, checks

from support import GIB, ROOT, require, run_ebbtide, run_stock
from support.accelerators import require_hardware

PROGRAMS = ROOT / "tests" / "frameworks" / "cuda_programs.py"


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    require_hardware("cuda:0")
    require(sys.executable, "-c", "import torch; torch.cuda.init()")


@pytest.mark.parametrize(
    "name",
    [check.name for check in checks(is_rehearsal=False) if check.arguments[0] == PROGRAMS],
)
def test_program(name):
    outcome = run_stock(PROGRAMS, name)
    if outcome.status == SKIPPED_STATUS:
        pytest.skip(outcome.stdout.strip())
    outcome.succeeded()


def test_a_program_that_uses_the_gpu_has_its_host_memory_paged():
    outcome = run_ebbtide(PROGRAMS, "large_host_arrays", "stock", budget="2500M").succeeded()
    assert outcome.stdout == run_stock(PROGRAMS, "large_host_arrays", "stock").succeeded().stdout
    assert outcome.stats["spill_read_bytes"] > GIB
