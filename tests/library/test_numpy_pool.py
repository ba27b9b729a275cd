"""NumPy's allocation handler."""

import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ebbtide
from ebbtide.numpy import _CORE, pooled
from support import MIB, code, run_stock
from support.library import resident_kib

handler_of = pytest.importorskip(f"{_CORE}.multiarray").get_handler_name


def test_it_applies_within_the_block_and_arrays_outlive_it():
    with ebbtide.numpy.pooled():
        with pooled():
            arrays = [np.arange(size) for size in (3, MIB)]
        assert handler_of() == "ebbtide"
    assert handler_of(np.ones(3)) == "default_allocator"
    for array in arrays:
        assert handler_of(array) == "ebbtide"
        assert np.array_equal(array, np.arange(array.size))


def test_freed_memory_is_reused_without_faults_and_returned_at_the_end():
    with pooled():
        address = np.ones(64 * MIB, np.uint8).ctypes.data
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(10):
            assert np.ones(64 * MIB, np.uint8).ctypes.data == address
        assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults < 100
        kept = np.ones(32 * MIB, np.uint8)
        before = resident_kib()
    assert before - resident_kib() > 28 << 10
    del kept
    assert before - resident_kib() > 56 << 10


@pytest.mark.parametrize("size", [100, 100_001, 40 * MIB + 3])
def test_zeros_are_zero_in_reused_memory(size):
    with pooled():
        before, used, after = (np.ones(each, np.uint8) for each in (100_001, size, 100_001))
        del used
        assert not np.zeros(size, np.uint8).any()
        assert before.all()
        assert after.all()


def test_untouched_zeros_cost_nothing_and_impossible_arrays_raise():
    with pooled():
        before = resident_kib()
        zeros = np.zeros(1024 * MIB, np.uint8)
        assert resident_kib() - before < 16 << 10
        assert zeros[-1] == 0
        with pytest.raises(MemoryError):
            np.empty(1 << 60, np.uint8)


def test_resizing_keeps_the_contents():
    with pooled():
        array, neighbours = np.arange(20_000), []
        for size in 30_000, 200_000, 20_000, 400_000:
            array.resize(size, refcheck=False)
            neighbours.append(np.ones(10_000))
            assert np.array_equal(array[:20_000], np.arange(20_000))
            assert not array[20_000:].any()
        assert all(each.all() for each in neighbours)


def test_threads_share_the_pool():
    def work(seed):
        with pooled():
            arrays = [np.full(10_000 + 977 * step, seed) for step in range(100)]
            return all((array + 1 == seed + 1).all() for array in arrays)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(8)))


def test_a_fork_has_its_own_copy():
    program = code("""
        import os, ebbtide, numpy as np
        with ebbtide.numpy.pooled():
            array = np.ones(1 << 20)
            if os.fork() == 0:
                array += array * 2
                os._exit(0 if (array == 3).all() else 1)
            assert os.wait()[1] == 0 and (array == 1).all()
    """)
    run_stock(*program).succeeded()
