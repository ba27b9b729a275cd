"""Ordered queues of work, and points in them.

A *move* is an offload, a load or a save in a stream's order. On the host it is one of the stream's
tasks. An accelerator's stream has a thread for them, its *mover*, which waits for the kernels that
were queued before each. Later kernels need not wait in turn, since they touch only what is pinned.
"""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, Self, SupportsIndex

from ebbtide import _device
from ebbtide._base.errors import Closed, Error
from ebbtide._library.arguments import Bytes, Size, address_of, host_bytes, to_bytes, to_count
from ebbtide._library.engine import Engine, Point
from ebbtide._library.uncopyable import Uncopyable
from ebbtide._library.views import holds_pin
from ebbtide._library.worker import Barrier, Worker

if TYPE_CHECKING:
    from ebbtide._library.device import Device

Parameters = ParamSpec("Parameters")

TO_DEVICE, TO_HOST, WITHIN_DEVICE = range(3)


class Event(Uncopyable):
    """The point after the work that a stream had when `Stream.record` was called."""

    __slots__ = ("_engine", "_moves", "_point", "_tasks", "_worker")

    _engine: Engine
    _point: Point
    _worker: Worker | None
    _tasks: int
    _moves: "Event | None"  # the same moment on the stream's mover

    def __init__(self) -> None:
        raise TypeError("events come from Stream.record()")

    def done(self) -> bool:
        """Whether that work has finished. Never waits."""
        if not self._engine.reached(*self._point, False):
            return False
        self._raise_failure()
        return self._moves is None or self._moves.done()

    def synchronize(self) -> None:
        """Waits for that work."""
        self._engine.wait(self._point)
        self._raise_failure()
        if self._moves is not None:
            self._moves.synchronize()

    def _raise_failure(self) -> None:
        if self._worker is not None:
            self._worker.raise_failure(self._tasks)


class Stream(Uncopyable):
    """Work on one stream runs in order, and beside that of other streams and of the caller.

    `handle` wraps a CUDA or Ascend stream that belongs to somebody else.
    """

    __slots__ = (
        "__weakref__",
        "_engine",
        "_handle",
        "_id",
        "_mover",
        "_open",
        "_release",
        "_worker",
    )

    def __init__(self, device: "Device", *, handle: SupportsIndex | None = None) -> None:
        self._engine = engine = device._engine
        self._worker: Worker | None = None
        self._mover: Worker | None = None
        self._handle: int | None = None
        release: Callable[[], object] = bool  # a foreign stream may have other users here
        if engine.host_addressable:
            if handle is not None:
                raise ValueError(f"streams on {engine.name!r} are threads, and take no handle")
            self._worker = Worker(engine)
            self._id, release = self._worker.number, self._worker.abandon
        elif handle is None:
            self._id, self._handle = engine.create_stream()
            release = functools.partial(_close_native, engine, self._id)
        else:
            self._handle = to_count(handle, "handle")
            self._id = engine.import_stream(self._handle)
            engine.foreign_streams[id(self)] = self
        self._open = True
        self._release = weakref.finalize(self, release)
        self._release.atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<ebbtide.Stream {self._id} on {self._engine.name}{'' if self._open else ', closed'}>"
        )

    @property
    def handle(self) -> int | None:
        """The driver's stream, to launch kernels on. None on the host."""
        self._number(self._engine)
        return self._handle

    def submit(
        self,
        function: Callable[Parameters, object],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> None:
        """Queues a call on a host stream. If it raises, the stream stops and reports that."""
        self._number(self._engine)
        if self._worker is None:
            raise Error(f"streams on {self._engine.name!r} run kernels; launch them on its handle")
        has_views = any(holds_pin(self._engine, each) for each in (*args, *kwargs.values()))
        self._worker.add(functools.partial(function, *args, **kwargs), has_views=has_views)

    def copy(
        self,
        target: Any,
        source: Any,
        *,
        size: Size | None = None,
        target_offset: Size = 0,
        source_offset: Size = 0,
    ) -> None:
        """Queues a copy between two buffers, or between a buffer and host memory.

        Without `size`, both must have the same number of bytes after their offsets. Buffers are
        pinned, and host memory is kept alive, until the copy has finished.
        """
        engine = self._engine
        number = self._number(engine)
        to, of = (
            _CopyEnd(engine, target, target_offset, "target"),
            _CopyEnd(engine, source, source_offset, "source"),
        )
        count = _copy_size(to, of, size)
        _require_apart(to, of, count)
        parts = [(end.buffer, end.offset, count, end is to) for end in (to, of) if end.buffer]
        pin = engine.pin(parts, self, number)
        try:
            addresses = to.address(pin, 0), of.address(pin, len(parts) - 1)
            kind = TO_HOST if not to.buffer else WITHIN_DEVICE if of.buffer else TO_DEVICE
            copy = functools.partial(engine.copy, number, *addresses, count, kind)
            memory = to.array, of.array
            if self._worker is not None:
                has_views = any(holds_pin(engine, each) for each in memory)
                self._worker.add(lambda: (copy(), memory), has_views=has_views)
                return
            if kind != WITHIN_DEVICE:
                engine.wait_for_writes(addresses[kind == TO_DEVICE], count)
            try:
                copy()
            finally:
                engine.keep(memory, number, engine.record(number))
        finally:
            pin.release()

    def record(self) -> Event:
        """An event that completes with the work queued so far."""
        event = _record(self._engine, self._number(self._engine), self._worker)
        if (mover := self._mover) is not None:
            event._moves = _record(self._engine, mover.number, mover)
        return event

    def wait(self, event: Event) -> None:
        """Makes the stream's later work wait for the event. The caller does not wait."""
        number = self._number(self._engine)
        if not isinstance(event, Event):
            raise TypeError(f"a stream waits for an Event, not for a {type(event).__name__}")
        ours = event._engine is self._engine
        if self._worker is not None:
            self._worker.add(Barrier(event.synchronize))
        elif ours:
            self._engine.order_after(number, *event._point)
            if event._moves is not None and not event._moves.done():
                self._start_mover().add(Barrier(event._moves.synchronize))
        else:
            event.synchronize()  # a driver knows nothing of other devices' events
        if ours:
            self._engine.note_order(number, *event._point)

    def done(self) -> bool:
        """Whether all work queued so far has finished. Never waits."""
        return self.record().done()

    def synchronize(self) -> None:
        """Waits for all work queued so far."""
        self.record().synchronize()

    def close(self) -> None:
        """Waits for the work, and ends the stream. Buffers allocated on it stay valid."""
        if self._engine.forked:
            return
        try:
            if self._worker is not None:
                self._worker.close()
            elif self._open and not self._engine.closing:
                self._engine.wait((self._id, self._engine.record(self._id)))
                if self._mover is not None:
                    self._mover.close()
        finally:
            self._open = False
            if (worker := self._worker or self._mover) is not None:
                worker.stop()
            self._engine.foreign_streams.pop(id(self), None)
            self._release()

    def _number(self, engine: Engine) -> int:
        if engine is not self._engine:
            raise ValueError(f"{self!r} belongs to another device")
        engine.require_open()
        if not self._open:
            raise Closed("the stream is closed")
        return self._id

    def _queue_move(self, move: Callable[[], object]) -> tuple[Event, Point]:
        """Returns the event for the caller, and the point at which the move has ended."""
        engine = self._engine
        if self._worker is not None:
            self._worker.add(move)
        else:
            kernels = self._id, engine.record(self._id)

            def after_kernels() -> None:
                engine.wait(kernels)
                move()

            self._start_mover().add(after_kernels)
        event = self.record()
        return event, (event._moves or event)._point

    def _start_mover(self) -> Worker:
        with self._engine.lock:
            if self._mover is None:
                self._mover = Worker(self._engine)
                weakref.finalize(self, self._mover.abandon).atexit = False
            return self._mover

    def _follow(self, point: Point) -> None:
        if self._worker is not None:
            self._worker.add(functools.partial(self._engine.wait, point))
        else:
            self._engine.order_after(self._id, *point)


def number_of(stream: Stream | None, engine: Engine) -> int:
    if stream is None:
        return 0
    if not isinstance(stream, Stream):
        raise TypeError(f"stream must be an ebbtide.Stream, not {type(stream).__name__}")
    return stream._number(engine)


def _record(engine: Engine, number: int, worker: Worker | None) -> Event:
    event = Event.__new__(Event)
    event._engine, event._worker, event._moves = engine, worker, None
    event._tasks = 0 if worker is None else worker.added
    event._point = number, engine.record(number)
    return event


def _close_native(engine: Engine, number: int) -> None:
    if not engine.forked and not engine.closing:
        engine.close_stream(number)


class _CopyEnd:
    """The target or the source of a copy: a buffer, or host memory."""

    def __init__(self, engine: Engine, memory: Any, offset: Size, what: str) -> None:
        self.buffer: Any = None
        self.array: Bytes | None = None
        if isinstance(memory, _device.Handle):
            if memory._engine is not engine:
                raise ValueError(f"the {what} belongs to another device; copy through host memory")
            self.buffer, size = memory, memory._size
        else:
            self.array = host_bytes(memory, f"the {what}")
            size = self.array.size
        self.offset = to_bytes(offset, f"{what}_offset")
        self.room = size - self.offset
        if self.room < 0:
            raise ValueError(f"{what}_offset is {self.offset:,}, but it has only {size:,} bytes")

    def address(self, pin: _device.Pin, part: int) -> int:
        return self.offset + (pin.address(part) if self.array is None else address_of(self.array))


def _copy_size(target: _CopyEnd, source: _CopyEnd, size: Size | None) -> int:
    if target.buffer is None and source.buffer is None:
        raise TypeError("the target or the source of a copy must be a Buffer")
    if target.array is not None and not target.array.flags.writeable:
        raise ValueError("the target is read-only")
    count = source.room if size is None else to_bytes(size)
    if count > min(target.room, source.room) or (size is None and count != target.room):
        remedy = "say how many to copy with size=" if size is None else f"cannot copy {count:,}"
        raise ValueError(
            f"the target has {target.room:,} bytes, the source {source.room:,}: {remedy}"
        )
    return count


def _require_apart(target: _CopyEnd, source: _CopyEnd, count: int) -> None:
    if target.buffer is source.buffer and abs(target.offset - source.offset) < count:
        raise ValueError("the target and the source overlap")
