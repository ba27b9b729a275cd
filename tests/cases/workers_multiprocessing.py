"""A pool's workers, started by the method in argv, each hold more than their part of the budget."""

import hashlib
import multiprocessing
import sys

import numpy as np


def work(piece):
    grown = np.tile(piece, 12)  # 96 MiB
    grown *= 3
    np.cumsum(grown, out=grown)
    return grown[::12].copy()


if __name__ == "__main__":
    data = np.arange(2**24).reshape(16, -1)  # 128 MiB
    digest = hashlib.sha256()
    with multiprocessing.get_context(sys.argv[1]).Pool(3) as pool:
        for result in pool.imap(work, data[::2]):
            digest.update(result)
    digest.update(data)
    print("digest", digest.hexdigest())
