"""Times what paging costs on an NVIDIA GPU, by page size: the driver's calls, and a round trip.

python benchmarks/cuda_paging.py [--mib N]
"""

import argparse
import contextlib
import ctypes
import statistics
import struct
import sys
import time
from collections import defaultdict
from ctypes import byref, c_uint64

import ebbtide

MIB = 1 << 20
PAGE_SIZES = (2 * MIB, 8 * MIB, 32 * MIB)
ROUNDS = 5
# CUmemAllocationProp and CUmemAccessDesc for the first device: its own memory, to read and write.
PROPERTIES = struct.pack("4i16x", 1, 0, 1, 0)
ACCESS = struct.pack("3i", 1, 0, 3)
NON_BLOCKING = 1


class Driver:
    """Calls libcuda.so.1, in the first device's primary context."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.call("cuCtxPushCurrent_v2", self.make("cuDevicePrimaryCtxRetain", 0))

    def call(self, name, *arguments):
        words = (c_uint64(each) if isinstance(each, int) else each for each in arguments)
        if code := getattr(self.library, name)(*words):
            sys.exit(f"{name} failed with error {code}")

    def make(self, name, *arguments):
        made = c_uint64()
        self.call(name, byref(made), *arguments)
        return made.value


def call_costs(driver, page, size):
    """Seconds a page for each call, with those that can cover many pages made both ways."""
    start = driver.make("cuMemAddressReserve", size, 0, 0, 0)
    pages = range(start, start + size, page)
    samples = defaultdict(list)

    @contextlib.contextmanager
    def timed(name):
        before = time.perf_counter()
        yield
        samples[name].append((time.perf_counter() - before) / len(pages))

    for _ in range(ROUNDS):
        with timed("Create"):
            frames = [driver.make("cuMemCreate", page, PROPERTIES, 0) for _ in pages]
        for manner, step in ("singly", page), ("in one call", size):
            with timed("Map"):
                for address, frame in zip(pages, frames, strict=True):
                    driver.call("cuMemMap", address, page, 0, frame, 0)
            with timed(f"Set access {manner}"):
                for address in range(start, start + size, step):
                    driver.call("cuMemSetAccess", address, step, ACCESS, 1)
            with timed(f"Unmap {manner}"):
                for address in range(start, start + size, step):
                    driver.call("cuMemUnmap", address, step)
        with timed("Release"):
            for frame in frames:
                driver.call("cuMemRelease", frame)
    driver.call("cuMemAddressFree", start, size)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def calls_beside_work(driver, size):
    """Yields each call, its seconds, and how long a stream went on with other memory after it."""
    page = PAGE_SIZES[0]
    busy = driver.make("cuMemAddressReserve", size + page, 0, 0, 0)
    driver.call("cuMemMap", busy, size, 0, driver.make("cuMemCreate", size, PROPERTIES, 0), 0)
    driver.call("cuMemSetAccess", busy, size, ACCESS, 1)
    stream = driver.make("cuStreamCreate", NON_BLOCKING)
    for name, *arguments in (
        ("cuMemMap", 0, driver.make("cuMemCreate", page, PROPERTIES, 0), 0),
        ("cuMemSetAccess", ACCESS, 1),
        ("cuMemUnmap",),
    ):
        for _ in range(size // MIB):
            driver.call("cuMemsetD8Async", busy, 0, size, stream)
        before = time.perf_counter()
        driver.call(name, busy + size, page, *arguments)
        after = time.perf_counter()
        driver.call("cuStreamSynchronize", stream)
        yield name, after - before, time.perf_counter() - after


def paging_rate(page, size):
    """Bytes a second through ebbtide, to the host cache and back."""
    with ebbtide.Device("cuda", budget=size, host_cache=2 * size, page_size=page) as device:
        buffer, seconds = device.allocate(size), []
        device.pin(write=[buffer]).release()
        for _ in range(ROUNDS):
            start = time.perf_counter()
            buffer.offload()
            device.pin(write=[buffer]).release()
            seconds.append(time.perf_counter() - start)
    return 2 * size / statistics.median(seconds)


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=512, help="how much to map at a time")
    size = parser.parse_args().mib * MIB
    if size <= 0 or size % PAGE_SIZES[-1] != 0:
        parser.error(f"--mib must be a positive multiple of {PAGE_SIZES[-1] // MIB}")
    try:
        driver = Driver()
    except OSError as error:
        sys.exit(f"this needs an NVIDIA GPU: {error}")

    costs = [call_costs(driver, page, size) for page in PAGE_SIZES]
    print_row("Microseconds a page", *(f"{page // MIB} MiB" for page in PAGE_SIZES))
    print_row("---", *("--:" for _ in PAGE_SIZES))
    for name in costs[0]:
        print_row(name, *(f"{each[name] * 1e6:,.1f}" for each in costs))
    rates = (paging_rate(page, size) for page in PAGE_SIZES)
    print_row("Offload and reload, GB/s", *(f"{rate / 1e9:.1f}" for rate in rates))

    print("\nA call that leaves the stream no work has waited for it.\n")
    print_row("Beside a busy stream", "The call, ms", "Work left, ms")
    print_row("---", "--:", "--:")
    for name, *seconds in calls_beside_work(driver, size):
        print_row(name, *(f"{each * 1e3:.2f}" for each in seconds))


if __name__ == "__main__":
    main()
