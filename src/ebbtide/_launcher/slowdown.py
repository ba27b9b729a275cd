"""Estimates how much of its recent time a job has lost to paging."""

import collections
from dataclasses import dataclass

_WINDOW_SECONDS = 20
_SECONDS_BETWEEN_READINGS = 0.1
# The kernel's part of a fault, which the engine cannot time: the trap, the signal and the return.
# This is half of what it takes in a virtual machine.
FAULT_DELIVERY_SECONDS = 4e-6


@dataclass(frozen=True)
class Reading:
    """Running totals of the whole job."""

    seconds: float
    stall_seconds: float  # in which at least one thread waited
    waiting_seconds: float  # added up over threads
    working_seconds: float  # of processor time, outside the engine
    moved_bytes: int
    faults: int


@dataclass(frozen=True)
class Loss:
    share: float
    span_seconds: float
    bytes_per_second: int

    @property
    def seconds(self) -> float:
        return self.share * self.span_seconds


class LossMeter:
    def __init__(self, processors: int) -> None:
        self._processors = processors
        self._readings: collections.deque[Reading] = collections.deque()

    def measure(self, last: Reading) -> Loss:
        """Over the last 20 seconds, or the whole run if that is shorter."""
        readings = self._readings
        if not readings or last.seconds - readings[-1].seconds >= _SECONDS_BETWEEN_READINGS:
            readings.append(last)
        while len(readings) > 1 and last.seconds - readings[1].seconds >= _WINDOW_SECONDS:
            readings.popleft()
        first = readings[0]
        span = last.seconds - first.seconds
        waited = last.waiting_seconds - first.waiting_seconds
        if span <= 0 or waited <= 0:
            return Loss(0, span, 0)
        delivery = FAULT_DELIVERY_SECONDS * (last.faults - first.faults)
        waited += delivery
        worked = max(last.working_seconds - first.working_seconds - delivery, 0)
        # Each of these overstates the loss for some job: one in which other threads work on, one
        # with more threads than processors, and one that mostly sleeps.
        share = min(
            (last.stall_seconds - first.stall_seconds + delivery) / span,
            waited / (waited + worked),
            1 - worked / (span * self._processors),
        )
        return Loss(max(share, 0), span, int((last.moved_bytes - first.moved_bytes) / span))
