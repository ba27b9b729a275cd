"""What every reader produces, and the limits that they share."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ebbtide._base.sizes import GIB, TIB
from ebbtide._core import HUGE_PAGE

LARGEST_FILE = GIB
MAX_BLOCKS = 4_000_000
# With MAX_BLOCKS, this keeps every total within 63 bits.
LARGEST_BLOCK = TIB

Column = NDArray[np.int64]


class BadInputError(Exception):
    """The file cannot be used. The message names the place, the cause and the remedy."""


@dataclass(frozen=True)
class Allocations:
    """Step `n` allocates block `n`, and step `~n` frees it. A block need not be freed."""

    sizes: Column
    steps: Column
    # The most that the recording allocator took from its device, if the file tells.
    recorded_peak: int | None = None
    # The process of each block, if there are several. Each process has a pool of its own.
    processes: Column | None = None
    page_size: int = HUGE_PAGE

    def blocks(self) -> Column:
        """The block that each step allocates or frees."""
        return np.where(self.steps >= 0, self.steps, ~self.steps)

    def changes(self) -> Column:
        """What each step adds to the live bytes."""
        return np.where(self.steps >= 0, 1, -1) * self.sizes[self.blocks()]

    def live_bytes(self) -> Column:
        """The live bytes after each step."""
        return np.cumsum(self.changes())

    def steps_by_process(self) -> list[Column]:
        """For each process, the indexes of its steps."""
        if self.processes is None:
            return [np.arange(len(self.steps))]
        owners = self.processes[self.blocks()]
        order = np.argsort(owners, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)


def steps_of(starts: Column, ends: Column) -> Column:
    """Orders the steps of blocks that live over `[start, end)`.

    At equal times, frees come first.
    """
    blocks = np.flatnonzero(starts < ends)
    times = np.concatenate([ends[blocks], starts[blocks]])
    return np.concatenate([~blocks, blocks])[np.argsort(times, kind="stable")]


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise BadInputError(f"it has more than {limit:,} {what}; record a shorter stretch")
