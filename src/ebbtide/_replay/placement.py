"""Where the pool puts each block, and how many pages that keeps alive."""

from dataclasses import dataclass

import numpy as np

from ebbtide import _placement
from ebbtide._replay.allocations import Allocations, Column


@dataclass(frozen=True)
class Placement:
    addresses: Column  # of each block
    physical_bytes: Column  # after each step, in the pages that hold a live byte


def place(allocations: Allocations) -> Placement:
    addresses = np.zeros_like(allocations.sizes)
    growth = np.zeros_like(allocations.steps)
    for places in allocations.steps_by_process():
        physical = np.zeros_like(places)
        _placement.place(
            allocations.sizes,
            allocations.steps[places],
            page_size=allocations.page_size,
            addresses=addresses,
            physical=physical,
        )
        growth[places] = np.diff(physical, prepend=0)
    return Placement(addresses, np.cumsum(growth))
