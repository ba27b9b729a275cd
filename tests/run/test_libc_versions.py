"""The preload shows a program the glibc that it really has."""

import pytest

from support.c_programs import cases_of, program, run_paged, run_plainly


@pytest.mark.parametrize(("name", "case"), cases_of("libc_versions"))
def test_case_passes_as_on_stock(name, case):
    run_plainly(program(name), case).succeeded()
    assert run_paged(program(name), case).succeeded().stats["spill_written_bytes"] > 0
