"""Churns many blocks and many addresses, and prints for each round what must not grow.

The planner's history is bounded, and takes the first 15 rounds to fill.

python benchmarks/soak.py
"""

import ctypes
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
ROUNDS = 26
LIVE_BLOCKS = 30_000
WRITTEN_ONE_IN = 200
SWEPT_PER_ROUND, SWEEP_BLOCK, PAGE = 20 * GIB, 64 * MIB, 2 * MIB
# Long enough for the launcher to measure the job at rest, and to write that down.
SETTLE_SECONDS = 1.5

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.calloc.restype = ctypes.c_void_p
libc.malloc.argtypes = [ctypes.c_size_t]
libc.calloc.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
libc.free.argtypes = [ctypes.c_void_p]


def word_at(address: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(address)


def replace_blocks(blocks: list[int], rng: random.Random) -> float:
    """Replaces every block with one of another size. Returns the seconds for each."""
    order = rng.sample(range(len(blocks)), len(blocks))
    started = time.perf_counter()
    for index in order:
        written = index % WRITTEN_ONE_IN == 0
        if written and blocks[index] and word_at(blocks[index]).value != index:
            sys.exit(f"block {index} has lost its contents")
        libc.free(blocks[index])
        blocks[index] = libc.malloc(rng.randrange(64 * KIB, 128 * KIB))
        if written:
            word_at(blocks[index]).value = index
    return (time.perf_counter() - started) / len(blocks)


def sweep_addresses() -> float:
    """Moves frames behind one new page after another. Returns the seconds for each."""
    spacers = []
    started = time.perf_counter()
    for _ in range(SWEPT_PER_ROUND // SWEEP_BLOCK):
        block = libc.malloc(SWEEP_BLOCK)
        for address in range(block, block + SWEEP_BLOCK, PAGE):
            word_at(address).value = address
        libc.free(block)
        spacers.append(libc.calloc(1, SWEEP_BLOCK))  # so that the next block lies further on
    for spacer in spacers:
        libc.free(spacer)
    return (time.perf_counter() - started) / (SWEPT_PER_ROUND // PAGE)


def soak(stats: Path) -> None:
    rng = random.Random(0)
    blocks = [0] * LIVE_BLOCKS
    print("round  swept_gib  mappings  unpageable_kib  us_per_block  us_per_page")
    for number in range(1, ROUNDS + 1):
        per_block, per_page = replace_blocks(blocks, rng), sweep_addresses()
        mappings = Path("/proc/self/maps").read_text().count("\n")
        time.sleep(SETTLE_SECONDS)
        unpageable = json.loads(stats.read_text())["unpageable_bytes"]
        print(
            f"{number:5}  {number * SWEPT_PER_ROUND // GIB:9}  {mappings:8}  "
            f"{unpageable // KIB:14}  {per_block * 1e6:12.1f}  {per_page * 1e6:11.1f}",
            flush=True,
        )


def main() -> None:
    if "EBBTIDE_JOB" in os.environ:
        soak(Path(sys.argv[1]))
        return
    with tempfile.TemporaryDirectory() as directory:
        stats = Path(directory, "stats.json")
        launcher = [sys.executable, "-m", "ebbtide", "run", "--budget=256M", "--stats", stats]
        sys.exit(subprocess.call([*launcher, __file__, stats]))


if __name__ == "__main__":
    main()
