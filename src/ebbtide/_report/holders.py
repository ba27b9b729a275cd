"""The Python lines that hold the most when the most is live."""

from dataclasses import dataclass, replace

import numpy as np

from ebbtide._replay.allocations import Column
from ebbtide._replay.trace_reader import Recording
from ebbtide._tracing.sites import Frame

MAX_HOLDERS = 25


@dataclass(frozen=True)
class Holder:
    frame: Frame | None  # None if no Python line is known
    through: Frame | None  # the library's line that allocated the most for it
    through_bytes: int
    size_bytes: int
    blocks: int


class Holdings:
    def __init__(self, recording: Recording) -> None:
        allocations = recording.allocations
        self._recording = recording
        self._changes = allocations.changes()
        self._site_of_step = recording.site_numbers[allocations.blocks()]
        self.live_bytes = allocations.live_bytes()
        self.peak_step = int(self.live_bytes.argmax()) if len(self.live_bytes) else None

    def at_peak(self) -> list[Holder]:
        """Returns the lines that hold memory at the peak, the largest first."""
        if self.peak_step is None:
            return []
        so_far = slice(self.peak_step + 1)
        sites = self._recording.sites
        sizes, counts = np.zeros((2, len(sites)), np.int64)
        np.add.at(sizes, self._site_of_step[so_far], self._changes[so_far])
        np.add.at(counts, self._site_of_step[so_far], np.sign(self._changes[so_far]))

        by_frame: dict[Frame | None, Holder] = {}
        for number in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]:
            frame, through, *_ = *sites[int(number)], None, None
            held = by_frame.get(
                frame, Holder(frame, through, int(sizes[number]) if through else 0, 0, 0)
            )
            size, blocks = held.size_bytes + sizes[number], held.blocks + counts[number]
            by_frame[frame] = replace(held, size_bytes=int(size), blocks=int(blocks))
        return sorted(by_frame.values(), key=lambda holder: -holder.size_bytes)[:MAX_HOLDERS]

    def held_by(self, holder: Holder) -> Column:
        """Returns the bytes that the line holds after each step."""
        is_its = np.array([(*site, None)[0] == holder.frame for site in self._recording.sites])
        return np.cumsum(self._changes * is_its[self._site_of_step])
