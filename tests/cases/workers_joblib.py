"""joblib's workers get a large argument through a file that it maps, and send results by pipe."""

import hashlib

import numpy as np
from joblib import Parallel, delayed


def work(data, start):
    return np.cumsum(data[start::4])[::8].copy()


data = np.arange(36 * 2**20)  # 288 MiB
digest = hashlib.sha256()
for result in Parallel(2)(delayed(work)(data, start) for start in range(4)):
    digest.update(result)
print("digest", digest.hexdigest())
