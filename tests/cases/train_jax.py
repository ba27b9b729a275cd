"""train_jax.py MODEL: trains a model whose activations outweigh its weights and its arithmetic."""

import hashlib
import sys

import jax
import jax.numpy as jnp
import numpy as np


def convolution(weights, x):
    for kernel in weights:
        layout = "NHWC", "HWIO", "NHWC"
        x = jnp.tanh(jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout))
    return x


def rnn(weights, x):
    for gates in weights:

        def cell(state, inputs, gates=gates):
            hidden, memory = state
            keep, add, new, show = jnp.concatenate([inputs, hidden], -1) @ gates
            memory = jax.nn.sigmoid(keep) * memory + jax.nn.sigmoid(add) * jnp.tanh(new)
            hidden = jax.nn.sigmoid(show) * jnp.tanh(memory)
            return (hidden, memory), hidden

        _, x = jax.lax.scan(cell, (jnp.zeros_like(x[0]),) * 2, x)
    return x


def attention(weights, x):
    for projections in weights:
        x = x + jax.nn.dot_product_attention(*(x @ each for each in projections))
    return x


# The shapes of the weights, layer by layer, and of a batch.
model, weights_shape, batch_shape = {
    "convolution": (convolution, (5, 3, 3, 8, 8), (16, 256, 256, 8)),
    "rnn": (rnn, (2, 4, 64, 32), (128, 1024, 32)),
    "attention": (attention, (3, 3, 16, 16), (384, 128, 2, 16)),
}[sys.argv[1]]


@jax.jit
def step(weights, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.sin(model(w, x)).mean())(weights)
    return weights - 0.1 * gradient, gradient, loss


random = np.random.default_rng(0)
weights = random.standard_normal(weights_shape, np.float32) / 8
digest = hashlib.sha256()
for _ in range(2):
    weights, gradient, loss = step(weights, random.random(batch_shape, np.float32))
    assert np.isfinite(loss)
    print("loss", float(loss).hex())
    digest.update(np.asarray(gradient).tobytes() + np.asarray(weights).tobytes())
print("digest", digest.hexdigest())
