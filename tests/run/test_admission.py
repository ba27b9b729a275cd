"""A block that memory and disk cannot hold gives MemoryError, and a granted one can be filled."""

import pytest

from support import code, run_ebbtide


def run_with_small_disk(source):
    """Memory and disk hold 250 to 300 MiB of blocks."""
    outcome = run_ebbtide(*code(source), budget="192M", flags=["--spill-limit", "192M"])
    return outcome.succeeded().stdout.split()


@pytest.mark.parametrize(
    ("worker", "delay"),
    [("threading.Thread", 0), ("fork.Process", 0), ("fork.Process", 0.3)],
    ids=["threads", "processes", "one after another"],
)
def test_of_several_blocks_that_each_fit_only_one_is_granted(worker, delay):
    verdicts = run_with_small_disk(f"""
        import multiprocessing, os, threading, time
        import numpy as np

        def work(index):
            gate.wait()
            time.sleep({delay} * index)
            try:
                block = np.empty(180 << 20, np.uint8)
            except MemoryError:
                block = np.empty(1, np.uint8)
            gate.wait()
            block[:] = index
            assert block.min() == block.max() == index
            os.write(1, b"%d " % (len(block) >> 20))

        fork = multiprocessing.get_context("fork")
        gate = fork.Barrier(3)
        workers = [{worker}(target=work, args=[index]) for index in range(3)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
    """)
    assert sorted(verdicts) == ["0", "0", "180"]


@pytest.mark.parametrize("step_mib", [10, 40])
@pytest.mark.parametrize("first", ["del inherited", "pass"], ids=["frees", "keeps"])
def test_a_child_gets_what_its_parent_leaves(first, step_mib):
    [granted] = run_with_small_disk(f"""
        import os
        import numpy as np

        inherited = np.full(150 << 20, 7, np.uint8)
        if (child := os.fork()) == 0:
            {first}
            own = []
            try:
                while len(own) < 40:
                    own.append(np.full({step_mib} << 20, len(own), np.uint8))
            except MemoryError:
                assert all(part.min() == part.max() == n for n, part in enumerate(own))
                print(len(own) * {step_mib}, flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0 and inherited.min() == inherited.max() == 7
    """)
    assert 80 <= int(granted) <= 2 * 192 - 150


def test_what_a_dead_process_was_granted_can_be_granted_again():
    assert run_with_small_disk("""
        import os, signal
        import numpy as np

        for _ in range(3):
            if (child := os.fork()) == 0:
                block = np.ones(200 << 20, np.uint8)
                print(block.all(), flush=True)
                signal.raise_signal(signal.SIGKILL)
            os.waitpid(child, 0)
    """) == 3 * ["True"]


def test_a_block_cannot_grow_past_what_memory_and_disk_hold():
    [size] = run_with_small_disk("""
        block = bytearray()
        try:
            while len(block) < 500 << 20:
                block += b"x" * (8 << 20)
        except MemoryError:
            assert block.count(b"x") == len(block)
            print(len(block) >> 20)
    """)
    assert 128 <= int(size) <= 2 * 192


def test_a_paused_process_does_not_hold_up_a_job_whose_disk_is_full():
    assert run_with_small_disk("""
        import signal, subprocess, sys
        import numpy as np

        work = "block = b'x' * (6 << 20); print(flush=True); input(); print(len(block) >> 20)"
        small = subprocess.Popen([sys.executable, "-c", work], stdin=-1, stdout=-1, text=True)
        small.stdout.readline()
        small.send_signal(signal.SIGSTOP)
        blocks = []
        try:
            while len(blocks) < 100:
                blocks.append(np.full(4 << 20, len(blocks), np.uint8))
        except MemoryError:
            print(all(block.min() == block.max() == n for n, block in enumerate(blocks)))
        small.send_signal(signal.SIGCONT)
        print(small.communicate("\\n")[0])
    """) == ["True", "6"]
