"""Where all memory can be paged, small blocks are, and what is freed of them is dead."""

import ctypes.util
import shutil

import pytest

from ebbtide._system.capabilities import can_trap_system_calls
from support import MIB, run_ebbtide
from support.c_programs import library, program, run_paged

NAME = "small_blocks"

pytestmark = pytest.mark.skipif(not can_trap_system_calls(), reason="no Syscall User Dispatch")


def test_more_than_the_budget_survives_paging_and_a_fork():
    outcome = run_paged(program(NAME), "more_than_the_budget", torture=False, cap_mib=64)
    assert outcome.succeeded().stats["peak_live_bytes"] > 120 * MIB
    assert outcome.stats["budget_held"]


def test_freed_memory_serves_any_size_and_is_not_written():
    outcome = run_ebbtide("--", program(NAME), "waves_then_an_array", budget="128M").succeeded()
    assert outcome.stats["spill_written_bytes"] < 16 * MIB
    assert outcome.stats["peak_unpageable_bytes"] < 32 * MIB


def test_freeing_a_cold_block_does_not_bring_it_back():
    stats = run_paged(program(NAME), "free_cold_blocks", torture=False).succeeded().stats
    assert stats["spill_written_bytes"] > 32 * MIB
    assert stats["spill_read_bytes"] < stats["spill_written_bytes"] / 4


def test_the_programs_blocks_are_paged_and_libcs_are_not():
    run_paged(program(NAME), "only_the_programs_blocks_leave").succeeded()


def test_a_drivers_blocks_are_not_paged(tmp_path):
    names = ("libplain.so", "libcuda.so.1")
    paths = [shutil.copy(library("mapping_library"), tmp_path / name) for name in names]
    outcome = run_paged(program(NAME), "allocates_in_libraries", *paths).succeeded()
    assert outcome.stdout.split() == ["paged", "kept"]


def test_short_programs_do_not_join_the_job():
    outcome = run_paged("sh", "-c", "ls -l /usr/lib > listing; ls / > listing", torture=False)
    assert outcome.succeeded().stats["processes"] == 0


def test_a_preloaded_allocator_gives_way_once_its_blocks_pile_up():
    if (jemalloc := ctypes.util.find_library("jemalloc")) is None:
        pytest.skip("libjemalloc is not installed")
    command = ("--", program(NAME), "more_than_the_budget")
    outcome = run_ebbtide(*command, budget="96M", env={"LD_PRELOAD": jemalloc}).succeeded()
    assert outcome.stats["peak_live_bytes"] > 100 * MIB
    assert outcome.stats["budget_held"]


def test_a_block_goes_back_to_its_own_allocator_if_paging_begins_meanwhile():
    env = {"LD_PRELOAD": str(library("mapping_library", "-DOWN_BLOCK"))}
    outcome = run_paged(program(NAME), "paging_begins_during_a_request", torture=False, env=env)
    assert outcome.succeeded().stats["peak_live_bytes"] > 4 * MIB
