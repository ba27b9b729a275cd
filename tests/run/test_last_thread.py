"""A process whose main thread has ended exits as it does on the stock system."""

import pytest

from support.c_programs import cases_of, program, run_paged, run_plainly


@pytest.mark.parametrize(("name", "case"), cases_of("last_thread"))
def test_case_passes_as_on_stock(name, case):
    run_plainly(program(name), case).succeeded()
    run_paged(program(name), case).succeeded()
