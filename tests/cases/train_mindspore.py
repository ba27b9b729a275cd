"""train_mindspore.py MODE: trains a perceptron of 100 million parameters with Adam.

It reports its peak memory, in MiB, on standard error.
"""

import hashlib
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn

WIDTH, LAYERS, BATCH = 2048, 24, 16

ms.set_device("CPU")
ms.set_context(mode={"graph": ms.GRAPH_MODE, "pynative": ms.PYNATIVE_MODE}[sys.argv[1]])
random = np.random.default_rng(0)
layers = []
for _ in range(LAYERS):
    weights = ms.Tensor(random.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(45))
    layers += [nn.Dense(WIDTH, WIDTH, weight_init=weights, bias_init="zeros"), nn.Tanh()]
network = nn.SequentialCell(layers)
assert sum(each.size for each in network.trainable_params()) > 100_000_000
optimizer = nn.Adam(network.trainable_params(), learning_rate=1e-4)
step = nn.TrainOneStepCell(nn.WithLossCell(network, nn.MSELoss()), optimizer).set_train()

for _ in range(3):
    batch = ms.Tensor(random.standard_normal((BATCH, WIDTH), np.float32))
    loss = float(step(batch, batch).asnumpy())
    assert np.isfinite(loss)
    print("loss", loss.hex())

digest = hashlib.sha256()
for parameter in network.trainable_params():
    digest.update(parameter.asnumpy().tobytes())
print("digest", digest.hexdigest())
peak_kib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
print("peak", peak_kib >> 10, file=sys.stderr)
