"""Threads whose working sets do not fit together take turns."""

from support import MIB, code
from support.parity import run_within


def test_many_streaming_threads_do_not_evict_each_others_pages():
    program = code("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np

        def work(seed):
            first, second = np.arange(seed, seed + (1 << 18)), np.full(1 << 18, seed)
            together.wait()
            total = first + second
            together.wait()
            return total[-1] == 2 * seed + (1 << 18) - 1 and (total - second == first).all()

        together = threading.Barrier(96)
        with ThreadPoolExecutor(96) as pool:
            assert all(pool.map(work, range(96)))
    """)
    assert run_within(160, *program).stats["spill_read_bytes"] < 6 * 576 * MIB


def test_threads_that_fault_while_they_hold_a_lock_all_finish():
    program = code("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np

        def work(seed):
            first, second = np.arange(1 << 18), np.full(1 << 18, seed)
            together.wait()
            first += second
            with lock:
                total[:] += first - second

        total, lock, together = np.zeros(1 << 18, int), threading.Lock(), threading.Barrier(96)
        with ThreadPoolExecutor(96) as pool:
            list(pool.map(work, range(96)))
        assert (total == 96 * np.arange(1 << 18)).all()
    """)
    run_within(160, *program)
