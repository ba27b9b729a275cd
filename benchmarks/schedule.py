"""Trains a network in a quarter of its peak: with a schedule, with pins alone, and beside Belady.

python benchmarks/schedule.py [even] [ragged] [homes] [--streams 0 1 3] [--budget 96MiB] [--quick]

For a slow disk, run it under benchmarks/throttled 250.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # a stream is one thread

import numpy as np

import ebbtide
from ebbtide._base.sizes import MIB, parse_size

WARM_UP = 2


@dataclass(frozen=True)
class Operator:
    kernel: Callable[..., object]  # takes the arrays that it reads, then those that it writes
    read: tuple[str, ...]
    write: tuple[str, ...]
    lane: int = 0  # its stream, if there are three


def forward(x, weight, bias, y):
    np.matmul(x, weight, out=y)
    np.tanh(np.add(y, bias, out=y), out=y)


def through_tanh(y, _, gradient):
    for rows in range(0, len(y), 64):
        gradient[rows : rows + 64] *= 1 - y[rows : rows + 64] ** 2


def weight_gradients(x, gradient, of_weight, of_bias):
    np.matmul(x.T, gradient, out=of_weight)
    gradient.sum(0, out=of_bias)


def update(gradient, _, __, momentum, weight):
    momentum *= 0.9
    momentum += gradient
    weight -= 1e-6 * momentum


class Graph:
    """One iteration of a multilayer perceptron's training, with momentum."""

    def __init__(self, widths: list[int], batch: int, *, has_homes: bool) -> None:
        self.shapes = shapes = {"x0": (batch, widths[0])}
        self.operators = operators = []
        layers = range(1, len(widths))
        for n in layers:
            shapes |= dict.fromkeys([f"x{n}", f"dx{n}"], (batch, widths[n]))
            shapes |= dict.fromkeys([f"w{n}", f"mw{n}", f"dw{n}"], (widths[n - 1], widths[n]))
            shapes |= dict.fromkeys([f"b{n}", f"mb{n}", f"db{n}"], (widths[n],))
            operators.append(Operator(forward, (f"x{n - 1}", f"w{n}", f"b{n}"), (f"x{n}",)))
        operators.append(Operator(np.positive, (f"x{layers[-1]}",), (f"dx{layers[-1]}",)))
        for n in reversed(layers):
            dx = f"dx{n}"
            operators.append(Operator(through_tanh, (f"x{n}", dx), (dx,)))
            operators.append(Operator(weight_gradients, (f"x{n - 1}", dx), (f"dw{n}", f"db{n}"), 1))
            if n > 1:
                kernel = lambda gradient, weight, out: np.matmul(gradient, weight.T, out=out)  # noqa: E731
                operators.append(Operator(kernel, (dx, f"w{n}"), (f"dx{n - 1}",)))
            for name in f"w{n}", f"b{n}":
                state = f"m{name}", name
                operators.append(Operator(update, (f"d{name}", *state), state, 2))
        self.sizes = {key: 4 * math.prod(shape) for key, shape in shapes.items()}
        self.long_lived = [key for key in shapes if key == "x0" or key[0] in "wbm"]
        self.homes = [key for key in self.long_lived if has_homes and key[0] == "w"]
        self.last_uses = {key: each for each in operators for key in each.read + each.write}
        steps = [ebbtide.Step(read=each.read, write=each.write) for each in operators]
        self.schedule = ebbtide.Schedule(self.sizes, steps)

    def replace_kernels_with_sleeps(self, seconds: float) -> None:
        """As on an accelerator, the work takes no processor time. The longest takes `seconds`."""
        for index, operator in enumerate(self.operators):
            is_product = operator.kernel not in (np.positive, through_tanh, update)
            pause = seconds if is_product else seconds / 16
            kernel = lambda *_, pause=pause: time.sleep(pause)  # noqa: E731
            self.operators[index] = dataclasses.replace(operator, kernel=kernel)
        self.last_uses = {key: each for each in self.operators for key in each.read + each.write}

    def initial(self, key: str) -> np.ndarray:
        random = np.random.default_rng(list(key.encode()))
        return random.standard_normal(self.shapes[key], np.float32) / 32

    def launch(self, operator: Operator, buffers, stream: ebbtide.Stream | None) -> None:
        arrays = [
            buffers[key].view("f4", self.shapes[key], writable=writable)
            for keys, writable in ((operator.read, False), (operator.write, True))
            for key in keys
        ]
        if stream is None:
            operator.kernel(*arrays)
        else:
            stream.submit(operator.kernel, *arrays)


def belady(graph: Graph, budget: int, iterations: int) -> tuple[float, float]:
    """Bytes read and written in an iteration by a pager that evicts the byte needed last.

    It needs each step's tensors in memory together, as pins do. Homes cost no disk traffic.
    """
    steps = len(graph.operators)
    uses = collections.defaultdict(list)
    for index, operator in enumerate(graph.operators):
        for key in operator.read + operator.write:
            uses[key].append(index)
    resident: dict[str, int] = dict.fromkeys(graph.long_lived, 0)
    dirty = dict(resident)
    for now in range((WARM_UP + iterations) * steps):
        if now in (0, WARM_UP * steps):
            read = written = 0
        operator = graph.operators[now % steps]
        keys = dict.fromkeys(operator.read + operator.write)
        for key in keys:
            size = graph.sizes[key]
            read += 0 if key in graph.homes else size - resident.get(key, size)
            resident[key] = size
            if key in operator.write:
                dirty[key] = size
        excess = sum(resident.values()) - budget
        waits = {key: min((use - now) % steps for use in uses[key]) for key in resident}
        for key in sorted(resident, key=waits.get, reverse=True):
            evicted = max(min(resident[key], excess), 0)
            excess -= evicted
            resident[key] -= evicted
            written += 0 if key in graph.homes else max(dirty[key] - resident[key], 0)
            dirty[key] = min(dirty[key], resident[key])
        for key in keys:
            if key not in graph.long_lived and graph.last_uses[key] is operator:
                del resident[key]
    return read / iterations, written / iterations


def iterate_with_pins(graph: Graph, device: ebbtide.Device, buffers, streams) -> None:
    """What a runtime does with no schedule. It orders its streams as a replay would."""
    events: dict[str, list[tuple[ebbtide.Event, bool]]] = {}
    for operator, stream in zip(graph.operators, streams, strict=True):
        keys = dict.fromkeys(operator.read + operator.write)
        for key in keys:
            if key not in buffers:
                buffers.allocate(key, graph.sizes[key], stream=stream)
            for event, wrote in events.get(key, ()):
                if wrote or key in operator.write:
                    stream.wait(event)
        with buffers.pin(read=operator.read, write=operator.write, stream=stream):
            graph.launch(operator, buffers, stream)
        for key in keys:
            if len(set(streams)) > 1:
                events.setdefault(key, []).append((stream.record(), key in operator.write))
            if key not in graph.long_lived and graph.last_uses[key] is operator:
                del buffers[key]


@dataclass(frozen=True)
class Result:
    read: float
    written: float
    seconds: float
    digest: str


def train(graph: Graph, options: argparse.Namespace, lanes: int, *, scheduled: bool) -> Result:
    with contextlib.ExitStack() as stack:
        device = ebbtide.Device(
            budget=options.budget, page_size=options.page_size, spill_dir=options.spill_dir
        )
        stack.enter_context(device)
        queues = [device.stream() for _ in range(lanes)] or [None]
        streams = [queues[operator.lane % len(queues)] for operator in graph.operators]
        homes = {key: graph.initial(key) for key in graph.homes}
        if scheduled:
            buffers = stack.enter_context(ebbtide.Replay(device, graph.schedule, homes=homes))
            iterate = functools.partial(
                buffers.run,
                lambda index: graph.launch(graph.operators[index], buffers, streams[index]),
                stream=streams if lanes > 1 else queues[0],
            )
        else:
            buffers = ebbtide.BufferMap[str](device)
            for key in graph.long_lived:
                if key in homes:
                    buffers.adopt(key, homes[key])
                else:
                    buffers.allocate(key, graph.sizes[key], persistent=True)
            iterate = functools.partial(iterate_with_pins, graph, device, buffers, streams)
        for key in graph.long_lived:
            if key not in homes:
                buffers[key].view("f4", graph.shapes[key])[:] = graph.initial(key)

        seconds = []
        for iteration in range(WARM_UP + options.iterations):
            if iteration == WARM_UP:
                before = device.stats()
            started = time.perf_counter()
            iterate()
            device.synchronize()
            seconds.append(time.perf_counter() - started)
        after, digest = device.stats(), hashlib.sha256()
        for key in graph.long_lived:
            digest.update(buffers[key].view(writable=False).data)
    return Result(
        (after.spill_read_bytes - before.spill_read_bytes) / options.iterations,
        (after.spill_written_bytes - before.spill_written_bytes) / options.iterations,
        statistics.median(seconds[WARM_UP:]),
        digest.hexdigest(),
    )


def measure(name: str, options: argparse.Namespace) -> None:
    shrink = 4 if options.quick else 1
    widths = [700, 1500, 350, 1300, 1100, 1200] * 4 + [900] if name == "ragged" else [1024] * 25
    graph = Graph([each // shrink for each in widths], 2048 // shrink, has_homes=name == "homes")
    if options.sleep is not None:
        graph.replace_kernels_with_sleeps(options.sleep)
    least = belady(graph, options.budget, options.iterations)
    print(
        f"{name}: a peak of {graph.schedule.peak(64) / MIB:.0f} MiB in "
        f"{options.budget / MIB:.0f}. Belady reads {least[0] / MIB:.0f} MiB an iteration, and "
        f"writes {least[1] / MIB:.0f}."
    )
    print(f"{'streams':>8} {'':>11} {'read':>6} {'written':>8} {'of Belady':>10} {'seconds':>8}")
    digests = set()
    for lanes in options.streams:
        for way in options.ways:
            result = train(graph, options, lanes, scheduled=way == "schedule")
            digests.add(result.digest)
            ratio = (result.read + result.written) / sum(least) if sum(least) else math.nan
            print(
                f"{lanes:>8} {way:>11} {result.read / MIB:>6.0f} {result.written / MIB:>8.0f} "
                f"{ratio:>10.2f} {result.seconds:>8.2f}",
                flush=True,
            )
    if len(digests) != 1:
        raise SystemExit("the runs ended with different weights")


def main() -> None:
    graphs, ways = ["even", "ragged", "homes"], ["pins", "schedule"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("graphs", nargs="*", help=f"of {', '.join(graphs)}; all by default")
    parser.add_argument("--streams", type=int, nargs="+", choices=range(4), default=[0, 1, 3])
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    parser.add_argument("--budget", type=lambda text: parse_size(text, whole=0))
    parser.add_argument("--page-size")
    parser.add_argument("--sleep", type=float, help="sleep this long for each matrix product")
    parser.add_argument("--iterations", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="a sixteenth of each size")
    parser.add_argument("--spill-dir")
    options = parser.parse_args()
    if options.iterations < 1 or not set(options.graphs) <= set(graphs):
        parser.error(f"give one iteration or more, and graphs among {', '.join(graphs)}")
    options.budget = options.budget or (6 if options.quick else 96) * MIB
    for name in options.graphs or graphs:
        measure(name, options)
        print()


if __name__ == "__main__":
    main()
