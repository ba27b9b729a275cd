"""What every reader produces, and the limits that they share."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ebbtide._sizes import GIB, TIB

LARGEST_FILE = GIB
MOST_BLOCKS = 4_000_000
# With MOST_BLOCKS, this keeps every total within 63 bits.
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

    def live_bytes(self) -> Column:
        """After each step."""
        allocates = self.steps >= 0
        sizes = self.sizes[np.where(allocates, self.steps, ~self.steps)]
        return np.cumsum(np.where(allocates, sizes, -sizes))


def steps_of(starts: Column, ends: Column) -> Column:
    """For blocks that live over `[start, end)`. At any one time, frees come first."""
    blocks = np.flatnonzero(starts < ends)
    times = np.concatenate([ends[blocks], starts[blocks]])
    return np.concatenate([~blocks, blocks])[np.argsort(times, kind="stable")]


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise BadInputError(f"it has more than {limit:,} {what}; record a shorter stretch")
