"""Shared by the tests of the library."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np

import ebbtide
from support import TIMEOUT_SECONDS

PAGE = 64 << 10


@contextlib.contextmanager
def opened(pages: int = 8, **options) -> Iterator[ebbtide.Device]:
    """A host device on which any touch outside a pin is fatal. It must be sound at the end."""
    options = {"page_size": PAGE, "spill_limit": "256M", "_strict": True} | options
    with ebbtide.Device("host", budget=pages * options["page_size"], **options) as device:
        yield device
        if not device.closed:
            assert device._engine.check() is None


def noise(size: int, seed: int = 0) -> np.ndarray:
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(size)), np.uint8)


def filled(device: ebbtide.Device, size: int, seed: int = 0, **options) -> ebbtide.Buffer:
    buffer = device.allocate(size, **options)
    buffer.view()[:] = noise(size, seed)
    return buffer


def holds(buffer: ebbtide.Buffer, seed: int = 0) -> bool:
    return np.array_equal(buffer.view(writable=False), noise(buffer.size, seed))


@contextlib.contextmanager
def stalled(stream: ebbtide.Stream) -> Iterator[threading.Event]:
    """The stream does nothing until the block ends, or the event is set."""
    gate = threading.Event()
    stream.submit(gate.wait, TIMEOUT_SECONDS)
    try:
        yield gate
    finally:
        gate.set()


def resident_kib() -> int:
    with open("/proc/self/smaps_rollup") as rollup:
        return next(int(line.split()[1]) for line in rollup if line.startswith("Anonymous:"))
