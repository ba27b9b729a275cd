"""A small runtime: it queues an operator graph on a stream, in less memory than the graph needs.

The graph is a network with long skip connections, so early activations wait on disk.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import ebbtide

SHAPE = (512, 512)  # of every tensor
TENSOR_BYTES = 512 * 512 * 4
DEPTH = 12


@dataclass(frozen=True)
class Operator:
    kernel: Callable[..., np.ndarray]  # takes the inputs, and out=
    inputs: tuple[str, ...]
    output: str


def build_graph() -> list[Operator]:
    graph, value = [], "input"
    for layer in range(DEPTH):
        graph.append(Operator(np.matmul, (value, f"weight {layer}"), f"linear {layer}"))
        graph.append(Operator(np.tanh, (f"linear {layer}",), value := f"down {layer}"))
    for layer in reversed(range(DEPTH)):
        graph.append(Operator(np.add, (value, f"down {layer}"), value := f"up {layer}"))
    return graph


def execute(
    device: ebbtide.Device, graph: list[Operator], constants: dict[str, np.ndarray]
) -> np.ndarray:
    tensors = ebbtide.BufferMap[str](device)
    for name, array in constants.items():
        tensors.adopt(name, array, tag="constant")  # offloading these costs nothing
    last_use = {name: operator for operator in graph for name in operator.inputs}

    with device.stream() as stream:
        for operator in graph:
            tensors.allocate(operator.output, TENSOR_BYTES, stream=stream, tag="activation")
            # If queued operators fill the budget, this waits for the oldest of them.
            with tensors.pin(read=operator.inputs, write=[operator.output], stream=stream):
                inputs = [
                    tensors[name].view("f4", SHAPE, writable=False) for name in operator.inputs
                ]
                stream.submit(
                    operator.kernel, *inputs, out=tensors[operator.output].view("f4", SHAPE)
                )
                del inputs
            for name in set(operator.inputs) - constants.keys():
                if last_use[name] is operator:
                    del tensors[name]  # its memory is reused only after the operator has run
        result = np.empty(SHAPE, np.float32)
        stream.copy(result, tensors[graph[-1].output])
    tensors.clear()
    return result


def main() -> None:
    random = np.random.default_rng(0)
    names = ["input", *(f"weight {layer}" for layer in range(DEPTH))]
    constants = {name: random.standard_normal(SHAPE, np.float32) / 20 for name in names}
    graph = build_graph()

    with ebbtide.Device("host", budget=6 * TENSOR_BYTES) as device:
        result = execute(device, graph, constants)
        stats = device.stats()

    values = dict(constants)
    for operator in graph:
        values[operator.output] = operator.kernel(*(values[name] for name in operator.inputs))
    np.testing.assert_allclose(result, values[graph[-1].output], atol=1e-5)
    print(f"The result of {len(graph)} operators agrees with NumPy.")
    print(stats)


if __name__ == "__main__":
    main()
