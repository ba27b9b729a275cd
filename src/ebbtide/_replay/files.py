"""Opens a user's file, and tells its format from its contents."""

import os
import pickle
from pathlib import Path
from typing import BinaryIO

from ebbtide._console import UsageError
from ebbtide._replay.allocations import LARGEST_FILE, Allocations, BadInputError
from ebbtide._replay.csv_reader import read_csv
from ebbtide._replay.snapshot_reader import read_snapshot
from ebbtide._sizes import MIB, format_size

_PACKED = {
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd; unpack it first",
    b"PK\x03\x04": "it is a zip archive, as from a spreadsheet or torch.save; "
    "save a table as CSV, and a snapshot with torch.cuda.memory._dump_snapshot",
}


def read_allocations(path: Path, device: int | None = None) -> Allocations:
    try:
        with path.open("rb") as file:
            return parse_allocations(_read_within_limit(file), device)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise UsageError(f"{path}: there is not enough memory to read it") from None
    except BadInputError as error:
        raise UsageError(f"{path}: {error}") from None


def parse_allocations(data: bytes, device: int | None = None) -> Allocations:
    if not data:
        raise BadInputError("the file is empty")
    for magic, advice in _PACKED.items():
        if data.startswith(magic):
            raise BadInputError(advice)
    if data.startswith(pickle.PROTO):
        return read_snapshot(data, device)
    if device is not None:
        raise BadInputError("only a memory snapshot has devices; leave out --device")
    return read_csv(data)


def _read_within_limit(file: BinaryIO) -> bytes:
    """A pipe does not tell its size beforehand."""
    pieces: list[bytes] = []
    size, read = os.fstat(file.fileno()).st_size, 0
    while max(size, read) <= LARGEST_FILE:
        if not (piece := file.read(max(size - read, MIB))):
            return b"".join(pieces)
        pieces.append(piece)
        read += len(piece)
    raise BadInputError(
        f"it is larger than the limit of {format_size(LARGEST_FILE)}; record a shorter stretch"
    )
