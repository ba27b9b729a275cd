"""A handle to a block of a device's memory."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ebbtide import _device
from ebbtide._base.errors import Error, NotAllocated
from ebbtide._base.sizes import format_size
from ebbtide._library.arguments import Size, check_labels, to_bytes, to_count
from ebbtide._library.engine import Engine, Point, describe
from ebbtide._library.streams import Event, Stream, number_of
from ebbtide._library.views import AcceleratorWindow, view_of

if TYPE_CHECKING:
    import torch

    from ebbtide._library.device import Device

Shape = SupportsIndex | Sequence[SupportsIndex] | None

_ALLOCATED, _ADOPTED, _BORROWED = range(3)
_SET, _ADD, _SUBTRACT = range(3)
_MAX_REFERENCES = (1 << 32) - 1


class Buffer(_device.Handle):
    """Bytes at an address that never changes. They have memory behind them only while pinned.

    The constructor makes a handle with no memory yet; `Device.allocate` also allocates it.
    A buffer that is garbage collected is freed.
    """

    __slots__ = ("__weakref__",)

    def __init__(
        self,
        device: "Device",
        size: Size,
        *,
        stream: Stream | None = None,
        name: str = "",
        tag: str = "",
        persistent: bool = False,
    ) -> None:
        check_labels(name, tag)
        number_of(stream, device._engine)
        super().__init__(device._engine, to_bytes(size), stream, name, tag, bool(persistent))

    def __repr__(self) -> str:
        name = f" {self._name!r}" if self._name else ""
        state = "" if self.allocated else ", not allocated"
        return f"<ebbtide.Buffer{name} of {format_size(self._size)} on {self._engine.name}{state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Buffer cannot be pickled or copied; copy its view instead")

    @property
    def size(self) -> int:
        return self._size

    @property
    def name(self) -> str:
        return self._name

    @property
    def tag(self) -> str:
        return self._tag

    @property
    def allocated(self) -> bool:
        return self._has_memory()

    @property
    def address(self) -> int:
        """Fixed until the buffer is freed, but to be touched only under a pin."""
        address = self._address()
        if (backing := self._home) is not None and backing.lent and self._is_pinned():
            backing.refresh(self)  # that pin may be older than a change to the array
        return address

    @property
    def resident_bytes(self) -> int:
        """How much of it can be pinned without a transfer."""
        return self._resident_bytes()

    def allocate(self, stream: Stream | None = None) -> None:
        """Gives an empty or freed handle memory, on the given stream or else on its own."""
        self._allocate(number_of(self._stream if stream is None else stream, self._engine))

    def free(self, stream: Stream | None = None) -> None:
        """Gives the memory up, once its views, its pins and the work queued on `stream` are done.

        An adopted buffer is written back first. Borrowed memory is left alone.
        """
        if stream is not None:
            number = number_of(stream, self._engine)
            self._hold_until(number, self._engine.record(number))
        if not self._free(False):
            if not self._engine.closing:
                self._wait_for_streams()
                if self._home is not None:
                    self._home.save(self)
                self._write_back()  # if it is still pinned, the last pin does this
            self._free(True)

    def free_except(self, keep: Iterable[tuple[Size, Size]]) -> list["Buffer"]:
        """Frees all but the (offset, size) ranges in `keep`, and returns those as buffers."""
        if self._origin() != _ALLOCATED or self._home is not None:
            raise Error(f"{self._label()} is adopted or borrowed, and can only be freed as a whole")
        ranges = [(to_bytes(offset, "offset"), to_bytes(size)) for offset, size in keep]
        _check_ranges(ranges, self._size, self._engine.alignment)
        parts = [
            empty_buffer(self._engine, size, self._stream, self._name, self._tag, self._persistent)
            for _, size in ranges
        ]
        placed = [(part, offset) for part, (offset, _) in zip(parts, ranges, strict=True)]
        if self._last_move is not None:
            self._engine.wait(self._last_move)
        if not self._free_except(sorted(placed, key=lambda each: each[1])):
            raise Error(f"{self._label()} is pinned; drop its views and pins to free a part of it")
        return parts

    @overload
    def view(
        self,
        dtype: DTypeLike = ...,
        shape: Shape = ...,
        *,
        offset: Size = ...,
        writable: bool = ...,
    ) -> NDArray[Any]: ...
    @overload
    def view(
        self, dtype: "torch.dtype", shape: Shape = ..., *, offset: Size = ..., writable: bool = ...
    ) -> "torch.Tensor": ...
    def view(
        self, dtype: Any = np.uint8, shape: Shape = None, *, offset: Size = 0, writable: bool = True
    ) -> Any:
        """A NumPy array over the buffer's bytes, which pins them for as long as it lives.

        One of PyTorch's dtypes gives a tensor instead. With a `shape`, only the bytes that it
        covers from `offset` on are pinned. A view that is not writable leaves them clean, so that
        offloading them again costs no transfer. PyTorch does not enforce that: never write it.
        """
        return view_of(self, dtype, shape, to_bytes(offset, "offset"), write=bool(writable))

    @overload
    def prefetch(self, stream: None = None) -> None: ...
    @overload
    def prefetch(self, stream: Stream) -> Event: ...
    def prefetch(self, stream: Stream | None = None) -> Event | None:
        """Starts loading the buffer, and returns at once.

        With a `stream`, that comes after the work queued so far, and the event marks its end.
        """
        if stream is not None:
            return self._queue_move(stream, self._load_now, saves=False)
        self._take_home_back()
        self._prefetch()
        return None

    @overload
    def offload(self, stream: None = None) -> None: ...
    @overload
    def offload(self, stream: Stream) -> Event: ...
    def offload(self, stream: Stream | None = None) -> Event | None:
        """Moves the buffer to a lower tier, but for the pages that are pinned.

        With a `stream` it returns at once. The move comes after the work queued so far, there and
        on the other streams that pin the buffer, and the event marks its end.

        A buffer with a home first waits for the streams that use it, and brings that array up to
        date. The caller may then change the array, until the buffer's next use.
        """
        if stream is not None:
            return self._queue_move(stream, self.offload, saves=True)
        if (backing := self._home) is None:
            self._offload()
        else:
            backing.lend(self)
        return None

    @overload
    def write_back(self, stream: None = None) -> None: ...
    @overload
    def write_back(self, stream: Stream) -> Event: ...
    def write_back(self, stream: Stream | None = None) -> Event | None:
        """Saves the buffer and keeps it loaded, so that it can later be dropped for free.

        It goes to its home if it has one, and otherwise to a lower tier. This comes after the
        streams that use it. With a `stream` it returns at once, as `offload` does.
        """
        if self._origin() == _BORROWED:
            raise Error(f"{self._label()} is borrowed, so there is nowhere to write it back to")
        if stream is not None:
            return self._queue_move(stream, lambda: self._save_now(is_queued=True), saves=True)
        self._wait_for_streams()
        self._save_now(is_queued=False)
        return None

    def mark_dirty(self) -> None:
        """Declares a write after all, for a buffer that was pinned only to be read."""
        self._pin(0, self._size, write=True).release()

    def clear(self) -> None:
        """Sets every byte to zero, after the streams that use it. Whole pages cost no transfer."""
        origin = self._origin()
        if origin == _BORROWED:
            raise Error(f"{self._label()} is borrowed, so its contents are its owner's to change")
        self._wait_for_streams()
        if self._home is not None:
            self._home.before_use(self, write=True)
        page, offset = self._engine.page_size, 0
        while offset < self._size:
            rest, to_boundary = self._size - offset, -(self.address + offset) % page
            if origin == _ALLOCATED and to_boundary == 0 and rest >= page:
                size = rest - rest % page
                self._zero(offset, size)
            else:
                size = min(to_boundary or page, rest)
                pin = self._pin(offset, size, write=True)
                self._zero(offset, size)
                pin.release()
            offset += size

    @property
    def references(self) -> int:
        """A count for the caller's own use. It starts at 0, and reaching 0 frees nothing."""
        return self._count(_ADD, 0)

    @references.setter
    def references(self, count: int) -> None:
        self._count(_SET, count)

    def add_references(self, count: int = 1) -> int:
        """Returns the new count."""
        return self._count(_ADD, count)

    def subtract_references(self, count: int = 1) -> int:
        """Returns the new count. Raises, and changes nothing, if that would be negative."""
        return self._count(_SUBTRACT, count)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._engine.dlpack_type, self._engine.index

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        """The buffer as bytes, pinned for writing while the consumer's tensor lives."""
        if self._read_only:
            raise BufferError(f"{self._label()} is read-only, which not all consumers would honour")
        on_host = self._engine.host_addressable
        whole = self.view() if on_host else AcceleratorWindow(self, 0, self._size, write=True)
        return whole.__dlpack__(stream=stream, **options)

    def _label(self) -> str:
        return describe(self._name, self._size)

    def _pin(self, offset: int, size: int, *, write: bool) -> _device.Pin:
        return self._engine.pin([(self, offset, size, write)], None, 0)

    def _wait_for_streams(self) -> None:
        self._wait_for(self._unfinished_work())

    def _unfinished_work(self) -> list[Point]:
        return self._pending() + ([] if self._last_move is None else [self._last_move])

    def _wait_for(self, points: list[Point]) -> None:
        for point in points:
            self._engine.wait(point)
        self._engine.drop_finished()

    def _queue_move(self, stream: Stream, move: Callable[[], object], *, saves: bool) -> Event:
        number_of(stream, self._engine)
        earlier_work = self._unfinished_work()

        def task() -> None:
            self._wait_for(earlier_work)
            with contextlib.suppress(NotAllocated):  # freed meanwhile, so nothing is left to move
                move()

        event, self._last_move = stream._queue_move(task)
        if saves and (backing := self._home) is not None:
            backing.expect_save(self._last_move)
        return event

    def _take_home_back(self) -> None:
        if self._origin() == _ADOPTED and self._home is not None:
            self._home.before_use(self, write=False)

    def _load_now(self) -> None:
        self._take_home_back()
        self._load()

    def _save_now(self, *, is_queued: bool) -> None:
        if (backing := self._home) is None:
            # A page that a neighbour or later work has pinned is about to change, so it is left.
            is_saved = self._save() or is_queued or not self._is_pinned()
        else:
            backing.save(self)
            is_saved = self._write_back()
        if not is_saved:
            raise Error(f"{self._label()} is pinned; drop its views and pins to write it back")

    def _count(self, change: int, count: int) -> int:
        count = to_count(count, "count")
        if self._origin() == _BORROWED:
            raise Error(f"{self._label()} is borrowed, so the pool keeps no count for it")
        result = self._count_references(change, count) if count <= _MAX_REFERENCES else None
        if result is None:
            raise Error(
                f"{self._label()} has {self.references:,} references, and a count must stay "
                f"between 0 and {_MAX_REFERENCES:,}"
            )
        return result


def empty_buffer(
    engine: Engine, size: int, stream: Stream | None, name: str, tag: str, persistent: bool
) -> Buffer:
    buffer = Buffer.__new__(Buffer)
    _device.Handle.__init__(buffer, engine, size, stream, name, tag, persistent)
    return buffer


def _check_ranges(ranges: list[tuple[int, int]], whole: int, alignment: int) -> None:
    end = 0
    for offset, size in sorted(ranges):
        if offset % alignment or size == 0 or offset < end or offset + size > whole:
            raise ValueError(
                f"cannot keep {size:,} bytes at {offset:,}: ranges must start at multiples of "
                f"{alignment}, lie within the buffer's {whole:,} bytes, and be neither empty nor "
                "overlapping"
            )
        end = offset + size
