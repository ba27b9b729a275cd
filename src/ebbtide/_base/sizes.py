"""Byte counts as people write them. Every unit is binary, as in Docker."""

import re
from fractions import Fraction

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
TIB = 1 << 40

_LARGEST = 1 << 62
_UNITS = {"k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SIZE = re.compile(
    r"(?P<number>\d+\.?\d*|\.\d+) *(?:(?P<percent>%)|(?:(?P<unit>[kmgt])i?)?b?)",
    re.ASCII | re.IGNORECASE,
)


def parse_size(text: str, *, whole: int) -> int:
    """Returns the positive number of bytes that `text` spells. A percentage is of `whole`."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{text!r} is not a size; write it like 1536M, 1.5GiB or 80%")
    number = Fraction(match["number"])
    if match["percent"]:
        size = int(number * whole / 100)
    else:
        size = int(number * (_UNITS[match["unit"].lower()] if match["unit"] else 1))
    if size == 0:
        raise ValueError(f"{text!r} is zero bytes; give a positive size like 1536M or 80%")
    return min(size, _LARGEST)


def format_size(size: int) -> str:
    if size >= 10 * GIB:
        return f"{size / GIB:,.1f} GiB"
    if size >= MIB:
        return f"{size // MIB:,} MiB"
    if size >= KIB:
        return f"{size // KIB:,} KiB"
    return "1 byte" if size == 1 else f"{size} bytes"
