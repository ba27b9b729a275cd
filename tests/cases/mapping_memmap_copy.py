"""Writes to a copy-on-write memmap stay in it, and reach neither the file nor another mapping."""

import hashlib
import mmap
import tempfile
from pathlib import Path

import numpy as np

ROWS, WIDTH, HEADER = 1120, 2**16 + 3, 5000  # 560 MiB after an unaligned header


def original(index):
    return np.arange(WIDTH, dtype=np.int64) + index * WIDTH


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "table.bin")
    with path.open("wb") as file:
        file.write(bytes(HEADER))
        for index in range(ROWS):
            file.write(original(index))

    table = np.memmap(path, dtype=np.int64, mode="c", offset=HEADER, shape=(ROWS, WIDTH))
    table[100:] *= 3  # the first rows stay as the file has them
    table.flush()

    with path.open("rb") as file:
        with mmap.mmap(
            file.fileno(), 32 * 2**20, access=mmap.ACCESS_COPY, offset=64 * 2**20
        ) as window:
            first = (64 * 2**20 - HEADER) // 8
            assert window[:] == np.arange(first, first + len(window) // 8).tobytes()
            window[:] = bytes(len(window))
        file.seek(HEADER)
        for index in range(ROWS):
            assert file.read(WIDTH * 8) == original(index).tobytes(), "the file changed"

table += 1  # the mapping outlives its file
for index, row in enumerate(table):
    assert np.array_equal(row, original(index) * (3 if index >= 100 else 1) + 1)

print("digest", hashlib.sha256(table).hexdigest())
