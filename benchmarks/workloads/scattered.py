"""Scattered reads of 618 MiB that no codec can shrink: random gathers, or a walk down columns."""

import argparse
import hashlib
import mmap
import tempfile
import time

import numpy as np

SIDE, STEPS, GATHERS, COLUMNS = 9000, 4, 50_000, 1024

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pattern", choices=["gather", "columns"])
parser.add_argument("--mapped", metavar="DIR", help="keep the array in a shared file mapping there")
args = parser.parse_args()

if args.mapped is None:
    table = np.empty((SIDE, SIDE), np.uint64)
else:
    with tempfile.TemporaryFile(dir=args.mapped) as file:
        file.truncate(SIDE * SIDE * 8)
        mapping = mmap.mmap(file.fileno(), 0)
    # Otherwise each miss reads as far ahead as the disk is set to, and takes many times longer.
    mapping.madvise(mmap.MADV_RANDOM)
    table = np.frombuffer(mapping, np.uint64).reshape(SIDE, SIDE)
rng = np.random.default_rng(0)
for row in table:
    row[:] = rng.bit_generator.random_raw(SIDE)

digest = hashlib.sha256()
for step in range(STEPS):
    started = time.perf_counter()
    if args.pattern == "gather":
        digest.update(table.ravel()[rng.integers(table.size, size=GATHERS)])
    else:
        first = step * SIDE // STEPS
        for column in range(first, first + COLUMNS):
            digest.update(table[:, column].sum())
    print(f"step {time.perf_counter() - started:.4f}", flush=True)
print("digest", digest.hexdigest())
