"""The device: the owner of a pool, its streams and its offload tiers."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Self, SupportsIndex

from ebbtide import _device
from ebbtide._base.errors import Error
from ebbtide._base.sizes import format_size
from ebbtide._base.totals import Holder, Stats
from ebbtide._library import options
from ebbtide._library.arguments import (
    Bytes,
    Size,
    address_of,
    host_bytes,
    to_bytes,
    to_count,
)
from ebbtide._library.backing import AdoptedBacking
from ebbtide._library.buffer import Buffer
from ebbtide._library.pressure import pressure_monitor
from ebbtide._library.streams import Stream, number_of
from ebbtide._library.uncopyable import Uncopyable
from ebbtide._library.worker import raise_unseen_failure

_allocate = _device.allocate


class Pin(Uncopyable):
    """Keeps buffers in memory, from `Device.pin` until it is released or garbage collected."""

    __slots__ = ("_native",)

    _native: _device.Pin | None

    def __init__(self) -> None:
        raise TypeError("pins come from Device.pin()")

    def __enter__(self) -> Self:
        if self._native is None:
            raise Error("this pin has been released; take a new one with Device.pin()")
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Ends the pin: at once, or when the work queued so far on its stream has finished."""
        native, self._native = self._native, None
        if native is not None:
            native.release()


class Device(Uncopyable):
    """A budget of memory on "host", "gmem", "cuda:N" or "ascend:N", and the tiers below it.

    Buffers may add up to far more than the budget. Those that are not pinned are offloaded as
    needed: to the host cache while that has room, and then to a file in `spill_dir`. Sizes are
    numbers of bytes, or text like "256MiB". All methods are thread-safe.
    """

    def __init__(
        self,
        name: str = "host",
        *,
        budget: Size | None = None,
        host_cache: Size = 0,
        spill_dir: str | os.PathLike[str] | None = None,
        spill_limit: Size | None = None,
        numa: int | None = None,
        page_size: Size | None = None,
        growth_unit: Size = "256MiB",
        persistent_growth_unit: Size | None = None,
        _strict: bool = False,
    ) -> None:
        self._engine = options.connect(name)
        if self._engine.warning:
            warnings.warn(self._engine.warning, RuntimeWarning, stacklevel=2)
        options.open_engine(
            self._engine,
            budget=budget,
            host_cache=host_cache,
            spill_dir=spill_dir,
            spill_limit=spill_limit,
            node=numa,
            page_size=page_size,
            growth_unit=growth_unit,
            persistent_growth_unit=persistent_growth_unit,
            strict=_strict,
        )
        self._largest_budget = self._engine.budget()
        self._workspace: Buffer | None = None
        self._workspace_lock = threading.Lock()
        self._workspace_waits = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"budget {format_size(self.budget)}"
        return f"<ebbtide.Device {self.name}, {state}>"

    @property
    def name(self) -> str:
        return self._engine.name

    @property
    def page_size(self) -> int:
        """The unit in which memory is pinned, offloaded and counted."""
        return self._engine.page_size

    @property
    def closed(self) -> bool:
        """Also true in a fork of the process that opened it."""
        return self._engine.closing or self._engine.forked

    @property
    def budget(self) -> int:
        """Can be set to anything from one page to the budget that the device was opened with."""
        return self._engine.budget()

    @budget.setter
    def budget(self, size: Size) -> None:
        budget = to_bytes(size, "budget", whole=self._largest_budget)
        if not self.page_size <= budget - budget % self.page_size <= self._largest_budget:
            raise ValueError(
                f"the budget can be from {self.page_size:,} to {self._largest_budget:,} bytes, "
                f"which the device was opened with, but not {budget:,}"
            )
        if budget < self.budget:
            self.synchronize()
        self._engine.set_budget(budget)

    @property
    def available_bytes(self) -> int:
        """The largest buffer that `allocate` is sure to grant now, offloading others if need be."""
        return self._engine.available_bytes()

    # No argument is keyword-only here or in Buffer.free, since that slows each call by a sixth.
    def allocate(
        self,
        size: Size,
        stream: Stream | None = None,
        name: str = "",
        tag: str = "",
        persistent: bool = False,
    ) -> Buffer:
        """A buffer with undefined contents. Others are offloaded, if need be, when it is pinned.

        Raises OutOfMemory if it could not be pinned beside what is pinned now.
        """
        number = 0 if stream is None else number_of(stream, self._engine)
        buffer = _allocate(Buffer, self._engine, size, stream, number, name, tag, persistent)
        if buffer is None:
            buffer = Buffer(self, size, stream=stream, name=name, tag=tag, persistent=persistent)
            buffer._allocate(number)
        return buffer

    def allocate_group(
        self,
        sizes: Iterable[Size],
        *,
        stream: Stream | None = None,
        names: Iterable[str] | None = None,
        tag: str = "",
        persistent: bool = False,
    ) -> list[Buffer]:
        """Buffers that lie back to back, each padded to the alignment, and can be freed alone."""
        members = _with_names(sizes, names, "sizes")
        self._engine.require_open()
        buffers = [
            Buffer(self, size, stream=stream, name=name, tag=tag, persistent=persistent)
            for size, name in members
        ]
        if buffers:
            _device.allocate_group(buffers, number_of(stream, self._engine), 0)
        return buffers

    def adopt(self, memory: Any, *, name: str = "", tag: str = "") -> Buffer:
        """A buffer whose home is the caller's contiguous array or bytes-like object.

        It is loaded when pinned, dropped for free while clean, and written back when dirty: on
        offload, `write_back`, `free` or `close`. The caller may change the memory only between
        `offload` and the buffer's next use.
        """
        array = host_bytes(memory, "adopted memory")
        buffer = Buffer(self, array.size, name=name, tag=tag)
        buffer._attach(address_of(array), array, not array.flags.writeable, True)
        buffer._home = AdoptedBacking(buffer, array)
        return buffer

    def adopt_group(
        self, memories: Iterable[Any], *, names: Iterable[str] | None = None, tag: str = ""
    ) -> list[Buffer]:
        """Adopted buffers that lie back to back, as those of `allocate_group` do."""
        if hasattr(memories, "__dlpack__"):
            raise TypeError("memories must be a list, with an array for each buffer")
        members = [
            (Buffer(self, array.size, name=name, tag=tag), array)
            for memory, name in _with_names(memories, names, "memories")
            for array in [host_bytes(memory, "adopted memory")]
        ]
        self._engine.require_open()
        if members:
            _device.adopt_group(
                [(b, address_of(array), array, not array.flags.writeable) for b, array in members]
            )
        for buffer, array in members:
            buffer._home = AdoptedBacking(buffer, array)
        return [buffer for buffer, _ in members]

    def borrow(
        self, memory: Any, size: Size | None = None, *, name: str = "", tag: str = ""
    ) -> Buffer:
        """A buffer over memory that is already on the device, and is never offloaded or freed.

        Give an address and a size; or, on the host, an array or a bytes-like object.
        """
        if size is not None:
            address, size = to_count(memory, "with a size, memory", "an address"), to_bytes(size)
            if not 0 < address < (1 << 64) - size:
                raise ValueError(f"{address:#x} is not an address")
            buffer = Buffer(self, size, name=name, tag=tag)
            buffer._attach(address, None, False, False)
            return buffer
        if isinstance(memory, int) or not self._engine.host_addressable:
            raise TypeError("give the address of the memory to borrow, and its size")
        array = host_bytes(memory, "borrowed memory")
        buffer = Buffer(self, array.size, name=name, tag=tag)
        buffer._attach(address_of(array), array, not array.flags.writeable, False)
        return buffer

    def allocate_host(self, size: Size) -> Bytes:
        """Host memory outside the budget, page-locked where the device's copies need that.

        Its contents are undefined, since the memory of dropped arrays is reused until `trim`.
        """
        return self._engine.allocate_host(to_bytes(size))

    def find(self, address: SupportsIndex) -> Buffer | None:
        """The allocated or adopted buffer that has a byte at this address, if there is one."""
        address = to_count(address, "address")
        return _device.find_buffer(self._engine, min(address, (1 << 64) - 1))

    def workspace(self, size: Size) -> Buffer:
        """One buffer for all callers, such as for an overflow status, which starts as zeros.

        A larger size moves the contents to a new buffer, and frees the old one.
        """
        size = to_bytes(size)
        self._engine.require_open()
        with self._holding_workspace():
            old = self._workspace if self._workspace and self._workspace.allocated else None
            if old is not None and old.size >= size:
                return old
            if old is not None and old._is_pinned():
                raise Error(f"the workspace has {old.size:,} bytes, and cannot grow while pinned")
            new = self.allocate(size, name="workspace", tag="workspace", persistent=True)
            new.clear()
            if old is not None:
                self._workspace_waits = True
                old._wait_for_streams()
                with self.stream() as stream:
                    stream.copy(new, old, size=old.size)
                old.free()
            self._workspace = new
            return new

    @contextlib.contextmanager
    def _holding_workspace(self) -> Iterator[None]:
        while not self._workspace_lock.acquire(timeout=0.1):
            if self._workspace_waits and self._engine.current_worker() is not None:
                raise Error("a task cannot wait for the workspace to grow, which waits for streams")
        try:
            yield
        finally:
            self._workspace_waits = False
            self._workspace_lock.release()

    def pin(
        self,
        *,
        read: Iterable[Buffer] = (),
        write: Iterable[Buffer] = (),
        stream: Stream | None = None,
    ) -> Pin:
        """Brings all the buffers into memory and keeps them there, or raises and pins none.

        With a `stream`, the pin lasts until the work queued on it before the release is done.
        """
        engine = self._engine
        parts = []
        for buffers, writes in (read, False), (write, True):
            for buffer in buffers:
                if not isinstance(buffer, Buffer):
                    raise TypeError(f"only buffers can be pinned, not a {type(buffer).__name__}")
                if buffer._engine is not engine:
                    raise ValueError(f"{buffer!r} belongs to another device")
                parts.append((buffer, 0, buffer._size, writes))
        pin = Pin.__new__(Pin)
        pin._native = engine.pin(parts, stream, number_of(stream, engine))
        return pin

    def stream(self, *, handle: SupportsIndex | None = None) -> Stream:
        """A new stream; or, given the `handle` of a CUDA or Ascend stream, a wrapper for that."""
        return Stream(self, handle=handle)

    def synchronize(self) -> None:
        """Waits for the work queued so far on every stream."""
        self._engine.require_open()
        if self._engine.current_worker() is not None:
            raise Error(
                "a task cannot wait for its own device, which would be waiting for the task"
            )
        self._engine.wait_for_tasks()
        for stream in list(self._engine.foreign_streams.values()):
            stream.synchronize()
        self._engine.synchronize()
        raise_unseen_failure(self._engine)

    def trim(self) -> int:
        """Gives idle pages and idle host memory back to the system. Returns their bytes."""
        return self._engine.trim()

    def zero_idle(self) -> None:
        """Waits for the streams, and then wipes what freed buffers have left in the pool."""
        self.synchronize()
        self._engine.zero_idle()

    def stats(self) -> Stats:
        return Stats(**self._engine.totals())

    def holders(self) -> list[Holder]:
        """The live buffers, summed by name and tag, largest first."""
        return self._engine.holders()

    def reset_peaks(self) -> None:
        """Restarts each peak from its present value."""
        self._engine.reset_peaks()

    def close(self) -> None:
        """Finishes the streams' work, writes adopted buffers back, and releases everything.

        A view or a pin that is still alive keeps its own pages, until it goes.
        """
        engine = self._engine
        if engine.forked:
            return
        if engine.current_worker() is not None:
            raise Error("a task cannot close its own device, which would be waiting for the task")
        with engine.lock:
            engine.closing = True
            workers = list(engine.workers.values())
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.thread.join()
        pressure_monitor.remove(engine)
        engine.shut()
        raise_unseen_failure(engine)


def _with_names(members: Any, names: Iterable[str] | None, what: str) -> list[tuple[Any, str]]:
    if isinstance(members, str) or isinstance(names, str):
        raise TypeError(f"{what} and names must be lists, with an entry for each buffer")
    members = list(members)
    names = [""] * len(members) if names is None else list(names)
    if len(names) != len(members):
        raise ValueError(f"there are {len(members)} {what} but {len(names)} names")
    return list(zip(members, names, strict=True))
