"""Where the pool puts each block, and how many pages that keeps alive."""

from dataclasses import dataclass

import numpy as np

from ebbtide import _placement
from ebbtide._geometry import HUGE_PAGE
from ebbtide._replay.allocations import Allocations, Column


@dataclass(frozen=True)
class Placement:
    addresses: Column  # of each block
    physical_bytes: Column  # after each step, in the pages that hold a live byte


def place(allocations: Allocations, page_size: int = HUGE_PAGE) -> Placement:
    placement = Placement(np.zeros_like(allocations.sizes), np.zeros_like(allocations.steps))
    _placement.place(
        allocations.sizes,
        allocations.steps,
        page_size=page_size,
        addresses=placement.addresses,
        physical=placement.physical_bytes,
    )
    return placement
