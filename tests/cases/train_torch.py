"""train_torch.py MODEL: trains a model whose activations outweigh its weights and arithmetic."""

import hashlib
import sys

import torch
from torch import nn


def convolution():
    layers = [layer for _ in range(5) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.GELU())]
    return nn.Sequential(*layers, nn.BatchNorm2d(8), nn.MaxPool2d(2)), (16, 8, 256, 256)


def rnn():
    return nn.LSTM(32, 32, num_layers=2), (128, 1024, 32)


def attention():
    layers = [nn.TransformerEncoderLayer(32, 2, 128, 0, "gelu", batch_first=True) for _ in range(3)]
    return nn.Sequential(*layers), (1024, 64, 32)


torch.manual_seed(0)
model, shape = {each.__name__: each for each in (convolution, rnn, attention)}[sys.argv[1]]()
optimizer = torch.optim.Adam(model.parameters())
digest = hashlib.sha256()
for _ in range(2):
    output = model(torch.rand(shape))
    loss = (output[0] if isinstance(output, tuple) else output).sin().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    assert loss.isfinite()
    print("loss", loss.item().hex())
    for weights in model.parameters():
        digest.update(weights.grad.numpy().tobytes() + weights.detach().numpy().tobytes())
print("digest", digest.hexdigest())
