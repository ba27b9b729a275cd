"""Array work survives faulthandler, a fast interval timer and a thread that blocks all signals."""

import faulthandler
import hashlib
import signal
import threading

import numpy as np

COUNT = 70 * 2**20
ticks = []


def work():
    signal.pthread_sigmask(
        signal.SIG_BLOCK, signal.valid_signals()
    )  # leave signals to the main thread
    np.multiply(data, 3, out=data)


faulthandler.enable()
signal.signal(signal.SIGALRM, lambda number, frame: ticks.append(number))
signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)

data = np.arange(COUNT, dtype=np.int64)  # 560 MiB
data += 1
thread = threading.Thread(target=work)
thread.start()
thread.join()
assert faulthandler.is_enabled()
faulthandler.disable()
data -= 3

signal.setitimer(signal.ITIMER_REAL, 0)
assert ticks, "the timer never fired"
assert data.sum() == 3 * COUNT * (COUNT - 1) // 2

print("digest", hashlib.sha256(data).hexdigest())
