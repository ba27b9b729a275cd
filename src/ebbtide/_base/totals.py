"""What a device reports about itself."""

from dataclasses import dataclass

from ebbtide._base.sizes import format_size


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Addresses add up as total = used + held + idle + released. Memory is counted in pages."""

    budget_bytes: int
    total_bytes: int
    used_bytes: int
    held_bytes: int
    idle_bytes: int
    released_bytes: int
    resident_bytes: int
    pinned_bytes: int
    cached_bytes: int
    spilled_bytes: int
    peak_used_bytes: int
    peak_total_bytes: int
    peak_resident_bytes: int
    spill_read_bytes: int
    spill_written_bytes: int
    blocks: int
    slabs: int

    def __str__(self) -> str:
        def sizes(*names: str) -> str:
            return ", ".join(
                f"{format_size(getattr(self, f'{name}_bytes'))} {name.replace('_', ' ')}"
                for name in names
            )

        return (
            f"buffers: {self.blocks:,}; {sizes('used', 'held', 'idle', 'peak_used')}\n"
            f"memory:  {sizes('budget', 'resident', 'pinned', 'peak_resident')}\n"
            f"offload: {sizes('cached', 'spilled', 'spill_written', 'spill_read')}"
        )


@dataclass(frozen=True, kw_only=True)
class Holder:
    """The buffers of one name and tag."""

    name: str
    tag: str
    buffers: int
    used_bytes: int
    pinned_bytes: int

    def __str__(self) -> str:
        label = repr(self.name) if self.name else "unnamed"
        if self.buffers > 1:
            label += f" x {self.buffers:,}"
        pinned = f", {format_size(self.pinned_bytes)} pinned" if self.pinned_bytes else ""
        return f"{label} ({format_size(self.used_bytes)}{pinned})"
