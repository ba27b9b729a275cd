"""Plain NumPy with large temporaries: option prices, a stencil and column statistics."""

import argparse
import hashlib
import time

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--side", type=int, default=4096, help="each array is side x side float64")
parser.add_argument("--steps", type=int, default=5)
args = parser.parse_args()

rng = np.random.default_rng(0)
shape = (args.side, args.side)
spot, strike, years = (rng.uniform(low, 2 * low, shape) for low in (50.0, 60.0, 0.5))
digest = hashlib.sha256()
for _ in range(args.steps):
    started = time.perf_counter()
    spread = 0.2 * np.sqrt(years)
    d1 = (np.log(spot / strike) + 0.07 * years) / spread
    d2 = d1 - spread
    price = spot / (1 + np.exp(-1.7 * d1)) - strike * np.exp(-0.05 * years) / (
        1 + np.exp(-1.7 * d2)
    )
    smooth = (np.roll(price, 1, 0) + np.roll(price, -1, 0) + price) / 3
    score = (smooth - smooth.mean(axis=0)) / smooth.std(axis=0)
    spot = spot + 0.01 * score
    digest.update(score.sum(axis=1).data)
    print(f"step {time.perf_counter() - started:.3f}", flush=True)
print("digest", digest.hexdigest())
