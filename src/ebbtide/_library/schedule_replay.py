"""Runs a schedule on a device, and tells the engine what is to come."""

import itertools
import threading
from array import array
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from ebbtide import _device
from ebbtide._base.errors import Closed, Error, OutOfMemory
from ebbtide._base.sizes import format_size
from ebbtide._library.arguments import Bytes, address_of, host_bytes
from ebbtide._library.backing import CopiedBacking
from ebbtide._library.buffer import Buffer
from ebbtide._library.device import Device
from ebbtide._library.schedule import Geometry, Schedule
from ebbtide._library.streams import TO_DEVICE, Stream, number_of
from ebbtide._library.uncopyable import Uncopyable
from ebbtide._planning.planner import LONG_LIVED, PLANNED_USE

Group = tuple[Hashable, ...]


class Replay(Uncopyable, Mapping[Hashable, Buffer]):
    """A schedule on a device: a mapping from its keys to the buffers that are alive.

    `homes` gives long-lived buffers host memory, as `Device.adopt` does; it is up to date once the
    replay is closed. The other long-lived buffers start as zeros. Raises OutOfMemory if the budget
    is below the schedule's least.
    """

    def __init__(
        self, device: Device, schedule: Schedule, *, homes: Mapping[Any, Any] | None = None
    ) -> None:
        self._device, self._schedule = device, schedule
        engine = device._engine
        self._geometry = Geometry(engine.page_size, engine.alignment, engine.padding)
        self._places = schedule._places(self._geometry)
        self._least_budget = schedule._least_budget(self._geometry)
        self._require_budget()
        self._buffers: dict[Hashable, Buffer] = {}
        # Each action runs once no stream uses its buffer.
        self._deferred: dict[Hashable, Callable[[Buffer], object]] = {}
        self._running = threading.Lock()
        self._closed = False

        self._allocations: list[list[Group]] = [[] for _ in schedule.steps]
        checked = {key: self._check_home(key, home) for key, home in (homes or {}).items()}
        for group in schedule._groups:
            if schedule._long_lived.isdisjoint(group):
                self._allocations[min(schedule._uses[key][0] for key in group)].append(group)
            else:
                self._allocate_long_lived(group, checked)
        self._persistent_keys = set(self._buffers)
        self._plan = self._lay_out()

    def __getitem__(self, key: Hashable) -> Buffer:
        return self._buffers[key]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(list(self._buffers))

    def __len__(self) -> int:
        return len(self._buffers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        execute: Callable[[int], object],
        *,
        inputs: Mapping[Any, Any] | None = None,
        stream: Stream | None = None,
    ) -> None:
        """Goes through the steps once, calling `execute(index)` with each one's buffers pinned.

        `inputs` gives long-lived buffers new contents first, after the work that still uses the
        old ones. They are copied, so the caller may change them as soon as this returns.
        With a `stream`, `execute` may queue its work there and return.
        """
        if self._closed:
            raise Closed("the replay is closed")
        self._require_budget()
        engine = self._device._engine
        number_of(stream, engine)
        checked = {key: self._check_input(key, each) for key, each in (inputs or {}).items()}
        if not self._running.acquire(blocking=False):
            raise Error("the replay is running already")
        try:
            for key, contents in checked.items():
                self._load_input(self._buffers[key], contents)
            engine.offer(engine.ticks(), *self._plan)  # only a hint; results do not depend on it
            for index in range(len(self._allocations)):
                self._run_step(index, execute, stream)
        finally:
            for key in self._buffers.keys() - self._persistent_keys:  # left by a step that failed
                del self._buffers[key]
                self._deferred.pop(key, None)
            self._running.release()

    def close(self) -> None:
        """Brings the homes up to date, and frees the buffers."""
        if self._closed or self._device._engine.forked:
            return
        for buffer in self._buffers.values():
            if isinstance(buffer._home, CopiedBacking):
                buffer._home.save(buffer)
        self._closed = True
        while self._buffers:
            if (buffer := self._buffers.popitem()[1]).allocated:
                buffer.free()
        if not self._device.closed:
            self._device._engine.offer(0, b"", b"")

    def _require_budget(self) -> None:
        (least, what), budget = self._least_budget, self._device.budget
        if least > budget:
            raise OutOfMemory(
                f"the schedule needs a budget of {format_size(least)} ({least:,} bytes) for "
                f"{what}, in pages of {format_size(self._geometry.page)}, but "
                f"{self._device.name!r} has {format_size(budget)}. Raise it, or split that step.",
                least,
                budget,
            )

    def _check_array(self, key: Hashable, memory: Any, role: str) -> Bytes:
        schedule = self._schedule
        if key not in schedule._sizes:
            raise ValueError(f"{role}s names {key!r}, which is not in the schedule")
        if key not in schedule._long_lived:
            raise ValueError(f"{role}s names {key!r}, which is not long-lived; name it in keep=")
        array = host_bytes(memory, f"the {role} of {key!r}")
        if array.size != (size := schedule._sizes[key]):
            raise ValueError(f"{key!r} has {size:,} bytes, but its {role} has {array.size:,}")
        return array

    def _check_home(self, key: Hashable, memory: Any) -> Bytes:
        home = self._check_array(key, memory, "home")
        if self._is_written(key) and not home.flags.writeable:
            raise ValueError(f"a step writes {key!r}, but its home is read-only")
        return home

    def _check_input(self, key: Hashable, memory: Any) -> Bytes:
        contents = self._check_array(key, memory, "input")
        if (backing := self._buffers[key]._home) is None:
            return contents
        if not backing.array.flags.writeable:
            raise ValueError(f"{key!r} has a read-only home, so it takes no input; give it no home")
        if np.may_share_memory(contents, backing.array):
            raise ValueError(
                f"the input of {key!r} is its own home, which the buffer's old contents may have "
                "overwritten; pass another array, or give it no home"
            )
        return contents

    def _load_input(self, buffer: Buffer, contents: Bytes) -> None:
        if buffer._home is not None:
            buffer._home.replace(buffer, contents)
            return
        buffer._wait_for_streams()
        if buffer._is_pinned() and self._device._engine.current_worker() is None:
            self._device._engine.wait_for_tasks()
        if buffer.resident_bytes == 0:
            self._discard(buffer)  # or the old contents would be loaded, only to be overwritten
        self._copy(buffer, contents)

    def _is_written(self, key: Hashable) -> bool:
        schedule = self._schedule
        return any(key in schedule.steps[index].write for index in schedule._uses.get(key, ()))

    def _allocate_long_lived(self, group: Group, homes: dict[Hashable, Bytes]) -> None:
        """Makes buffers that last as long as the replay."""
        if len(group) == 1 and (key := group[0]) in homes:
            self._buffers[key] = self._device.adopt(homes[key], name=str(key))
            return
        self._allocate(group, None, persistent=True)
        for key in group:
            if key not in homes:
                self._buffers[key].clear()
                continue
            self._copy(self._buffers[key], homes[key])
            self._buffers[key]._home = CopiedBacking(self._buffers[key], homes[key])

    def _copy(self, buffer: Buffer, contents: Bytes) -> None:
        pin = buffer._pin(0, buffer.size, write=True)
        try:
            buffer._engine.copy_now(buffer.address, address_of(contents), buffer.size, TO_DEVICE)
        finally:
            pin.release()

    def _allocate(self, group: Group, stream: Stream | None, *, persistent: bool) -> None:
        device, sizes = self._device, self._schedule._sizes
        buffers = [
            Buffer(device, sizes[key], stream=stream, name=str(key), persistent=persistent)
            for key in group
        ]
        # With this alignment, a group touches no more pages than the least budget allows for.
        size = self._places[group[-1]].offset + sizes[group[-1]] + self._geometry.padding
        alignment = min(1 << max(size - 1, 1).bit_length(), self._geometry.page)
        _device.allocate_group(buffers, number_of(stream, device._engine), alignment)
        self._buffers.update(zip(group, buffers, strict=True))

    def _lay_out(self) -> tuple[bytes, bytes]:
        """Builds the plan.

        Each step is a tick, and so is each allocation, since a plan names a block by its tick.
        """
        first_uses = array("I")
        uses: list[bytes] = []
        allocated_at: dict[Hashable, int] = {}
        for step, allocations in zip(self._schedule.steps, self._allocations, strict=True):
            for key in itertools.chain(*allocations):
                allocated_at[key] = len(first_uses)
                first_uses.append(len(uses))
            first_uses.append(len(uses))
            for key in step.read + step.write:
                size = max(self._schedule._sizes[key], 1)
                for offset in self._page_offsets(key):
                    if key in allocated_at:
                        place = -(-(min(offset, size - 1) << 64) // size)
                        uses.append(PLANNED_USE.pack(place, allocated_at[key], False))
                    else:
                        address = self._buffers[key].address + offset
                        uses.append(PLANNED_USE.pack(address, LONG_LIVED, False))
        return first_uses.tobytes(), b"".join(uses)

    def _page_offsets(self, key: Hashable) -> Iterator[int]:
        place = self._places[key]
        return (max(page * self._geometry.page - place.offset, 0) for page in place.pages)

    def _run_step(
        self, index: int, execute: Callable[[int], object], stream: Stream | None
    ) -> None:
        engine, buffers, step = self._device._engine, self._buffers, self._schedule.steps[index]
        for group in self._allocations[index]:
            self._allocate(group, stream, persistent=False)
            for key in group:
                engine.tick(buffers[key].address, buffers[key].size)
        engine.tick(0, 0)
        keys = dict.fromkeys(step.read + step.write)
        for key in keys:
            self._deferred.pop(key, None)
        with self._device.pin(
            read=map(buffers.__getitem__, step.read),
            write=map(buffers.__getitem__, step.write),
            stream=stream,
        ):
            execute(index)
        for key in keys:
            self._after_use(key, index)
        for key in [key for key in self._deferred if not buffers[key]._pending()]:
            self._deferred.pop(key)(buffers[key])

    def _after_use(self, key: Hashable, index: int) -> None:
        schedule = self._schedule
        if key in schedule._long_lived or index != schedule._uses[key][-1]:
            following = schedule.steps[(index + 1) % len(schedule.steps)]
            if key in schedule._offloaded and key not in following.read + following.write:
                self._deferred[key] = Buffer._offload  # with no loan, so the plan may read it ahead
        elif key in self._persistent_keys:  # it keeps its place in a long-lived group
            self._deferred[key] = self._discard
        else:
            self._buffers.pop(key).free()

    def _discard(self, buffer: Buffer) -> None:
        page = self._geometry.page
        start = -buffer.address % page
        if buffer.size - start >= page:
            buffer._zero(start, (buffer.size - start) // page * page)
