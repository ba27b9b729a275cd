"""An array written with np.save or tofile comes back unchanged from np.load or fromfile."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np

COUNT = 300 * 2**17 + 123  # 300 MiB and a ragged tail
SKIP = 1001

data = np.arange(COUNT, dtype=np.uint64)
data *= np.uint64(0x9E3779B97F4A7C15)

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "data.npy")
    np.save(path, data)
    loaded = np.load(path)
    assert np.array_equal(loaded, data)
    del loaded
    path.unlink()

    path = Path(folder, "data.raw")
    data[1:].tofile(path)
    assert path.stat().st_size == data[1:].nbytes
    tail = np.fromfile(path, dtype=np.uint64, offset=SKIP * data.itemsize)
    assert np.array_equal(tail, data[1 + SKIP :])

print("digest", hashlib.sha256(tail).hexdigest())
