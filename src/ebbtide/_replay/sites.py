"""The Python lines in a trace, as native/preload/python/lines.hpp writes them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str


# The user's own frame, then the innermost if that is another. Empty if unknown.
Site = tuple[Frame, ...]


def parse_site(text: bytes) -> Site:
    frames = []
    for row in text.partition(b"\0")[0].decode(errors="replace").split("\n")[:2]:
        match row.split("\t"):
            case [file, line, function] if line.isdecimal() and len(line) <= 10:
                frames.append(Frame(file, int(line), function))
    return tuple(frames)
