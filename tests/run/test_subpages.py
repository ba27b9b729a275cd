"""Scattered access gives stock's bytes with each way of mapping subpages."""

import pytest

from support import GIB, code, run_ebbtide, run_stock
from support.parity import CASES, assert_like_stock

METHODS = ["userfaultfd", "guards", "mappings"]

# Threads scatter over a table that half compresses, on both sides of a fork.
SCATTER = code("""
    import hashlib, os, sys
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np

    words, steps = int(sys.argv[1]), int(sys.argv[2])
    table = np.arange(words, dtype=np.uint64)
    table[::2][: words // 4] = np.random.default_rng(0).bit_generator.random_raw(words // 4)

    def scatter(seed):
        places = np.random.default_rng(seed).integers(words // 4, size=steps) * 4 + seed % 4
        for part in np.split(places, 10):
            table[part] += table[part[::-1]]

    def work(first):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(scatter, range(first, first + 4)))

    work(0)
    child = os.fork()
    if child:
        assert os.waitpid(child, 0)[1] == 0
    work(8 if child else 4)
    print(hashlib.sha256(table).hexdigest(), flush=True)
""")


@pytest.mark.parametrize("method", METHODS)
def test_scattered_updates_hold_the_budget(method):
    program = (*SCATTER, str(24 << 20), "1500")
    env = {"_EBBTIDE_SUBPAGES": method}
    outcome = run_ebbtide(*program, budget="160M", cap_mib=160, env=env).succeeded()
    assert outcome.stdout == run_stock(*program).stdout
    # In whole pages, the misses would read over 20 GiB.
    assert outcome.stats["spill_read_bytes"] < 4 * GIB


def test_a_walk_down_short_rows_keeps_its_subpages_on_a_disk_of_any_speed():
    program = code("""
        import numpy as np
        table = np.random.default_rng(0).bit_generator.random_raw((4500, 9000))
        print([table[:, column].sum() for column in range(600)] == list(table[:, :600].sum(0)))
    """)
    outcome = run_ebbtide(*program, budget="160M").succeeded()
    assert outcome.stdout == "True\n"
    # Whole pages, or runs as long as a row, would read over 100 GiB.
    assert outcome.stats["spill_read_bytes"] < 10 * GIB


@pytest.mark.parametrize("method", METHODS)
def test_scattered_updates_under_torture(method):
    program = (*SCATTER, str(1 << 20), "1000")
    env = {"_EBBTIDE_SUBPAGES": method}
    outcome = run_ebbtide(*program, flags=["--torture"], env=env).succeeded()
    assert outcome.stdout == run_stock(*program).stdout


@pytest.mark.long
@pytest.mark.parametrize("compression", ["always", "measured"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", ["access_transpose_columns", "fork_isolation"])
def test_a_case_gives_stocks_digest(case, method, compression):
    env = {"_EBBTIDE_SUBPAGES": method, "_EBBTIDE_COMPRESSION": compression}
    assert_like_stock(256, CASES / f"{case}.py", env=env)
