"""Access patterns that defeat large pages, each over about 620 MiB."""

import argparse
import hashlib
import math
import tempfile

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pattern", choices=["mirror", "sort", "gather"])
parser.add_argument("--mapped", metavar="DIR", help="keep the array in a shared file mapping there")
parser.add_argument("--scale", type=int, default=1, help="multiplies the data and the work")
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
    side = math.isqrt(args.scale * 9000**2)
    points = rng.integers(0, 10, (side, 16)).astype(np.float64)
    digest.update(np.matmul(points, points.T, out=large((side, side))))
else:
    values = rng.random(out=large((args.scale * 80 << 20,)))
    if args.pattern == "sort":
        values.sort()
        digest.update(values)
    else:
        for _ in range(5 * args.scale):
            digest.update(values[rng.integers(len(values), size=100_000)])
print("digest", digest.hexdigest())
