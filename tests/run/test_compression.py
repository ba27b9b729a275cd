"""Spilled pages are compressed where that is faster than the disk, and come back the same."""

import sys

import pytest

from support import MIB, WITHOUT_TRAPS, code, run_ebbtide
from support.c_programs import library
from support.parity import CASES, assert_like_stock

CONTENTS = {
    "counting": "np.arange(seed, seed + WORDS)",
    "constant": "np.full(WORDS, seed)",
    "random": "np.random.default_rng(seed).bit_generator.random_raw(WORDS)",
}


def saved_share(contents, **options):
    """The part of the traffic that compression saves on a disk of 50 MB/s."""
    program = code(f"""
        import numpy as np
        WORDS = 1 << 20
        make = lambda seed: {CONTENTS[contents]}
        arrays = [make(seed) for seed in range(12)]
        assert all(np.array_equal(array, make(seed)) for seed, array in enumerate(arrays))
    """)
    slow = ["--", "env", f"LD_PRELOAD={library('fault_shim')}", f"FAULT=slow 20 0 {sys.maxsize}"]
    outcome = run_ebbtide(*slow, sys.executable, *program, budget="96M", **options)
    stats = outcome.succeeded().stats
    assert stats["spill_written_bytes"] > 32 * MIB
    assert ("compression saved" in outcome.stderr) == (stats["compression_saved_bytes"] > 0)
    traffic = stats["spill_written_bytes"] + stats["spill_read_bytes"]
    return stats["compression_saved_bytes"] / traffic


@pytest.mark.parametrize("contents", ["counting", "constant"])
def test_a_slow_disk_gets_less_of_what_compresses(contents):
    assert saved_share(contents) > 0.5


def test_random_bytes_are_written_as_they_are():
    # The interpreter's own objects do compress, so they are left unpaged.
    assert saved_share("random", env=WITHOUT_TRAPS) < 0.05


def test_the_flag_turns_it_off():
    assert saved_share("constant", flags=["--no-compress"]) == 0


@pytest.mark.parametrize("case", ["fork_isolation", "threads_neighbour_slices"])
def test_a_case_gives_stocks_digest_with_every_method(case):
    outcome = assert_like_stock(256, CASES / f"{case}.py", env={"_EBBTIDE_COMPRESSION": "always"})
    assert outcome.stats["compression_saved_bytes"] > 0


def test_a_program_that_loads_the_same_libraries_gets_its_own():
    program = code("""
        import ctypes, os, time
        import numpy as np

        arrays = [np.arange(seed, seed + (1 << 20)) for seed in range(12)]
        while "libzstd" not in open("/proc/self/maps").read():
            time.sleep(0.01)
        try:
            ctypes.CDLL("libzstd.so.1", os.RTLD_NOLOAD)
        except OSError:
            print("not loaded")
    """)
    assert run_ebbtide(*program, budget="96M").succeeded().stdout == "not loaded\n"
