"""Unmapping parts of a paged file mapping, and mapping over them, works as in the kernel."""

import mmap

import pytest

from support import MIB, run_ebbtide
from support.c_programs import cases_of, program, run_paged, run_plainly

TORTURE_PAGE = max(16 * 1024, mmap.PAGESIZE)


@pytest.mark.parametrize(("name", "case"), cases_of("mappings"))
def test_case_passes_as_on_stock(name, case):
    run_plainly(program(name), case).succeeded()
    outcome = run_paged(program(name), case).succeeded()
    assert outcome.stats["spill_written_bytes"] > 0


def test_seeded_calls_end_as_on_stock():
    command = (program("mappings"), "seeded_calls", str(TORTURE_PAGE), "24", "100")
    stock = run_plainly(*command).succeeded()
    outcome = run_paged(*command).succeeded()
    assert outcome.stdout.splitlines() == stock.stdout.splitlines()
    assert outcome.stats["spill_written_bytes"] > 0


def test_seeded_calls_end_as_on_stock_with_full_size_pages(tmp_path):
    command = (program("mappings"), "seeded_calls", str(2 * MIB), "6", "3")
    stock = run_plainly(*command).succeeded()
    outcome = run_ebbtide("--", *command, budget="256M", cwd=tmp_path).succeeded()
    assert outcome.stdout.splitlines() == stock.stdout.splitlines()
