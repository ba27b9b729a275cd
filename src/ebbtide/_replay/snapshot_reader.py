"""Reads the memory snapshots of PyTorch and torch_npu."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ebbtide._replay.allocations import (
    LARGEST_BLOCK,
    MAX_BLOCKS,
    Allocations,
    BadInputError,
    require_at_most,
)
from ebbtide._replay.plain_pickle import load_plain

MAX_EVENTS = 3 * MAX_BLOCKS
_HIGHEST_ADDRESS = (1 << 64) - 1
_RESERVED_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


def read_snapshot(data: bytes, device: int | None = None) -> Allocations:
    """Reads one device's allocations. The default is the device with the most events."""
    snapshot = load_plain(data)
    if isinstance(snapshot, list):  # as torch.cuda.memory_snapshot returns it
        snapshot = {"segments": snapshot}
    if not isinstance(snapshot, dict) or not snapshot.keys() & {"segments", "device_traces"}:
        raise BadInputError(
            "this pickle is not a memory snapshot, as it has neither segments nor device_traces; "
            "make one with torch.cuda.memory._dump_snapshot"
        )
    root = _Entry(snapshot, "the snapshot")
    traces = root.items("device_traces")
    segments = list(_entries(root.items("segments"), "segment"))
    device = _choose_device(traces, segments, device)
    segments = [segment for segment in segments if segment.device() == device]

    history = _History()
    for event in _entries(traces[device] if device < len(traces) else [], "event"):
        history.follow(event)
    history.end_with(segments)
    return history.allocations()


@dataclass(frozen=True, slots=True)
class _Entry:
    """A dict from the file, whose fields are checked as they are read."""

    fields: dict[str, Any]
    kind: str
    index: int | None = None

    def number(self, key: str, limit: int, default: int | None = None) -> int:
        value = self.fields.get(key, default)
        if type(value) is not int or not 0 <= value <= limit:
            raise self.error(f"{key} must be a whole number from 0 to {limit:,}")
        return value

    def text(self, key: str) -> str:
        if not isinstance(value := self.fields.get(key), str):
            raise self.error(f"{key} must be text")
        return value

    def items(self, key: str) -> list[Any]:
        if not isinstance(value := self.fields.get(key, []), list):
            raise self.error(f"{key} must be a list")
        return value

    def device(self) -> int:
        return self.number("device", MAX_BLOCKS, default=0)

    def error(self, cause: str) -> BadInputError:
        place = self.kind if self.index is None else f"{self.kind} {self.index:,}"
        return BadInputError(f"{place}: {cause}; dump the snapshot again")


def _entries(items: list[Any], kind: str) -> Iterator[_Entry]:
    require_at_most(len(items), MAX_EVENTS, f"{kind}s")
    for index, item in enumerate(items):
        entry = _Entry(item, kind, index)
        if not isinstance(item, dict):
            raise entry.error("it must be a dict")
        yield entry


def _choose_device(traces: list[Any], segments: list[_Entry], wanted: int | None) -> int:
    weights = {segment.device(): 0 for segment in segments}
    for device, trace in enumerate(traces):
        if not isinstance(trace, list):
            raise _Entry({}, "device", device).error("its events must be a list")
        if trace:
            weights[device] = len(trace)
    if not weights:
        raise BadInputError(
            "the snapshot is empty; call torch.cuda.memory._record_memory_history before the work"
        )
    if wanted is None:
        return max(sorted(weights), key=weights.__getitem__)
    if wanted not in weights:
        used = ", ".join(map(str, sorted(weights)[:16]))
        raise BadInputError(f"it has nothing for device {wanted}; give --device one of {used}")
    return wanted


@dataclass
class _History:
    """Recording may begin in mid-run, so what was live at its start has to be worked out."""

    sizes: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    live: dict[int, int] = field(default_factory=dict)  # from address to block
    early: list[tuple[int, int]] = field(default_factory=list)  # address and block
    reserved: int = 0  # relative to the start, as is the next
    peak_reserved: int = 0
    recorded_peak: int | None = None

    def follow(self, event: _Entry) -> None:
        action = event.text("action")
        if action in _RESERVED_SIGNS:
            self.reserved += _RESERVED_SIGNS[action] * event.number("size", _HIGHEST_ADDRESS)
            self.peak_reserved = max(self.peak_reserved, self.reserved)
        elif action == "alloc":
            address = event.number("addr", _HIGHEST_ADDRESS)
            if address in self.live:  # its free went unrecorded
                self.steps.append(~self.live[address])
            self.live[address] = self._new_block(event.number("size", LARGEST_BLOCK))
            self.steps.append(self.live[address])
        elif action in ("free_completed", "free"):
            # free_requested is ignored, since another stream may use the block until the free
            # completes.
            address = event.number("addr", _HIGHEST_ADDRESS)
            if address not in self.live:
                self._add_early(address, event.number("size", LARGEST_BLOCK))
            self.steps.append(~self.live.pop(address))

    def end_with(self, segments: list[_Entry]) -> None:
        """Adds the blocks that were live all along. `segments` are the state at the dump."""
        require_at_most(sum(len(each.items("blocks")) for each in segments), MAX_BLOCKS, "blocks")
        for segment in segments:
            address = segment.number("address", _HIGHEST_ADDRESS)
            for block in _entries(segment.items("blocks"), f"segment {segment.index:,}, block"):
                size = block.number("size", _HIGHEST_ADDRESS)
                # Older snapshots leave out the blocks' addresses and requested sizes.
                address = block.number("address", _HIGHEST_ADDRESS, default=address)
                if block.text("state") != "inactive" and address not in self.live:
                    self._add_early(address, block.number("requested_size", LARGEST_BLOCK, size))
                address += size
        if segments:
            at_end = sum(segment.number("total_size", _HIGHEST_ADDRESS) for segment in segments)
            self.recorded_peak = at_end - self.reserved + self.peak_reserved

    def allocations(self) -> Allocations:
        steps = [block for _, block in sorted(self.early)] + self.steps
        return Allocations(
            np.array(self.sizes, np.int64), np.array(steps, np.int64), self.recorded_peak
        )

    def _new_block(self, size: int) -> int:
        self.sizes.append(size)
        require_at_most(len(self.sizes), MAX_BLOCKS, "blocks")
        return len(self.sizes) - 1

    def _add_early(self, address: int, size: int) -> None:
        self.live[address] = self._new_block(size)
        self.early.append((address, self.live[address]))
