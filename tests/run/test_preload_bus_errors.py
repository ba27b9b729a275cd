"""The pager owns SIGBUS, and the program still gets its own."""

import signal

import pytest

from support.c_programs import cases_of, program, run_paged, run_plainly


@pytest.mark.parametrize(("name", "case"), cases_of("bus_errors"))
def test_case_passes_as_on_stock(name, case):
    run_plainly(program(name), case).succeeded()
    assert run_paged(program(name), case).succeeded().stats["spill_written_bytes"] > 0


@pytest.mark.parametrize(
    "scene", ["truncated_file", "ignored_crash", "handler_crashes", "sent_signal"]
)
def test_a_bus_error_is_the_same_crash(scene):
    stock = run_plainly(program("bus_errors"), scene)
    paged = run_paged(program("bus_errors"), scene)
    assert paged.status == stock.status == -signal.SIGBUS, paged.stderr
