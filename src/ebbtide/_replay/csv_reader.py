"""Reads `id,lower,upper,size` tables, as programs and spreadsheets save them."""

import csv
import io
import itertools
import json
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ebbtide._replay.allocations import (
    LARGEST_BLOCK,
    MAX_BLOCKS,
    Allocations,
    BadInputError,
    require_at_most,
    steps_of,
)
from ebbtide._replay.csv_numbers import parse_whole_number

MAX_LINES = MAX_BLOCKS  # lines can be counted before any is parsed
LONGEST_LINE = 1 << 16
_HEADER_WITHIN_LINES = 100
_DELIMITERS = ",;\t|"
_LATEST_TIME = (1 << 63) - 1
_LIMITS = {"lower": _LATEST_TIME, "upper": _LATEST_TIME, "size": LARGEST_BLOCK}

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    delimiter: str
    names: list[str]


def read_csv(data: bytes) -> Allocations:
    """A block lives over `[lower, upper)`. Other columns are ignored."""
    # Spreadsheets also save UTF-16. Any other encoding can change only the ids, not the numbers.
    text = data.decode(json.detect_encoding(data), errors="backslashreplace")
    require_at_most(max(text.count("\n"), text.count("\r")), MAX_LINES, "lines")
    lines = _lines(text)
    header_line, header = _find_header(lines)
    delimiter = header.delimiter
    columns = {name: array("q") for name in _LIMITS}
    latest_of_id: dict[str, tuple[int, int, int]] = {}
    total = 0
    for line, row in _rows(lines, header, header_line):
        try:
            if _TOTAL.fullmatch(row.get("id", "")) and _number(row, "size", delimiter) == total:
                continue
            lower, upper, size = (_number(row, name, delimiter) for name in _LIMITS)
            if upper < lower:
                raise ValueError(f"upper ({upper}) is before lower ({lower}); are they swapped?")
            if name := row.get("id"):
                _require_apart(name, lower, upper, latest_of_id.get(name))
                latest_of_id[name] = lower, upper, line
        except ValueError as error:
            raise BadInputError(f"line {line}: {error}") from None
        for column, value in zip(columns.values(), (lower, upper, size), strict=True):
            column.append(value)
        total += size
    if not columns["size"]:
        raise BadInputError(f"no rows follow the header on line {header_line}")
    lowers, uppers, sizes = (np.array(column, np.int64) for column in columns.values())
    return Allocations(sizes, steps_of(lowers, uppers))


def _lines(text: str) -> Iterator[str]:
    for number, line in enumerate(io.StringIO(text, newline=""), 1):
        if len(line) > LONGEST_LINE:
            raise BadInputError(
                f"line {number} is longer than {LONGEST_LINE:,} characters; is this a CSV file?"
            )
        yield line


def _find_header(lines: Iterator[str]) -> tuple[int, _Header]:
    nearest = None
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN_LINES), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().lstrip("# \ufeff").lower() for cell in cells]
            if twice := [name for name in _LIMITS if names.count(name) > 1]:
                raise BadInputError(f"line {number}: two columns are named {twice[0]}; remove one")
            missing = [name for name in _LIMITS if name not in names]
            if not missing:
                return number, _Header(delimiter, names)
            if nearest is None and len(missing) < len(_LIMITS) and len(names) > 1:
                nearest = f"line {number}: the header has no column named {' or '.join(missing)}"
    if nearest is not None:
        raise BadInputError(f"{nearest}; it should read id,lower,upper,size")
    raise BadInputError(
        "this is not an ebbtide trace, a memory snapshot, or a table with the header "
        f"id,lower,upper,size in its first {_HEADER_WITHIN_LINES} lines"
    )


def _rows(
    lines: Iterator[str], header: _Header, header_line: int
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row with the number of its first line.

    Empty rows, comments and repeated headers are left out.
    """
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    while True:
        line = header_line + reader.line_num + 1
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise BadInputError(f"line {line}: {error}; is a quote left open?") from None
        row = dict(zip(header.names, cells, strict=False))
        is_comment = bool(cells) and cells[0].startswith("#") and not row.get("size", "").isdigit()
        if not any(cells) or is_comment or all(row.get(n, "").lower() == n for n in _LIMITS):
            continue
        if any(cells[len(header.names) :]):
            raise BadInputError(
                f"line {line}: it has {len(cells)} fields, and the header has {len(header.names)}; "
                "write numbers without separators"
            )
        if header_line + reader.line_num > line and any(_hides_rows(c, header) for c in cells):
            raise BadInputError(f"line {line}: a quote is left open, and takes in the next rows")
        yield line, row


def _hides_rows(cell: str, header: _Header) -> bool:
    return cell.count(header.delimiter) >= len(header.names) - 1 and len(cell.splitlines()) > 1


def _number(row: dict[str, str], name: str, delimiter: str) -> int:
    if not (text := row.get(name, "")):
        raise ValueError(f"{name} is missing; fill it in, or remove the row")
    try:
        value = parse_whole_number(text, delimiter)
    except ValueError as error:
        raise ValueError(f"{name} is {text[:40]!r}, {error}; write it in plain digits") from None
    if value > _LIMITS[name]:
        raise ValueError(f"{name} is {value:,}, and the limit is {_LIMITS[name]:,}")
    return value


def _require_apart(name: str, lower: int, upper: int, earlier: tuple[int, int, int] | None) -> None:
    if earlier is not None and lower < earlier[1] and earlier[0] < upper:
        raise ValueError(
            f"the id {name[:40]!r} is already live from line {earlier[2]}; "
            "remove the repeated row, or give it an id of its own"
        )
