"""After a fork neither side sees the other's writes, even while another thread allocates."""

import hashlib
import os
import threading

import numpy as np


def holds(offset):
    return all(row.min() == row.max() == index + offset for index, row in enumerate(data))


def churn():
    while not stop.is_set():
        assert np.ones(2**20).sum() == 2**20


data = np.repeat(np.arange(128), 2**19).reshape(128, -1)  # 512 MiB
reader, writer = os.pipe()
if (pid := os.fork()) == 0:
    os.close(writer)
    os.read(reader, 1)  # wait until the parent has written
    untouched = holds(0)
    data += 5000
    os._exit(0 if untouched and holds(5000) else 1)
data += 1000
os.close(writer)
assert os.waitpid(pid, 0)[1] == 0, "the child saw the wrong data"
assert holds(1000), "the parent saw the child's writes"

stop = threading.Event()
thread = threading.Thread(target=churn, daemon=True)
thread.start()
for index in range(0, 128, 5):
    if (pid := os.fork()) == 0:
        data[index] += np.ones(2**19, dtype=np.int64)
        os._exit(0 if (data[index] == index + 1001).all() else 1)
    assert os.waitpid(pid, 0)[1] == 0, f"the child for row {index} failed"
stop.set()
thread.join()
assert holds(1000)

print("digest", hashlib.sha256(data).hexdigest())
