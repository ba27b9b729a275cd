"""Runs a schedule on a device."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from ebbtide import _device
from ebbtide._base.errors import Closed, Error, OutOfMemory
from ebbtide._base.sizes import format_size
from ebbtide._library.arguments import Bytes, address_of, host_bytes
from ebbtide._library.backing import CopiedBacking
from ebbtide._library.buffer import Buffer
from ebbtide._library.device import Device
from ebbtide._library.schedule import Geometry, Group, Schedule
from ebbtide._library.schedule_layout import Layout
from ebbtide._library.schedule_order import StreamOrder
from ebbtide._library.schedule_packing import pack
from ebbtide._library.schedule_pager import Pager
from ebbtide._library.streams import TO_DEVICE, Stream, number_of
from ebbtide._library.uncopyable import Uncopyable

Result = TypeVar("Result")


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
        self._least_budget = schedule._least_budget(self._geometry)
        self._require_budget()
        self._buffers: dict[Hashable, Buffer] = {}
        self._unborn: dict[Hashable, Buffer] = {}  # allocated early, with others in their block
        # Each action runs once no stream uses its buffer.
        self._deferred: dict[Hashable, Callable[[Buffer], object]] = {}
        self._running = threading.Lock()
        self._closed = False
        self._tier_room = engine.capacity() - engine.totals()["used_bytes"]
        # Pages of their own make the plan exact, but small buffers may fit only if they share them.
        self._is_cramped = self._tier_room < schedule._peak(self._geometry)

        checked = {key: self._check_home(key, home) for key, home in (homes or {}).items()}
        short_lived, homeless = [], []
        for group in schedule._groups:
            if schedule._long_lived.isdisjoint(group):
                short_lived.append(group)
            elif checked.keys().isdisjoint(group):
                homeless.append(group)
            else:
                self._allocate_long_lived(group, checked)
        for group in self._pack(homeless, is_long_lived=True):
            self._allocate_long_lived(group, checked)
        self._persistent_keys = set(self._buffers)
        self._grouped = {key for group in schedule._groups if len(group) > 1 for key in group}
        blocks = self._pack(short_lived, is_long_lived=False)
        self._layout = Layout(schedule, self._geometry, self._buffers, blocks)
        least_frames = self._least_budget[0] // engine.page_size
        self._pager = Pager(engine, self._layout, self._buffers, least_frames)
        self._order = StreamOrder()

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
        stream: Stream | Sequence[Stream] | None = None,
    ) -> None:
        """Goes through the steps once, calling `execute(index)` with each one's buffers pinned.

        `inputs` gives long-lived buffers new contents first, after the work that still uses the
        old ones. They are copied, so the caller may change them as soon as this returns.
        With a `stream`, `execute` may queue its work there and return. Given a list with a stream
        for each step, the replay makes them wait for each other wherever steps share a buffer.
        """
        if self._closed:
            raise Closed("the replay is closed")
        self._require_budget()
        streams = self._check_streams(stream)
        checked = {key: self._check_input(key, each) for key, each in (inputs or {}).items()}
        if not self._running.acquire(blocking=False):
            raise Error("the replay is running already")
        try:
            for key, contents in checked.items():
                self._load_input(self._buffers[key], contents)
            self._pager.begin_run({each._id for each in streams if each is not None})
            for index, each in enumerate(streams):
                self._run_step(index, execute, each, is_ordered=each is not stream)
        finally:
            for key in self._buffers.keys() - self._persistent_keys:  # left by a step that failed
                del self._buffers[key]
                self._deferred.pop(key, None)
            self._unborn.clear()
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

    def _pack(self, groups: list[Group], *, is_long_lived: bool) -> list[Group]:
        """A block is allocated whole, so large ones need tiers with room beyond the peak."""
        if self._is_cramped:
            return groups
        is_roomy = is_long_lived or self._tier_room >= sum(self._schedule._sizes.values())
        largest = self._least_budget[0] if is_roomy else self._geometry.page
        return pack(self._schedule, self._geometry, groups, largest)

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

    def _check_streams(self, stream: Stream | Sequence[Stream] | None) -> Sequence[Stream | None]:
        """Returns the stream of each step."""
        engine, steps = self._device._engine, len(self._schedule.steps)
        if isinstance(stream, str) or not isinstance(stream, Sequence):
            number_of(stream, engine)
            return [stream] * steps
        if len(stream) != steps:
            raise ValueError(
                f"the schedule has {steps:,} steps, but stream lists {len(stream):,}; give one "
                "stream, or one for each step"
            )
        for index, each in enumerate(stream):
            if number_of(each, engine) == 0:
                raise TypeError(f"the stream of step {index} must be an ebbtide.Stream, not None")
        return list(stream)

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
        if key in self._schedule._writes and not home.flags.writeable:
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

    def _allocate_long_lived(self, group: Group, homes: dict[Hashable, Bytes]) -> None:
        """Makes buffers that last as long as the replay."""
        if len(group) == 1 and (key := group[0]) in homes:
            self._buffers[key] = self._device.adopt(homes[key], name=str(key))
            return
        self._buffers |= self._allocate(group, None, self._least_alignment(group), persistent=True)
        for key in group:
            if key not in homes:
                self._buffers[key].clear()
                continue
            self._copy(self._buffers[key], homes[key])
            self._buffers[key]._home = CopiedBacking(self._buffers[key], homes[key])

    def _least_alignment(self, group: Group) -> int:
        """With this, a group touches no more pages than the least budget allows for."""
        place = self._schedule._places(self._geometry, [group])[group[-1]]
        size = place.offset + self._schedule._sizes[group[-1]] + self._geometry.padding
        return min(1 << max(size - 1, 1).bit_length(), self._geometry.page)

    def _copy(self, buffer: Buffer, contents: Bytes) -> None:
        pin = buffer._pin(0, buffer.size, write=True)
        try:
            buffer._engine.copy_now(buffer.address, address_of(contents), buffer.size, TO_DEVICE)
        finally:
            pin.release()

    def _allocate(
        self, group: Group, stream: Stream | None, alignment: int, *, persistent: bool
    ) -> dict[Hashable, Buffer]:
        device, sizes = self._device, self._schedule._sizes
        buffers = [
            Buffer(device, sizes[key], stream=stream, name=str(key), persistent=persistent)
            for key in group
        ]
        _device.allocate_group(buffers, number_of(stream, device._engine), alignment)
        return dict(zip(group, buffers, strict=True))

    def _allocate_block(self, number: int, stream: Stream | None) -> None:
        keys = self._layout.blocks[number]
        alignment = self._least_alignment(keys) if self._is_cramped else self._geometry.page
        buffers = self._once_views_allow(
            lambda: self._allocate(keys, stream, alignment, persistent=False)
        )
        self._pager.allocated(number, buffers[keys[0]].address)
        (self._buffers if keys[0] in self._grouped else self._unborn).update(buffers)

    def _once_views_allow(self, attempt: Callable[[], Result]) -> Result:
        """A freed buffer keeps its room until the queued tasks that have views of it are done."""
        engine = self._device._engine
        try:
            return attempt()
        except OutOfMemory:
            tasks = engine.last_tasks_with_views()
            if not tasks or engine.current_worker() is not None:
                raise
        for point in tasks:
            engine.wait(point)
        return attempt()

    def _run_step(
        self,
        index: int,
        execute: Callable[[int], object],
        stream: Stream | None,
        *,
        is_ordered: bool,
    ) -> None:
        buffers, step = self._buffers, self._schedule.steps[index]
        for number in self._layout.allocations[index]:
            self._allocate_block(number, stream)
        keys = dict.fromkeys(step.read + step.write)
        for key in keys:
            self._deferred.pop(key, None)
            if key in self._unborn:
                buffers[key] = self._unborn.pop(key)
        self._pager.make_room(index)
        if is_ordered and stream is not None:
            self._order.before(step, stream)
        read, write = [buffers[key] for key in step.read], [buffers[key] for key in step.write]
        with self._once_views_allow(
            lambda: self._device.pin(read=read, write=write, stream=stream)
        ):
            self._pager.load_ahead(index)
            try:
                execute(index)
            finally:  # a step that fails may have queued some of its work
                if is_ordered and stream is not None:
                    self._order.after(step, stream)
        self._pager.after_step(index)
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
            self._order.forget(key)

    def _discard(self, buffer: Buffer) -> None:
        page = self._geometry.page
        start = -buffer.address % page
        if buffer.size - start >= page:
            buffer._zero(start, (buffer.size - start) // page * page)
