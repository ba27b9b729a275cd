"""What a replay finds."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from ebbtide._base.console import UsageError
from ebbtide._base.sizes import format_size
from ebbtide._replay.allocations import Allocations
from ebbtide._replay.placement import place

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Figures:
    blocks: int
    page_bytes: int
    largest_block_bytes: int
    peak_live_bytes: int
    peak_physical_bytes: int
    peak_offloaded_bytes: int
    budget_bytes: int | None
    recorded_peak_bytes: int | None

    def to_json(self) -> dict[str, object]:
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}


def measure(allocations: Allocations, budget: int | None = None) -> Figures:
    page = allocations.page_size
    if budget is not None and budget < page:
        raise UsageError(
            f"--budget: {format_size(budget)} is less than one page; "
            f"give at least {format_size(page)}"
        )
    needed = int(place(allocations).physical_bytes.max(initial=0))
    physical = needed if budget is None else min(needed, budget - budget % page)
    return Figures(
        blocks=int(np.count_nonzero(allocations.steps >= 0)),
        page_bytes=page,
        largest_block_bytes=int(allocations.sizes.max(initial=0)),
        peak_live_bytes=int(allocations.live_bytes().max(initial=0)),
        peak_physical_bytes=physical,
        peak_offloaded_bytes=needed - physical,
        budget_bytes=budget,
        recorded_peak_bytes=allocations.recorded_peak,
    )


def describe(figures: Figures) -> str:
    def against_live(size: int) -> str:
        ratio = f", {size / figures.peak_live_bytes:.3f} x live" if figures.peak_live_bytes else ""
        return format_size(size) + ratio

    rows = {
        "blocks": f"{figures.blocks:,}, the largest {format_size(figures.largest_block_bytes)}",
        "peak live": format_size(figures.peak_live_bytes),
        "peak physical": against_live(figures.peak_physical_bytes),
    }
    if figures.recorded_peak_bytes is not None:
        rows["as recorded"] = against_live(figures.recorded_peak_bytes)
    if figures.budget_bytes is not None:
        excess = figures.peak_offloaded_bytes
        verdict = f"{format_size(excess)} is offloaded at the peak" if excess else "everything fits"
        rows["budget"] = f"{format_size(figures.budget_bytes)}: {verdict}"
    return "\n".join(f"{name:<15}{value}" for name, value in rows.items())
