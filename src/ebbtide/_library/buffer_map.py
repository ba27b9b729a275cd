"""Buffers by key, for runtimes that name their tensors."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from ebbtide._base.errors import AlreadyAllocated
from ebbtide._library.arguments import Size
from ebbtide._library.buffer import Buffer
from ebbtide._library.device import Device, Pin
from ebbtide._library.streams import Stream

Key = TypeVar("Key", bound=Hashable)


class BufferMap(Mapping[Key, Buffer]):
    """Each buffer is named after its key. Deleting a key frees its buffer."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[Key, Buffer] = {}
        self._lock = threading.RLock()

    def __getitem__(self, key: Key) -> Buffer:
        return self._buffers[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(list(self._buffers))

    def __len__(self) -> int:
        return len(self._buffers)

    def __delitem__(self, key: Key) -> None:
        buffer = self._buffers[key]
        if buffer.allocated:
            buffer.free()
        del self._buffers[key]

    def allocate(
        self,
        key: Key,
        size: Size,
        *,
        stream: Stream | None = None,
        tag: str = "",
        persistent: bool = False,
    ) -> Buffer:
        """As `Device.allocate`, for a key that has no buffer."""
        return self.allocate_group({key: size}, stream=stream, tag=tag, persistent=persistent)[0]

    def allocate_group(
        self,
        sizes: Mapping[Key, Size],
        *,
        stream: Stream | None = None,
        tag: str = "",
        persistent: bool = False,
    ) -> list[Buffer]:
        """As `Device.allocate_group`, for keys that have no buffers."""
        return self._add(
            list(sizes),
            lambda: self._device.allocate_group(
                sizes.values(), stream=stream, names=map(str, sizes), tag=tag, persistent=persistent
            ),
        )

    def adopt(self, key: Key, memory: Any, *, tag: str = "") -> Buffer:
        """As `Device.adopt`, for a key that has no buffer."""
        return self._add([key], lambda: [self._device.adopt(memory, name=str(key), tag=tag)])[0]

    def adopt_group(self, memories: Mapping[Key, Any], *, tag: str = "") -> list[Buffer]:
        """As `Device.adopt_group`, for keys that have no buffers."""
        return self._add(
            list(memories),
            lambda: self._device.adopt_group(memories.values(), names=map(str, memories), tag=tag),
        )

    def pin(
        self, *, read: Iterable[Key] = (), write: Iterable[Key] = (), stream: Stream | None = None
    ) -> Pin:
        """As `Device.pin`, by key."""
        if isinstance(read, str) or isinstance(write, str):
            raise TypeError("read and write must be lists of keys, not one key")
        return self._device.pin(
            read=[self[key] for key in read], write=[self[key] for key in write], stream=stream
        )

    def clear(self) -> None:
        """Deletes every key. Adopted buffers are written back."""
        for key in self:
            del self[key]

    def _add(self, keys: list[Key], make: Callable[[], list[Buffer]]) -> list[Buffer]:
        self._require_unused(keys)
        buffers = make()  # not under the lock: it may wait for a task that uses the map
        with self._lock:
            self._require_unused(keys)
            self._buffers.update(zip(keys, buffers, strict=True))
        return buffers

    def _require_unused(self, keys: list[Key]) -> None:
        for key in keys:
            if (buffer := self._buffers.get(key)) is not None and buffer.allocated:
                raise AlreadyAllocated(f"the key {key!r} already has a buffer; delete it first")
