"""CuPy: ebbtide as its allocator."""

import importlib
import threading
import weakref
from typing import Any

from ebbtide._base.errors import Error
from ebbtide._base.totals import Stats
from ebbtide._frameworks.registry import FrameworkDevice, devices
from ebbtide._library.arguments import Size

__all__ = ["empty_cache", "install", "stats"]

_PER_THREAD_STREAM = 2
_MAX_IDLE_STREAMS = 32


def install(budget: Size | None = None) -> None:
    """Makes ebbtide CuPy's allocator. Nothing is offloaded.

    `budget` is for each device; the default is nearly all that it has free.
    """
    cuda = importlib.import_module("cupy").cuda
    devices.configure("cuda", budget=budget)

    # In Python, since CuPy's C interface has no stream and no way to fail.
    def allocate(size: int) -> Any:
        index = cuda.runtime.getDevice()
        block = _Block(devices.open(index), size, cuda.get_current_stream()) if size else None
        address = 0 if block is None else block.address
        return cuda.MemoryPointer(cuda.UnownedMemory(address, size, block, index), 0)

    cuda.set_allocator(allocate)


def empty_cache() -> None:
    """Gives the memory that no array uses back to the driver."""
    for entry in devices.opened:
        entry.allocator.empty_cache()


def stats(device: int = 0) -> Stats:
    return devices.stats(device)


class _Block:
    __slots__ = ("__weakref__", "_allocator", "address")

    def __init__(self, entry: FrameworkDevice, size: int, stream: Any) -> None:
        self._allocator, self.address = entry.allocator, 0
        if stream.ptr == _PER_THREAD_STREAM:
            raise Error("ebbtide cannot follow per-thread default streams; use a cupy.cuda.Stream")
        if stream.ptr != 0:
            if stream.is_capturing():
                raise Error("ebbtide cannot allocate while a stream captures a CUDA graph")
            _streams.keep(entry, stream, self)
        self.address = entry.allocator.allocate(size, stream.ptr)

    def __del__(self) -> None:
        self._allocator.free(self.address)


class _Streams:
    """CuPy destroys a stream with its last reference, but a free records an event on it later."""

    def __init__(self) -> None:
        self._kept: dict[tuple[FrameworkDevice, int], tuple[object, weakref.WeakSet[_Block]]] = {}
        self._lock = threading.RLock()

    def keep(self, entry: FrameworkDevice, stream: Any, block: _Block) -> None:
        key = entry, stream.ptr
        with self._lock:
            if key not in self._kept:
                self._drop_idle()
                self._kept[key] = stream, weakref.WeakSet()
            self._kept[key][1].add(block)

    def _drop_idle(self) -> None:
        idle = [key for key, (_, blocks) in self._kept.items() if not blocks]
        for entry, handle in idle[:-_MAX_IDLE_STREAMS]:
            entry.allocator.forget_stream(handle)
            del self._kept[entry, handle]


_streams = _Streams()
