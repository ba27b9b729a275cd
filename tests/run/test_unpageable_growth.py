"""Unpageable memory that grows too fast, or in steps too small, for the launcher to see it."""

import pytest

from ebbtide._launcher.code_room import CodeRoom
from ebbtide._launcher.memory_files import SharedMemoryTally
from ebbtide._system.limits import CacheMisses
from support import MIB, WITHOUT_TRAPS, code, run_ebbtide, writable_memory_cgroup
from support.parity import run_within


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


@pytest.mark.parametrize(
    "compression", ["measured", pytest.param("always", marks=pytest.mark.long)]
)
def test_a_wide_pool_fits_with_the_kernels_memory_for_it(compression):
    program = code("""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        import numpy as np

        def work(start):
            return int((np.arange(start, start + (2 << 20)) - start).sum())

        held = np.arange(64 << 20)
        with ProcessPoolExecutor(32, multiprocessing.get_context("fork")) as pool:
            assert set(pool.map(work, range(48))) == {work(0)}
        assert held[-1] == len(held) - 1 and held.sum() > 0
    """)
    outcome = run_within(512, *program, env={"_EBBTIDE_COMPRESSION": compression})
    # With workspaces for the codecs in every worker, it would be over 140 MiB.
    assert outcome.stats["peak_unpageable_bytes"] < 125 * MIB


GROWTH = {
    "shared, filled later": "m = mmap.mmap(-1, size); use_up(); fill(m)",
    "private, filled later": "m = mmap.mmap(-1, size, mmap.MAP_PRIVATE); use_up(); fill(m)",
    "private, filled at once": "use_up(); m = mmap.mmap(-1, size, mmap.MAP_PRIVATE); fill(m)",
    "filled by a thread": (
        "m = mmap.mmap(-1, size, mmap.MAP_PRIVATE); use_up(); ThreadPoolExecutor().submit(fill, m)"
        ".result()"
    ),
    "populated": "use_up(); m = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)",
    "read into": "m = mmap.mmap(-1, size); use_up(); os.preadv(source.fileno(), [m], 0)",
    "written": "use_up(); os.write(file, bytes(size))",
    "written bit by bit": "use_up(); [os.write(file, bytes(8192)) for _ in range(size // 8192)]",
    "sent": "use_up(); os.sendfile(file, source.fileno(), 0, size)",
    "allocated": "use_up(); os.posix_fallocate(file, 0, size)",
}


def growing(how):
    return code(f"""
        import mmap, os, tempfile, time
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np

        def use_up():
            global data
            data = np.ones(240 << 20, np.uint8)
            time.sleep(1.2)  # any room that was made beforehand lapses

        def fill(mapping):
            np.frombuffer(mapping, np.uint8)[:] = 2

        file, size, source = os.memfd_create("shared"), 160 << 20, tempfile.TemporaryFile()
        source.truncate(size)
        {GROWTH[how]}
        assert data.all()
        time.sleep(0.6)
    """)


@pytest.mark.parametrize("how", GROWTH)
def test_memory_that_cannot_be_paged_waits_for_room(how):
    # Private mappings are such memory only where system calls cannot be trapped.
    env = WITHOUT_TRAPS if "MAP_PRIVATE" in GROWTH[how] else {}
    run_within(256, *growing(how), env=env)


@pytest.mark.parametrize(("budget", "held"), [(256, True), (128, False)])
def test_a_file_in_memory_counts_where_no_cgroup_counts_it(budget, held):
    stats = run_ebbtide(*growing("sent"), budget=f"{budget}M").succeeded().stats
    assert stats["peak_unpageable_bytes"] > 160 * MIB
    assert stats["budget_held"] == held


def test_shared_memory_is_the_jobs_only_if_it_reported_filling_some():
    tally = SharedMemoryTally(metered=500)
    for reported, metered, expected in [
        (0, 900, 0),  # another job's
        (0, 900, 0),
        (100, 950, 50),  # the report is ahead of the kernel's count
        (100, 1000, 100),
        (100, 1000, 100),
        (100, 1300, 100),
        (100, 1240, 40),
        (100, 0, 0),
    ]:
        tally.update(reported, metered, is_filling=False)
        assert tally.bytes == expected


def test_a_mapped_file_in_use_gets_room_beside_the_frames():
    program = code("""
        import mmap, os, resource, tempfile
        import numpy as np

        def major_faults_in_a_pass():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
            assert not any(library[:: mmap.PAGESIZE])
            return resource.getrusage(resource.RUSAGE_SELF).ru_majflt - before

        data = np.ones(300 << 20, np.uint8)
        with tempfile.TemporaryFile(dir="/var/tmp") as file:
            for _ in range(48):
                file.write(bytes(1 << 20))
                os.fsync(file.fileno())
            library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        assert any(major_faults_in_a_pass() == 0 for _ in range(100))
        assert data.all()
    """)
    group = writable_memory_cgroup()
    if group is not None and "workingset_refault" not in (group / "memory.stat").read_text():
        pytest.skip("this kernel does not count a cgroup's refaults")
    run_within(256, *program)


def test_room_for_code_follows_major_faults_and_fades():
    room = CodeRoom(CacheMisses(5, 100), now=0)
    assert room.update(CacheMisses(5, 900), 2000, now=0, max_bytes=1000) == 0
    assert room.update(CacheMisses(6, 1700), 2000, now=0, max_bytes=1000) == 100
    assert room.update(CacheMisses(6, 1700), 2000, now=60, max_bytes=1000) == 50
    assert room.update(CacheMisses(9, 10**6), 2000, now=60, max_bytes=1000) == 1000
    assert room.update(CacheMisses(9, 10**6), 2000, now=60, max_bytes=-5) == 0


def test_room_that_no_mapped_file_fills_goes_back_within_seconds():
    room = CodeRoom(CacheMisses(0, 0), now=0)
    assert room.update(CacheMisses(1, 8000), 0, now=0, max_bytes=1000) == 1000
    assert 85 < room.update(CacheMisses(1, 8000), 100, now=10, max_bytes=1000) < 100


def test_a_paused_worker_gives_up_its_memory_and_stays_paused():
    program = code("""
        import signal, subprocess, sys, time

        WORK = '''
        import select, sys, time, numpy as np
        data = np.arange(40 << 20)
        print(flush=True)
        last, longest_gap = time.monotonic(), 0
        while True:
            is_due = select.select([sys.stdin], [], [], 0.001)[0]
            last, longest_gap = time.monotonic(), max(longest_gap, time.monotonic() - last)
            if is_due:
                break
        print(data.sum(), longest_gap)
        '''

        def start():
            child = subprocess.Popen([sys.executable, "-c", WORK], stdin=-1, stdout=-1, text=True)
            assert child.stdout.readline()
            return child

        first = start()
        time.sleep(0.1)
        first.send_signal(signal.SIGSTOP)
        time.sleep(0.1)
        paused_at = time.monotonic()
        total, _ = start().communicate("go")[0].split()
        pause = time.monotonic() - paused_at
        first.send_signal(signal.SIGCONT)
        same_total, longest_gap = first.communicate("go")[0].split()
        assert total == same_total and float(longest_gap) >= pause
    """)
    run_within(256, *program)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_program_that_uses_up_the_kernels_mappings_goes_on(when):
    program = code(f"""
        import ctypes, mmap
        import numpy as np

        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_ssize_t

        def map_shards():
            with open("/proc/sys/vm/max_map_count") as limit:
                count = min(int(limit.read()), 65530) - 2500
            for index in range(count):  # neighbours differ, so that they do not merge
                flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
                assert libc.mmap(None, ctypes.c_size_t(1), index % 2, flags, -1, None) != -1

        def gather(seed):
            where = np.random.default_rng(seed).integers(0, len(table), 5000)
            assert (table[where] == where).all()

        table = np.arange(32 << 20)
        if {when == "after"}:
            gather(0)
        map_shards()
        gather(1)
    """)
    run_within(160, *program)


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
