"""Recycled zeros are zero, untouched zeros cost nothing, and resizing keeps the contents."""

import hashlib
import resource

import numpy as np

MIB = 2**20
digest = hashlib.sha256()

peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
sparse = np.zeros(4096 * MIB, dtype=np.uint8)
sparse[:: 512 * MIB] = 1
assert np.count_nonzero(sparse) == 8
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kib < 512 * 1024, (
    "zeros took memory"
)
del sparse

for size in (520 * MIB, 3 * MIB + 1, 40 * MIB - 1, 200_000):
    np.full(size, 0xFF, dtype=np.uint8)  # freed at once, leaving dirty memory behind
    assert not np.zeros(size, dtype=np.uint8).any(), f"{size} recycled bytes are not zero"

grown = np.zeros(0, dtype=np.int64)
for size in (10_000, 200_001, 5 * MIB + 3, 36 * MIB, 66 * MIB + 1):  # up to 528 MiB
    old = grown.size
    grown.resize(size, refcheck=False)
    assert not grown[old:].any()
    assert grown[:old].sum() == old * (old + 1) // 2
    for start in range(old, size, MIB):
        grown[start : start + MIB] = np.arange(start, min(start + MIB, size)) + 1
grown.resize(50_000, refcheck=False)
assert np.array_equal(grown, np.arange(50_000) + 1)
digest.update(grown)

sizes = np.random.default_rng(3).integers(100_000 // 8, 300_000 // 8, size=2900)
small = [np.full(size, index) for index, size in enumerate(sizes)]  # about 550 MiB
for index, array in enumerate(small):
    assert array.min() == array.max() == index
    digest.update(array)

print("digest", digest.hexdigest())
