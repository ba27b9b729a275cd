"""Memory that crowds in beside the paged blocks, faster or finer than the launcher can see it."""

import pytest
from parity import run_within

from support import MIB, code


def test_many_forked_workers_fit_a_small_budget():
    program = code("""
        import multiprocessing
        import numpy as np

        def work(row):
            return int(np.cumsum(np.tile(data[row], 4))[-1])

        data = np.arange(20 << 20).reshape(40, -1)
        with multiprocessing.get_context("fork").Pool(14) as pool:
            totals = pool.map_async(work, range(28), chunksize=1).get(timeout=100)
        assert totals == [4 * row.sum() for row in data[:28]]
    """)
    assert run_within(256, *program).stats["processes"] == 15


@pytest.mark.parametrize(
    "make",
    [
        "shared = mmap.mmap(-1, size)",
        "os.ftruncate(file, size); shared = mmap.mmap(file, size)",
        "os.posix_fallocate(file, 0, size); shared = mmap.mmap(file, size)",
    ],
    ids=["anonymous", "truncated", "allocated"],
)
def test_room_is_made_for_shared_memory(make):
    program = code(f"""
        import mmap, os
        import numpy as np

        data = np.ones(240 << 20, np.uint8)
        file, size = os.memfd_create("shared"), 128 << 20
        {make}
        np.frombuffer(shared, np.uint8)[:] = 2
        assert data.all() and shared[-1] == 2
    """)
    run_within(256, *program)


def test_a_heap_of_small_arrays_is_paged():
    program = code("""
        import numpy as np
        images = [np.full((32, 32, 3), index, np.float32) for index in range(30_000)]
        assert all(image[-1, -1, -1] == index for index, image in enumerate(images))
    """)
    assert run_within(192, *program).stats["peak_live_bytes"] > 256 * MIB


def test_a_pipelines_output_is_paged_though_it_is_read_in_small_pieces():
    program = code("""
        import subprocess
        import numpy as np

        data = np.arange(20 << 20)
        copy = subprocess.check_output("cat | cat", shell=True, input=data.data.cast("B"))
        assert np.array_equal(np.frombuffer(copy, data.dtype), data)
    """)
    run_within(160, *program)
