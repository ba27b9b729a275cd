"""Measures the library: allocating, offloading, queued moves, host memory, and NumPy's pool.

python benchmarks/library.py [allocate] [offload] [moves] [host] [numpy] [--quick] [--spill-dir DIR]
"""

import argparse
import collections
import contextlib
import mmap
import os
import random
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ebbtide

MIB = 1 << 20
PAGE = 2 * MIB
PAIRS = 5000
# The disk is taken at its best among these numbers of threads.
DISK_THREADS = (1, 4, 8)


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def pair_timers(stack: contextlib.ExitStack, count: int) -> dict[str, timeit.Timer]:
    """Each times PAIRS allocations and frees, on a device that has `count` live buffers."""
    chance = random.Random(0)
    device = stack.enter_context(ebbtide.Device(budget="64G", spill_limit=0))
    # Every other buffer is freed, which leaves as many holes as live buffers.
    live = [device.allocate(chance.randrange(64, 8192)) for _ in range(2 * count)][::2]
    mixed = [chance.randrange(64, 8192) for _ in range(PAIRS)]
    cases = {
        "1 KiB": ("device.allocate(size).free()", [1024] * PAIRS),
        "1 MiB": ("device.allocate(size).free()", [MIB] * PAIRS),
        "mixed": ("device.allocate(size).free()", mixed),
        "np.empty": ("np.empty(size, np.uint8)", mixed),
    }
    names = {"device": device, "live": live, "np": np}
    return {
        case: timeit.Timer(f"for size in sizes: {statement}", globals=names | {"sizes": sizes})
        for case, (statement, sizes) in cases.items()
    }


def allocation(options: argparse.Namespace) -> None:
    counts = (10**3, 10**4) if options.quick else (10**3, 10**4, 10**5, 10**6)
    costs: dict[tuple[int, str], list[float]] = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        timers = {count: pair_timers(stack, count) for count in counts}
        # In turns, and for long: a shared machine's speed can halve for seconds at a time.
        for _ in range(options.rounds * (5 if options.quick else 100)):
            for count in counts:
                for case, timer in timers[count].items():
                    costs[count, case].append(timer.timeit(1) / PAIRS * 1e9)

    def summary(values: list[float]) -> str:
        deciles = statistics.quantiles(values, n=10)
        return f"{deciles[4]:.0f} ({deciles[0]:.0f} to {deciles[8]:.0f})"

    print("allocate and free, ns a pair: the median, and the first and last deciles")
    print(f"{'live buffers':>14}", *(f"{case:>19}" for case in timers[counts[0]]))
    for count in counts:
        print(f"{count:>14,}", *(f"{summary(costs[count, case]):>19}" for case in timers[count]))


class RawDisk:
    """Direct I/O on a preallocated file, a page at a time, with nothing else to do."""

    def __init__(self, stack: contextlib.ExitStack, directory: str, contents: bytes) -> None:
        named = stack.enter_context(tempfile.NamedTemporaryFile(dir=directory))  # noqa: SIM115
        self._file = os.open(named.name, os.O_RDWR | os.O_DIRECT)
        stack.callback(os.close, self._file)
        os.posix_fallocate(self._file, 0, len(contents))
        memory = mmap.mmap(-1, len(contents) + PAGE, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        start = -np.frombuffer(memory, np.uint8).ctypes.data % PAGE
        self._memory = memoryview(memory)[start : start + len(contents)]
        self._memory[:] = contents

    def seconds(self, call: Callable[..., int], threads: int) -> float:
        def transfer(first: int) -> None:
            for offset in range(first * PAGE, len(self._memory), threads * PAGE):
                if call(self._file, [self._memory[offset : offset + PAGE]], offset) != PAGE:
                    raise OSError("a short transfer")

        with ThreadPoolExecutor(threads) as pool:
            return seconds(lambda: list(pool.map(transfer, range(threads))))


def offloading(options: argparse.Namespace) -> None:
    size = (128 if options.quick else 1024) * MIB
    contents = np.random.default_rng(0).bytes(size)
    with contextlib.ExitStack() as stack:
        device = stack.enter_context(ebbtide.Device(budget=size, spill_dir=options.spill_dir))
        disk = RawDisk(stack, str(device._engine.spill_dir), contents)
        buffer = device.allocate(size)
        buffer.view()[:] = np.frombuffer(contents, np.uint8)
        rounds = []
        for _ in range(options.rounds + 1):
            buffer.mark_dirty()
            times = {"offload": seconds(buffer.offload)}
            times |= {("offload", n): disk.seconds(os.pwritev, n) for n in DISK_THREADS}
            times["reload"] = seconds(lambda: device.pin(read=[buffer]).release())
            times |= {("reload", n): disk.seconds(os.preadv, n) for n in DISK_THREADS}
            rounds.append(times)
        if buffer.view(writable=False).data != contents:
            raise SystemExit("the buffer came back changed")

    def rate(key: object) -> float:
        return size / statistics.median(times[key] for times in rounds[1:]) / 1e9

    print(f"moving {size // MIB} MiB, GB/s (median)")
    print(f"{'':>14} {'ebbtide':>8} {'disk':>8} {'ratio':>8}")
    for way in "offload", "reload":
        raw = max(rate((way, threads)) for threads in DISK_THREADS)
        print(f"{way:>14} {rate(way):>8.2f} {raw:>8.2f} {rate(way) / raw:>8.2f}")


def queued_moves(options: argparse.Namespace) -> None:
    size = (64 if options.quick else 512) * MIB
    times: dict[str, list[float]] = collections.defaultdict(list)
    with ebbtide.Device(budget=size, spill_dir=options.spill_dir) as device:
        stream, buffer = device.stream(), device.allocate(size)
        buffer.view()[:] = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)
        calls = {
            "offload()": buffer.offload,
            "offload(stream)": lambda: buffer.offload(stream),
            "prefetch(stream)": lambda: buffer.prefetch(stream),
            "write_back(stream)": lambda: buffer.write_back(stream),
        }
        for _ in range(options.rounds + 1):
            for name, call in calls.items():
                if name != "prefetch(stream)":
                    buffer.mark_dirty()
                blocked = seconds(call)
                times[f"{name} blocks"].append(blocked)
                times[f"{name} ends"].append(blocked + seconds(stream.synchronize))
                if buffer.resident_bytes != (0 if name.startswith("offload") else size):
                    raise SystemExit(f"{name} left {buffer.resident_bytes:,} bytes in memory")

    print(f"moving {size // MIB} MiB, ms (median)")
    print(f"{'':>18} {'caller blocked':>15} {'until done':>11}")
    for name in calls:
        blocks, ends = (statistics.median(times[f"{name} {e}"][1:]) for e in ("blocks", "ends"))
        print(f"{name:>18} {blocks * 1e3:>15.3f} {ends * 1e3:>11.1f}")


def host_memory(options: argparse.Namespace) -> None:
    cases = {
        "allocate_host": "device.allocate_host(size)",
        "allocate": "device.allocate(size).free()",
        "allocate_host, filled": "device.allocate_host(size)[:] = 1",
        "allocate, filled": "device.allocate(size).view()[:] = 1",
    }
    print("taking memory and dropping it, µs (median)")
    print(f"{'':>9}", *(f"{case:>22}" for case in cases))
    with ebbtide.Device(budget="256M", spill_limit=0) as device:
        for size, count in (4096, 2000), (MIB, 200), (16 * MIB, 10):
            names = {"device": device, "size": size}
            timers = [timeit.Timer(statement, globals=names) for statement in cases.values()]
            rounds = [
                [timer.timeit(count) / count * 1e6 for timer in timers]
                for _ in range(options.rounds * (1 if options.quick else 10))
            ]
            medians = map(statistics.median, zip(*rounds, strict=True))
            print(f"{size >> 10:>5} KiB", *(f"{median:>22.2f}" for median in medians))


def numpy_pool(options: argparse.Namespace) -> None:
    array = np.ones((8 if options.quick else 32) * MIB)

    def work() -> None:
        for _ in range(10):
            np.sqrt(array * 2 + array) - array

    def pooled_work() -> None:
        with ebbtide.numpy.pooled():
            work()

    pairs = [(seconds(work), seconds(pooled_work)) for _ in range(options.rounds)]
    ratio = statistics.median(pooled / stock for stock, pooled in pairs)
    print(
        f"temporaries of {array.nbytes // MIB} MiB under pooled(): {ratio:.2f} of NumPy's own time"
    )


def main() -> None:
    parts = {
        "allocate": allocation,
        "offload": offloading,
        "moves": queued_moves,
        "host": host_memory,
        "numpy": numpy_pool,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it runs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--spill-dir")
    options = parser.parse_args()
    if options.rounds < 1 or not set(options.parts) <= parts.keys():
        parser.error(f"give one round or more, and parts among {', '.join(parts)}")
    time.sleep(1)  # OpenBLAS's threads spin for a while after NumPy's import
    for name in options.parts or parts:
        parts[name](options)
        print()


if __name__ == "__main__":
    main()
