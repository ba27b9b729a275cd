"""Writes and reads the trace file, which docs/formats.md describes.

Each record is compressed alone, so a file that is cut short loses only its last record.
"""

import json
import struct
import time
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from ebbtide._base.console import Console
from ebbtide._tracing.events import EVENT

MAGIC = b"\x89ebbtide trace\r\n"
FORMAT_VERSION = 1

_VERSION = struct.Struct("<I")
_RECORD = struct.Struct("<cxxxII")  # type, process, length of the zlib stream that follows
_HEADER, _EVENTS, _SAMPLE, _END = b"H", b"E", b"S", b"Z"
_LARGEST_RECORD = 1 << 22  # before and after compression
_BATCH_BYTES = 1 << 18
_FLUSH_SECONDS = 0.5


class TraceError(ValueError):
    """The file is not a trace that this release can read."""


class TraceWriter:
    """Raises OSError if the file cannot be made. A later failure ends the trace, not the job."""

    def __init__(self, path: Path, header: Mapping[str, object], console: Console) -> None:
        self._path = path
        self._console = console
        self._file: BinaryIO | None = path.open("wb", buffering=0)
        self._batches: dict[int, bytearray] = {}
        self._flushed = time.monotonic()
        self._write(MAGIC + _VERSION.pack(FORMAT_VERSION))
        self._add_json(_HEADER, header)

    def add_events(self, process: int, events: bytes) -> None:
        batch = self._batches.setdefault(process, bytearray())
        batch += events
        if len(batch) >= _BATCH_BYTES:
            self._flush()

    def add_sample(self, fields: Mapping[str, object]) -> None:
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self._flush()
        self._add_json(_SAMPLE, fields)

    def close(self, ending: Mapping[str, object]) -> None:
        self._flush()
        self._add_json(_END, ending)
        try:
            if self._file is not None:
                self._file.close()
        except OSError as error:  # NFS reports a full disk this late
            self._give_up(error)

    def _flush(self) -> None:
        for process, batch in self._batches.items():
            self._add(_EVENTS, process, _into_columns(batch))
        self._batches.clear()
        self._flushed = time.monotonic()

    def _add_json(self, kind: bytes, fields: Mapping[str, object]) -> None:
        self._add(kind, 0, json.dumps(fields, separators=(",", ":")).encode())

    def _add(self, kind: bytes, process: int, contents: bytes) -> None:
        packed = zlib.compress(contents, 1)
        self._write(_RECORD.pack(kind, process, len(packed)) + packed)

    def _write(self, data: bytes) -> None:
        try:
            while self._file is not None and data:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._file = None
        self._console.warning(f"cannot write {self._path}: {error.strerror}; the trace ends here")


@dataclass(frozen=True)
class Batch:
    process: int  # counted from 0, in the order of their starts
    events: bytes


@dataclass(frozen=True)
class Sample:
    fields: dict[str, Any]


@dataclass
class Trace:
    """Reads the file again for each call of `records`, and so needs little memory."""

    path: Path
    header: dict[str, Any] = field(init=False)
    # The last record's fields, set once `records` has been read to its end. It stays None if the
    # file was cut short.
    ending: dict[str, Any] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        kind, _, contents = next(self._raw_records(), (b"", 0, b""))
        if kind != _HEADER:
            raise TraceError(f"{self.path} is cut off or damaged within its header")
        self.header = self._parse(contents)
        page_size, budget = self.header.get("page_size"), self.header.get("budget_bytes")
        is_page_size = type(page_size) is int and page_size in {1 << n for n in range(12, 31)}
        if not is_page_size or type(budget) is not int or budget <= 0:
            raise TraceError(f"{self.path} has a header without a valid page size and budget")

    def records(self) -> Iterator[Batch | Sample]:
        """Stops at the first truncated or damaged record. Each process's events are in order."""
        for kind, process, contents in self._raw_records():
            if kind == _EVENTS:
                if len(contents) % EVENT.size:
                    raise TraceError(f"{self.path} has a record that holds part of an event")
                yield Batch(process, _from_columns(contents))
            elif kind == _SAMPLE:
                yield Sample(self._parse(contents))
            elif kind == _END:
                self.ending = self._parse(contents)

    def _raw_records(self) -> Iterator[tuple[bytes, int, bytes]]:
        with self.path.open("rb") as file:
            self._check_version(file.read(len(MAGIC) + _VERSION.size))
            while len(head := file.read(_RECORD.size)) == _RECORD.size:
                kind, process, length = _RECORD.unpack(head)
                stream = zlib.decompressobj()
                try:
                    packed = file.read(min(length, _LARGEST_RECORD))
                    contents = stream.decompress(packed, _LARGEST_RECORD)
                except zlib.error:
                    return
                if not stream.eof:
                    return
                yield kind, process, contents

    def _check_version(self, start: bytes) -> None:
        if len(start) < len(MAGIC) + _VERSION.size or not start.startswith(MAGIC):
            raise TraceError(f"{self.path} is not a trace; make one with ebbtide run --trace FILE")
        (version,) = _VERSION.unpack_from(start, len(MAGIC))
        if version != FORMAT_VERSION:
            raise TraceError(
                f"{self.path} has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}; upgrade ebbtide"
            )

    def _parse(self, contents: bytes) -> dict[str, Any]:
        try:
            fields = json.loads(contents)
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise TraceError(f"{self.path} has a record that is not a JSON object")
        return fields


def _into_columns(events: bytearray) -> bytes:
    """Groups the same byte of every event together, which halves the compressed size."""
    return b"".join(events[column :: EVENT.size] for column in range(EVENT.size))


def _from_columns(columns: bytes) -> bytes:
    count = len(columns) // EVENT.size
    events = bytearray(len(columns))
    for column in range(EVENT.size):
        events[column :: EVENT.size] = columns[column * count : (column + 1) * count]
    return bytes(events)
