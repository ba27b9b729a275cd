"""The native core that a device, its buffers and its streams share."""

import ctypes
import os
import threading
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from ebbtide import _device
from ebbtide._base.errors import AlreadyAllocated, Closed, Error, NotAllocated
from ebbtide._base.sizes import MIB, format_size
from ebbtide._base.totals import Holder
from ebbtide._library.arguments import Bytes
from ebbtide._library.pressure import pressure_monitor
from ebbtide._library.refusals import error_for

if TYPE_CHECKING:
    from ebbtide._library.streams import Stream
    from ebbtide._library.worker import Worker

Point = tuple[int, int]  # a stream's number, and a ticket


class Engine(_device.Core):
    """Holds no strong reference to a buffer or a stream, so those need no cycle collection."""

    def __init__(self, name: str, kind: str, index: int) -> None:
        super().__init__()
        self.name = name
        self.index = index
        self.pid = os.getpid()
        self.is_open = False
        self.spill_dir: Path | None = None
        self.spill_remedy = "raise spill_limit or host_cache"
        self.lock = threading.RLock()  # guards `closing` and the lists; never held while waiting
        self.closing = False
        self.workers: dict[int, Worker] = {}
        self.foreign_streams: WeakValueDictionary[int, Stream] = WeakValueDictionary()
        # The host memory that queued moves will write, as a start and an end, and when they end.
        self._expected_writes: list[tuple[int, int, Point]] = []
        # The pressure monitor's thread starts only after this much has been pinned or staged.
        self._unwatched_bytes = 16 * MIB
        found, self.warning = self.connect(kind, index)
        if not found:
            raise Error(f"cannot open {name!r}: {self.warning}")
        (
            self.page_size,
            self.smallest_page_size,
            self.alignment,
            self.padding,
            self.host_addressable,
            self.dlpack_type,
            self.free_bytes,
            self.installed_bytes,
        ) = self.traits()

    @property
    def forked(self) -> bool:
        return os.getpid() != self.pid

    def current_worker(self) -> "Worker | None":
        """The worker of one of this device's streams, if that is the calling thread."""
        thread = threading.current_thread()
        return next((each for each in list(self.workers.values()) if each.thread is thread), None)

    def pin(
        self, parts: list[tuple[Any, int, int, bool]], stream: "Stream | None", number: int
    ) -> _device.Pin:
        """Each of `parts` is a buffer, an offset, a size, and whether it is to be written."""
        if any(part[0]._home is not None for part in parts):
            pin = self._pin_with_backings(parts, stream, number)
        else:
            pin = _device.pin(self, parts, stream, number)
        if self._unwatched_bytes > 0 and self.host_addressable:
            self._count_unwatched(sum(part[2] for part in parts))
        return pin

    def allocate_host(self, size: int) -> Bytes:
        staging: Any = _device.Staging(self, size)
        if self._unwatched_bytes > 0 and self.host_addressable:
            self._count_unwatched(size)
        return np.frombuffer(staging, np.uint8)

    def _count_unwatched(self, size: int) -> None:
        self._unwatched_bytes -= size
        if self._unwatched_bytes <= 0:
            pressure_monitor.add(self)

    def _pin_with_backings(
        self, parts: list[tuple[Any, int, int, bool]], stream: "Stream | None", number: int
    ) -> _device.Pin:
        uses = [
            (backing, buffer, write) for buffer, _, _, write in parts if (backing := buffer._home)
        ]
        while True:
            loans = [backing.loans for backing, _, _ in uses]
            for backing, buffer, write in uses:
                backing.before_use(buffer, write=write)
            pin = _device.pin(self, parts, stream, number)
            # Another thread may have lent an array out again, without seeing this pin.
            if loans == [backing.loans for backing, _, _ in uses]:
                return pin
            pin.release()

    def copy_now(self, target: int, source: int, size: int, kind: int) -> None:
        """Copies to or from pinned addresses, ahead of any queued work."""
        if self.host_addressable:
            ctypes.memmove(target, source, size)
            return
        number, _ = self.create_stream()
        try:
            self.copy(number, target, source, size, kind)
            self.wait((number, self.record(number)))
        finally:
            self.close_stream(number)

    def expect_write(self, start: int, size: int, end: Point) -> None:
        """An accelerator's copies cannot wait for a move, so `wait_for_writes` does it for them."""
        if self.host_addressable:
            return
        with self.lock:
            self._expected_writes = [
                each for each in self._expected_writes if not self.reached(*each[2], False)
            ] + [(start, start + size, end)]

    def wait_for_writes(self, start: int, size: int) -> None:
        for low, high, end in self._expected_writes:
            if low < start + size and start < high:
                self.wait(end)

    def wait_for_tasks(self) -> None:
        """Waits for the work queued so far on host streams, any of which may hold a view."""
        for worker in list(self.workers.values()):
            worker.synchronize()

    def last_tasks_with_views(self) -> list[Point]:
        """For each host stream, the point after the latest task that was given views."""
        with self.lock:
            workers = self.workers.values()
            return [(w.number, w._tasks_with_views[-1]) for w in workers if w._tasks_with_views]

    def wait(self, point: Point) -> None:
        worker = self.current_worker()
        if worker is None:
            while not self.reached(*point, True):
                pass
            return
        worker.awaited = point
        try:
            while not self._leads_back(point, worker):
                if self.reached(*point, True):
                    return
        finally:
            worker.awaited = None
        raise Error(
            "a task cannot wait for its own stream, or for one that is waiting for the task"
        )

    def _leads_back(self, point: Point, worker: "Worker") -> bool:
        """Whether waiting for `point` would deadlock, by a chain of waits that ends at `worker`."""
        chain = [point]
        while chain[-1][0] != worker.number:
            other = self.workers.get(chain[-1][0])
            awaited = None if other is None else other.awaited
            if awaited is None or awaited in chain:
                return False
            chain.append(awaited)
        # Check from the end, since a wait is stuck for good only if the one after it is.
        return not any(self.reached(*each, False) for each in reversed(chain))

    def holders(self) -> list[Holder]:
        groups: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0])
        for name, tag, size, pinned in self.leases():
            sums = groups[name, tag]
            sums[:] = sums[0] + 1, sums[1] + size, sums[2] + pinned
        holders = [
            Holder(name=name, tag=tag, buffers=count, used_bytes=size, pinned_bytes=pinned)
            for (name, tag), (count, size, pinned) in groups.items()
        ]
        return sorted(holders, key=lambda holder: (-holder.used_bytes, holder.name, holder.tag))

    # The native code calls the public methods below.

    def avoid(self, points: list[Point], stream: "Stream | None") -> None:
        """Orders a pin after the work of its blocks' earlier owners."""
        for point in points:
            if stream is not None:
                stream._follow(point)
            else:
                self.wait(point)

    def refused(self, why: str, code: int, detail: str, request: int) -> None:
        """Raises the error for a refused request, or returns once a retry may succeed."""
        if why == "closed":
            raise Closed(f"the device {self.name!r} is closed")
        if why == "forked":
            raise Error(
                f"the device {self.name!r} belongs to process {self.pid}, and cannot be used in a "
                "fork of it; open a new device here, or start workers with 'spawn'"
            )
        if why in ("would wait", "over budget") and self._wait_for_room(why, request):
            return
        raise error_for(self, why, code, detail, request)

    def not_allocated(self, name: str, size: int) -> NoReturn:
        raise NotAllocated(f"{describe(name, size)} has been freed, or was never allocated")

    def already_allocated(self, name: str, size: int) -> NoReturn:
        raise AlreadyAllocated(f"{describe(name, size)} already has memory; free it first")

    def read_only(self, name: str) -> NoReturn:
        raise ValueError(
            f"{repr(name) if name else 'the buffer'} is over read-only memory; pin it with read=, "
            "or view it with writable=False"
        )

    def _wait_for_room(self, why: str, request: int) -> bool:
        # A task must not wait for another stream, which may itself be waiting for the task.
        in_task = self.current_worker() is not None
        if why == "would wait":
            point = self.oldest_pin()
            if point is not None and not in_task:
                self.wait(point)
            return point is None or not in_task
        if in_task or not 0 < request <= self.budget():
            return False
        return any(worker.wait_for_views() for worker in list(self.workers.values()))


def describe(name: str, size: int) -> str:
    return f"the buffer {name!r}" if name else f"this buffer of {format_size(size)}"
