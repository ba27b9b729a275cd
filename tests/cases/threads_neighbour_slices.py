"""No update is lost when threads write neighbouring slices of one array at the same time."""

import hashlib
import threading

import numpy as np

THREADS, ROUNDS = 6, 4
WIDTH = 20_011  # odd, so neighbours share pages and cache lines

grid = np.zeros((1200, THREADS, WIDTH), dtype=np.int32)  # 550 MiB
start = threading.Barrier(THREADS)


def work(lane):
    rows = grid[:, lane] if lane % 3 else grid[::-1, lane]  # some lanes run against the flow
    for _ in range(ROUNDS):
        start.wait()
        for row in rows:
            row += lane + 1


threads = [threading.Thread(target=work, args=(lane,)) for lane in range(THREADS)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()

expected = ROUNDS * np.arange(1, THREADS + 1)[:, None]
for index, plane in enumerate(grid):
    assert (plane == expected).all(), f"lost update in plane {index}"

print("digest", hashlib.sha256(grid).hexdigest())
