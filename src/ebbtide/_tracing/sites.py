"""The Python lines in a trace or a warning, as native/preload/python/lines.hpp writes them."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from ebbtide._base.console import printable


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str

    def describe(self) -> str:
        """A library's file is named from its package, and any other by its last folder."""
        _, marker, inside = self.file.rpartition("-packages/")
        ending = "/".join(PurePosixPath(self.file).parts[-2:]).replace("//", "/")
        return printable(f"{inside if marker else ending}:{self.line} in {self.function}")


# The user's own frame, then the innermost if that is another. Empty if unknown.
Site = tuple[Frame, ...]


def parse_site(text: bytes) -> Site:
    frames = []
    for row in text.partition(b"\0")[0].decode(errors="replace").split("\n")[:2]:
        match row.split("\t"):
            case [file, line, function] if line.isdecimal() and len(line) <= 10:
                frames.append(Frame(file, int(line), function))
    return tuple(frames)
