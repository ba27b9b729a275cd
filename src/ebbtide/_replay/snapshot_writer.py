"""A trace as a PyTorch memory snapshot, with a device for each process."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ebbtide._replay.allocations import Column
from ebbtide._replay.trace_reader import Recording

Fields = dict[str, Any]


def snapshot_of(recording: Recording) -> Fields:
    frames = [
        [{"filename": each.file, "line": each.line, "name": each.function} for each in site[::-1]]
        for site in recording.sites
    ]
    snapshot: Fields = {"segments": [], "device_traces": []}
    for number, places in enumerate(recording.allocations.steps_by_process()):
        device = _Device(recording, frames, number, places)
        snapshot["segments"] += device.segments()
        snapshot["device_traces"].append(list(device.events()))
    return snapshot


class _Device:
    def __init__(
        self, recording: Recording, frames: list[list[Fields]], number: int, places: Column
    ) -> None:
        self._recording = recording
        self._frames = frames
        self._number = number
        self._steps = recording.allocations.steps[places]
        self._times = recording.microseconds[places]

    def events(self) -> Iterator[Fields]:
        for step, now in zip(self._steps.tolist(), self._times.tolist(), strict=True):
            address, size, frames = self._describe(step if step >= 0 else ~step)
            fields = {"addr": address, "size": size, "stream": 0, "time_us": now, "frames": frames}
            for action in ["alloc"] if step >= 0 else ["free_requested", "free_completed"]:
                yield {"action": action, **fields}

    def segments(self) -> Iterator[Fields]:
        """The stretches of addresses that were ever used, as they were when the trace ended."""
        used = self._steps[self._steps >= 0]
        addresses = self._recording.addresses
        live = np.setdiff1d(used, ~self._steps[self._steps < 0])
        live = live[np.argsort(addresses[live])]
        starts = addresses[live]
        for low, high in self._stretches(used):
            inside = live[np.searchsorted(starts, low) : np.searchsorted(starts, high)]
            taken = int(self._recording.allocations.sizes[inside].sum())
            yield {
                "device": self._number,
                "address": low,
                "total_size": high - low,
                **dict.fromkeys(("allocated_size", "active_size", "requested_size"), taken),
                "stream": 0,
                "segment_type": "large",
                "segment_pool_id": (0, 0),
                "is_expandable": True,
                "frames": [],
                "blocks": list(self._tile(low, high, inside)),
            }

    def _stretches(self, blocks: Column) -> Iterator[tuple[int, int]]:
        if len(blocks) == 0:
            return
        page = self._recording.allocations.page_size
        blocks = blocks[np.argsort(self._recording.addresses[blocks])]
        starts = self._recording.addresses[blocks]
        ends = np.maximum.accumulate(starts + self._recording.allocations.sizes[blocks])
        lows, highs = starts // page * page, -(-ends // page) * page
        gaps = lows[1:] > highs[:-1]
        yield from zip(
            lows[np.append(True, gaps)].tolist(), highs[np.append(gaps, True)].tolist(), strict=True
        )

    def _tile(self, low: int, high: int, blocks: Column) -> Iterator[Fields]:
        for address, size, frames in map(self._describe, blocks.tolist()):
            if address > low:
                yield _block(low, address - low, "inactive", [])
            yield _block(address, size, "active_allocated", frames)
            low = address + size
        if high > low:
            yield _block(low, high - low, "inactive", [])

    def _describe(self, block: int) -> tuple[int, int, list[Fields]]:
        recording = self._recording
        frames = self._frames[recording.site_numbers[block]]
        return int(recording.addresses[block]), int(recording.allocations.sizes[block]), frames


def _block(address: int, size: int, state: str, frames: list[Fields]) -> Fields:
    return {
        "address": address,
        "size": size,
        "requested_size": size,
        "state": state,
        "frames": frames,
    }
