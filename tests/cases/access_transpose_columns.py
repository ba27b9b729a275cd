"""Transposes, column walks and a random gather over large matrices give the expected values."""

import hashlib

import numpy as np

SIDE, TILE = 6144, 512

square = np.arange(SIDE * SIDE, dtype=np.int64).reshape(SIDE, SIDE)  # 288 MiB
flipped = np.empty_like(square)
for start in range(0, SIDE, TILE):
    for other in range(0, SIDE, TILE):
        flipped[start : start + TILE, other : other + TILE] = square[
            other : other + TILE, start : start + TILE
        ].T

steps = np.arange(SIDE)
for column in range(0, SIDE, 400):
    assert np.array_equal(flipped[:, column], column * SIDE + steps)
assert np.array_equal(flipped.diagonal(), square.diagonal())

rows, columns = np.random.default_rng(5).integers(SIDE, size=(2, 5000))
assert np.array_equal(flipped[rows, columns], square[columns, rows])
digest = hashlib.sha256(flipped)
del flipped

tall = square.reshape(-1, 8)
wide = np.ascontiguousarray(tall.T)
assert np.array_equal(wide.sum(axis=1), tall.sum(axis=0))
assert np.array_equal(wide[:, -1], tall[-1])
digest.update(wide)

print("digest", digest.hexdigest())
