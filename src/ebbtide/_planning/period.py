"""Finds the period in a program's allocations.

Each allocation is encoded as two letters: one for its size, and one for its *shape*, a hash of what
was freed just before it. Sizes alone may all be equal, or change with every batch.

The period is the shift under which the longest suffix of the history matches itself. The layers of
a network repeat within a step, but never for as long as the step itself does.
"""

from array import array

_LETTERS = 55291  # a prime below the surrogates, so that letters can be searched as text
_FEW_TICKS = 192  # in a history this short, every period is tried
_MAX_COMPARED = 2048
_BOTH_AGREE, _SHAPES_AGREE, _SHAPES_DIFFER = 2, 1, -2
_MIN_AGREEMENT = 3 * _BOTH_AGREE
_GIVE_UP_MARGIN = 48  # a comparison ends once its score is this far below its best


class PeriodFinder:
    def __init__(self) -> None:
        self._shapes = array("H")
        self._both = array("H")
        self._sizes = array("H")
        self._shape = 0

    def allocated(self, size: int) -> None:
        self._shapes.append(self._shape)
        self._sizes.append(size % _LETTERS)
        self._both.append((31 * size + self._shape) % _LETTERS)
        self._shape = 0

    def freed(self, ticks_ago: int) -> None:
        self._shape = (31 * self._shape + ticks_ago) % _LETTERS

    def forget_oldest(self, ticks: int) -> None:
        del self._shapes[:ticks], self._sizes[:ticks], self._both[:ticks]

    def period(self, former: int) -> int:
        """Returns the period in ticks, or 0 if none is found.

        The `former` period is kept unless another scores higher.
        """
        if len(self._both) <= _FEW_TICKS:
            candidates = list(range(1, len(self._both)))
        else:
            candidates = sorted(map(_latest_repeat, (self._both, self._sizes, self._shapes)))
        agreements = {
            period: self._agreement(period)
            for period in dict.fromkeys((former, *candidates))
            if 0 < period < len(self._both)
        }
        best = max(agreements, key=agreements.__getitem__, default=0)
        return best if agreements.get(best, 0) >= _MIN_AGREEMENT else 0

    def _agreement(self, period: int) -> int:
        """Scores the suffix that best matches itself shifted by `period`.

        The suffix may contain mismatches.
        """
        both, shapes = self._both, self._shapes
        exact = _exact_ending(both, period)
        best = score = exact * _BOTH_AGREE
        last = len(both) - 1 - exact
        for tick in range(last, max(period - 1, last - _MAX_COMPARED), -1):
            if shapes[tick] != shapes[tick - period]:
                score += _SHAPES_DIFFER
                if score < best - _GIVE_UP_MARGIN:
                    break
            else:
                score += _BOTH_AGREE if both[tick] == both[tick - period] else _SHAPES_AGREE
                best = max(best, score)
        return best


def _exact_ending(letters: "array[int]", period: int) -> int:
    """Returns the length of the longest suffix that equals itself shifted by `period`."""
    end = len(letters)
    agrees, too_long = 0, end - period + 1
    while too_long - agrees > 1:
        length = min(2 * agrees + 1, (agrees + too_long) // 2)
        start, stop = end - length, end - agrees
        if letters[start:stop] == letters[start - period : stop - period]:
            agrees = length
        else:
            too_long = length
    return agrees


def _latest_repeat(letters: "array[int]") -> int:
    """Finds the longest suffix that has occurred before.

    Returns the distance to its latest earlier occurrence, or 0.
    """
    backwards = letters[::-1].tobytes().decode("utf-16-le")
    period = agrees = 0
    too_long = len(backwards)
    while too_long - agrees > 1:
        length = min(2 * agrees + 1, (agrees + too_long) // 2)
        if (found := backwards.find(backwards[:length], max(period, 1))) < 0:
            too_long = length
        else:
            period, agrees = found, length
    return period
