"""Opens a user's file, and tells its format from its contents."""

import contextlib
import os
import pickle
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ebbtide._base.console import Console, UsageError
from ebbtide._base.sizes import MIB, format_size
from ebbtide._replay.allocations import LARGEST_FILE, Allocations, BadInputError
from ebbtide._replay.csv_reader import read_csv
from ebbtide._replay.snapshot_reader import read_snapshot
from ebbtide._replay.trace_reader import Recording, read_recording
from ebbtide._tracing.trace_file import MAGIC, Trace, TraceError

_NO_DEVICES = "only a memory snapshot has devices; leave out --device"
_PACKED = {
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd; unpack it first",
    b"PK\x03\x04": "it is a zip archive, as from a spreadsheet or torch.save; "
    "save a table as CSV, and a snapshot with torch.cuda.memory._dump_snapshot",
}


def read_allocations(path: Path, device: int | None = None) -> Allocations:
    with reporting_read_errors(path), path.open("rb") as file:
        if not file.peek().startswith(MAGIC):
            return parse_allocations(_read_within_limit(file), device)
    if device is not None:
        raise UsageError(f"{path}: {_NO_DEVICES}")
    return open_recording(path).allocations


def open_recording(path: Path) -> Recording:
    with reporting_read_errors(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise BadInputError("a trace must be a regular file, as it is read more than once")
        recording = read_recording(Trace(path))
    if recording.trace.ending is None:
        Console().warning(f"{path} is cut short, as by a kill; it is read up to the cut")
    return recording


@contextlib.contextmanager
def reporting_read_errors(path: Path) -> Iterator[None]:
    """Turns each way that reading `path` can fail into a message for the user."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise UsageError(f"{path}: there is not enough memory to read it") from None
    except BadInputError as error:
        raise UsageError(f"{path}: {error}") from None
    except TraceError as error:
        raise UsageError(str(error)) from None


def parse_allocations(data: bytes, device: int | None = None) -> Allocations:
    if not data:
        raise BadInputError("the file is empty")
    for magic, advice in _PACKED.items():
        if data.startswith(magic):
            raise BadInputError(advice)
    if data.startswith(pickle.PROTO):
        return read_snapshot(data, device)
    if device is not None:
        raise BadInputError(_NO_DEVICES)
    return read_csv(data)


def _read_within_limit(file: BinaryIO) -> bytes:
    """Reads in chunks, since a pipe does not tell its size beforehand."""
    chunks: list[bytes] = []
    size, read = os.fstat(file.fileno()).st_size, 0
    while max(size, read) <= LARGEST_FILE:
        if not (chunk := file.read(max(size - read, MIB))):
            return b"".join(chunks)
        chunks.append(chunk)
        read += len(chunk)
    raise BadInputError(
        f"it is larger than the limit of {format_size(LARGEST_FILE)}; record a shorter stretch"
    )
