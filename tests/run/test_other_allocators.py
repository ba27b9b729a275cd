"""Memory that does not come from libc's malloc is paged where it can be, and reported where not."""

import ctypes.util
import re

import pytest

from support import MIB, WITHOUT_TRAPS, code, require, run_ebbtide
from support.parity import CASES, assert_like_stock, run_within, warnings_in


def test_pyarrow_is_paged():
    assert_like_stock(640, CASES / "foreign_arrow.py")


def test_pandas_is_paged():
    assert_like_stock(320, CASES / "foreign_pandas.py")


def test_a_users_own_arrow_pool_is_respected_and_named():
    program = code("""
        import time
        import pyarrow as pa
        column = pa.repeat(7, 20 << 20)
        print(pa.default_memory_pool().backend_name)
        time.sleep(1)
    """)
    env = {"ARROW_DEFAULT_MEMORY_POOL": "mimalloc", **WITHOUT_TRAPS}
    outcome = run_ebbtide(*program, budget="128M", env=env).succeeded()
    assert outcome.stdout == "mimalloc\n"
    (warning,) = warnings_in(outcome)
    assert "Arrow maps for itself. Unset ARROW_DEFAULT_MEMORY_POOL" in warning


@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc_minimal", "mimalloc"])
def test_paging_beside_a_preloaded_allocator(allocator):
    if (library := ctypes.util.find_library(allocator)) is None:
        pytest.skip(f"lib{allocator} is not installed")
    program = code(f"""
        import ctypes, os
        import numpy as np

        assert {library!r} in open("/proc/self/maps").read()
        grown = bytearray()
        while len(grown) < 100 << 20:  # moves from their heap to ours
            grown += b"x" * 4096
        data = np.arange(20 << 20)

        cxx = ctypes.CDLL(None)
        new, delete = cxx._Znwm, cxx._ZdlPvm
        new.restype = ctypes.c_void_p
        size = ctypes.c_size_t(200 << 20)
        block = ctypes.c_void_p(new(size))
        ctypes.memset(block, 1, size.value)
        delete(block, size)

        child = os.fork()
        assert grown.count(b"x") == len(grown)
        assert data.sum() == len(data) * (len(data) - 1) // 2
        assert child == 0 or os.waitpid(child, 0)[1] == 0
    """)
    run_within(192, *program, env={"LD_PRELOAD": library})


def test_polars_gets_one_warning_and_goes_on():
    outcome = run_ebbtide(CASES / "foreign_polars.py", env=WITHOUT_TRAPS).succeeded()
    assert outcome.stdout == "digest 794279e48840575a\n"
    (warning,) = warnings_in(outcome)
    assert re.search(r"[\d,]+ MiB cannot be paged.*that polars maps for itself. Raise", warning)
    assert not outcome.stats["budget_held"]
    assert outcome.stats["peak_unpageable_bytes"] > 256 * MIB


def test_a_kill_by_the_kernel_names_polars_and_breaks_the_budget():
    # A library that is loaded and fills the memory between two surveys cannot be named.
    program = code(f"""
        import runpy, time
        import polars
        held = polars.int_range(4 << 20, eager=True)
        time.sleep(1)
        runpy.run_path({str(CASES / "foreign_polars.py")!r})
    """)
    outcome = run_ebbtide(*program, cap_mib=256, env=WITHOUT_TRAPS)
    assert outcome.status == outcome.stats["exit_status"] == 137
    assert re.search("out of memory.*that polars maps for itself", outcome.stderr), outcome.stderr
    assert "NOT held" in outcome.stderr
    assert not outcome.stats["budget_held"]


def test_a_killed_worker_breaks_the_budget_though_its_parent_succeeds():
    program = code("""
        import os
        if os.fork() == 0:
            objects = [b'x' * size for size in [400] * 1_500_000]
        print(os.wait()[1])
    """)
    outcome = run_ebbtide(*program, budget="128M", cap_mib=128, env=WITHOUT_TRAPS).succeeded()
    assert outcome.stdout == "9\n"
    assert re.search("out of memory.*cannot page Python's objects", outcome.stderr)
    assert not outcome.stats["budget_held"]


def test_a_static_program_is_reported(tmp_path):
    (tmp_path / "main.c").write_text("int main(void) { return 3; }")
    require("cc", "-static", "-o", tmp_path / "static", tmp_path / "main.c")
    outcome = run_ebbtide("--", tmp_path / "static")
    assert outcome.status == 3
    (warning,) = warnings_in(outcome)
    assert "the preload did not take" in warning
    assert not outcome.stats["preloaded"]
