"""The launcher's samples over time."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ebbtide._tracing.trace_file import Sample, Trace

Series = NDArray[np.float64]

MAX_POINTS = 1000
_LARGEST = 2.0**62
_FIELDS = (
    "microseconds",
    "job_bytes",
    "live_bytes",
    "resident_bytes",
    "unpageable_bytes",
    "spilled_bytes",
    "spill_read_bytes",
    "spill_written_bytes",
    "stall_microseconds",
)


def number_in(fields: Mapping[str, object], name: str) -> float:
    """Returns the field's value, or 0 in place of anything that no job could have recorded."""
    value = fields.get(name)
    return float(value) if isinstance(value, int | float) and 0 <= value < _LARGEST else 0


def highest_of_each_stretch(seconds: Series, values: Series) -> NDArray[np.intp]:
    """Returns the indexes of at most MAX_POINTS points that keep a series' shape and peak."""
    if len(seconds) <= MAX_POINTS:
        return np.arange(len(seconds))
    edges = np.linspace(seconds[0], seconds[-1], MAX_POINTS, endpoint=False)
    starts = np.unique(np.searchsorted(seconds, edges))
    stretches = zip(starts, np.split(values, starts[1:]), strict=True)
    return np.array([start + stretch.argmax() for start, stretch in stretches])


@dataclass(frozen=True)
class Timeline:
    start_microseconds: float
    seconds: Series
    _columns: dict[str, Series]

    @classmethod
    def of(cls, trace: Trace) -> "Timeline":
        gathered = {name: array("d") for name in _FIELDS}
        for record in trace.records():
            if isinstance(record, Sample):
                for name, column in gathered.items():
                    column.append(number_in(record.fields, name))
        columns = {name: np.array(column or [0.0]) for name, column in gathered.items()}
        start = number_in(trace.header, "microseconds") or columns["microseconds"][0]
        seconds = np.maximum.accumulate(np.maximum(columns["microseconds"] - start, 0)) / 1e6
        return cls(start, seconds, columns)

    def __getitem__(self, name: str) -> Series:
        return self._columns[name]

    def highest(self, name: str) -> int:
        return int(self[name].max())

    def rate(self, name: str, points: int) -> tuple[Series, Series]:
        """The ends of equal stretches of time, and how fast a running total grew in each."""
        points = max(min(points, len(self.seconds) // 2), 1)
        edges = np.linspace(0, max(self.seconds[-1], 1e-3), points + 1)
        rates = np.diff(np.interp(edges, self.seconds, self[name])) / np.diff(edges)
        return edges, np.append(rates[:1], rates)
