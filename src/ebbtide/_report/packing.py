"""What compression would do for a traced job on some disk, judged from the engine's own trials."""

from collections.abc import Iterator
from dataclasses import dataclass

from ebbtide._report.timeline import number_in
from ebbtide._system.disk_speed import DiskSpeed

# As in native/storage/: a round trip over the time to compress, and the least gain that is taken.
_WITH_DECOMPRESSION = 1.4
_MAX_SHARE_OF_TIME = 0.8


@dataclass(frozen=True)
class Packing:
    share: float = 1  # of the bytes, that reach the disk
    seconds_per_byte: float = 0  # of processor time, averaged over both directions


def choose_packing(trials: object, disk: DiskSpeed) -> Packing | None:
    """Picks a method as the engine would. None if the trace has no trials, as when nothing was
    paged.
    """
    raw = (1 / disk.read_bytes_per_second + 1 / disk.write_bytes_per_second) / 2

    def cost(packing: Packing) -> float:
        return packing.share * raw + packing.seconds_per_byte

    best = min(_methods_in(trials), key=cost, default=None)
    return best if best is None or cost(best) < _MAX_SHARE_OF_TIME * raw else Packing()


def _methods_in(trials: object) -> Iterator[Packing]:
    for trial in trials if isinstance(trials, list) else ():
        if isinstance(trial, dict) and (sampled := number_in(trial, "sampled_bytes")) >= 1:
            round_trip = _WITH_DECOMPRESSION * number_in(trial, "nanoseconds") / 1e9
            yield Packing(number_in(trial, "packed_bytes") / sampled, round_trip / 2 / sampled)
