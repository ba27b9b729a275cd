"""A system call that no hook sees gets paged memory just as it would get any other."""

import pytest

from ebbtide._system.capabilities import can_trap_system_calls
from support import WITHOUT_TRAPS
from support.c_programs import cases_of, program, run_paged, run_plainly

pytestmark = pytest.mark.skipif(not can_trap_system_calls(), reason="no Syscall User Dispatch")


@pytest.mark.parametrize(("name", "case"), cases_of("inline_calls"))
def test_case_passes_as_on_stock(name, case):
    run_plainly(program(name), case).succeeded()
    assert run_paged(program(name), case).succeeded().stats["spill_written_bytes"] > 0


def test_the_cases_fail_without_the_trap():
    outcome = run_paged(program("inline_calls"), "sockets", env=WITHOUT_TRAPS)
    assert outcome.status == 1
    assert "failed: COLD(socketpair" in outcome.stderr


@pytest.mark.long
@pytest.mark.parametrize(("name", "case"), cases_of("small_calls", "transfers", "threads"))
def test_the_hooks_alone_cover_libcs_wrappers(name, case):
    run_paged(program(name), case, env=WITHOUT_TRAPS).succeeded()
