"""A thread cannot tell that it was faulted, and the program's handlers run as on stock."""

import signal

import pytest

from support import code, run_ebbtide
from support.c_programs import cases_of, library, program, run_paged, run_plainly


@pytest.mark.parametrize(("name", "case"), cases_of("signal_stacks", "handlers"))
def test_case_passes_as_on_stock(name, case):
    run_plainly(program(name), case).succeeded()
    outcome = run_paged(program(name), case).succeeded()
    assert outcome.stats["spill_written_bytes"] > 0


@pytest.mark.parametrize("traps", ["on", "off"])
@pytest.mark.parametrize(("name", "case"), cases_of("wakeups"))
def test_a_signal_ends_a_wait_as_on_stock(name, case, traps):
    run_plainly(program(name), case).succeeded()
    env = {"_EBBTIDE_PAGE_ALL": traps}
    outcome = run_paged(program(name), case, torture=False, env=env).succeeded()
    assert outcome.stats["peak_live_bytes"] > 0


@pytest.mark.parametrize(
    "scene",
    [
        "a_handler_forks_in_malloc",
        "a_handler_faults_in_malloc_while_another_thread_forks",
        "signals_in_malloc_keep_their_order_and_masks",
    ],
)
def test_a_handler_may_interrupt_the_allocator(scene):
    run_plainly(program("handlers"), scene).succeeded()
    outcome = run_paged(program("handlers"), scene, torture=False).succeeded()
    assert outcome.stats["peak_live_bytes"] > 0


@pytest.mark.parametrize("refused", ["nothing", "wipe"])
def test_only_a_copy_that_skips_the_fork_handlers_is_stopped(refused):
    settings = [f"LD_PRELOAD={library('fault_shim')}", f"FAULT={refused} 1 1 4096"]
    outcome = run_paged("env", *settings, program("handlers"), "children_of_each_kind")
    assert (outcome.status, outcome.stdout) == (74, "both ran\n"), outcome.stderr
    assert "a child made by clone() or _Fork()" in outcome.stderr
    assert ("fault fired" in outcome.stderr) == (refused == "wipe")


def test_faulthandler_reports_a_stack_overflow_from_its_own_stack(tmp_path):
    job = code("""
        import faulthandler

        faulthandler.enable()
        blocks = [bytearray([index]) * (8 << 20) for index in range(10)]
        faulthandler._stack_overflow()
    """)
    outcome = run_ebbtide(*job, budget="64M", cwd=tmp_path)
    assert outcome.status == -signal.SIGSEGV
    assert outcome.stderr.count("Fatal Python error: Segmentation fault") == 1
