"""Access patterns that defeat large pages, each over about 620 MiB."""

import argparse
import hashlib
import tempfile

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pattern", choices=["mirror", "sort", "gather"])
parser.add_argument("--mapped", metavar="DIR", help="keep the array in a shared file mapping there")
args = parser.parse_args()


def large(shape):
    if args.mapped is None:
        return np.empty(shape)
    with tempfile.TemporaryFile(dir=args.mapped) as file:
        return np.memmap(file, np.float64, "w+", shape=shape)


rng = np.random.default_rng(0)
digest = hashlib.sha256()
if args.pattern == "mirror":
    # NumPy fills one triangle, and then mirrors it column by column.
    points = rng.integers(0, 10, (9000, 16)).astype(np.float64)
    digest.update(np.matmul(points, points.T, out=large((9000, 9000))))
else:
    values = rng.random(out=large((80 << 20,)))
    if args.pattern == "sort":
        values.sort()
        digest.update(values)
    else:
        for _ in range(5):
            digest.update(values[rng.integers(len(values), size=100_000)])
print("digest", digest.hexdigest())
