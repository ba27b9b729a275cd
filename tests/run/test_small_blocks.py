"""Slabs and the threads' caches behave as glibc's allocator does, and keep little."""

import signal

import pytest

from support import MIB, run_ebbtide
from support.c_programs import cases_of, library, program, run_paged, run_plainly

NAME = "small_blocks"


@pytest.mark.parametrize("case", [case for _, case in cases_of(NAME)])
def test_case_passes_as_on_stock(case):
    run_plainly(program(NAME), case).succeeded()
    run_paged(program(NAME), case, torture=False).succeeded()


def test_a_signal_handler_may_allocate_and_fork():
    run_paged(program(NAME), "a_handler_allocates_and_forks", torture=False).succeeded()


@pytest.mark.parametrize(
    ("size", "mistake"),
    [
        ("48", "again"),
        ("48", "inside"),
        ("1000", "elsewhere"),
        ("1000", "realloc"),
        ("20000", "elsewhere"),
        ("65536", "again"),
        ("65536", "realloc"),
    ],
)
def test_a_bad_free_aborts(size, mistake):
    outcome = run_paged(program(NAME), "bad_free", size, mistake, torture=False)
    assert outcome.status == -signal.SIGABRT
    assert "invalid pointer or double free" in outcome.stderr


def test_hundreds_of_idle_threads_keep_little():
    """Caches that kept all that they could would take 300 MiB."""
    outcome = run_ebbtide("--", program(NAME), "hundreds_of_idle_threads", budget="1G").succeeded()
    assert outcome.stats["peak_unpageable_bytes"] + outcome.stats["peak_live_bytes"] < 100 * MIB


def test_after_deep_binding_every_threads_blocks_are_glibcs():
    scene = ("deep_binding_stops_every_threads_cache", library("mapping_library"))
    run_paged(program(NAME), *scene, torture=False).succeeded()
