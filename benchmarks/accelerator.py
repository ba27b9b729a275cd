"""Times ebbtide on a real accelerator, beside PyTorch's caching allocator and save_on_cpu.

    python benchmarks/accelerator.py [--rounds N] [--layers N] [--width N]

Each way of training runs in a process of its own, in alternating rounds. Without a device it says
why, and ends.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import ebbtide

MIB = 1 << 20
WAYS = ("caching allocator", "save_on_cpu", "ebbtide.torch.install", "ebbtide.torch.offload")
WARM_STEPS, TIMED_STEPS = 4, 5


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def find_device():
    """ebbtide's name for it and PyTorch's."""
    reasons = []
    for name, torch_name in ("cuda:0", "cuda"), ("ascend:0", "npu"):
        try:
            ebbtide.Device(name).close()
        except ebbtide.Error as error:
            reasons.append(str(error))
        else:
            return name, torch_name
    raise ebbtide.Error("; ".join(reasons))


def paging_rate(name, page_size, size=1024 * MIB):
    """Bytes a second, to the host cache and back, with the cost of mapping."""
    with ebbtide.Device(name, budget=2 * size, host_cache=2 * size, page_size=page_size) as device:
        buffer, seconds = device.allocate(size), []
        device.pin(write=[buffer]).release()
        for _ in range(5):
            start = time.perf_counter()
            buffer.offload()
            device.pin(write=[buffer]).release()
            seconds.append(time.perf_counter() - start)
    return 2 * size / statistics.median(seconds)


def train(way, device, layers, width, peak):
    """Returns seconds a step, the most device memory taken from the driver, and the last loss."""
    import torch

    import ebbtide.torch

    block = step_block = contextlib.nullcontext
    if way == "save_on_cpu":
        step_block = lambda: torch.autograd.graph.save_on_cpu(pin_memory=True)  # noqa: E731
    elif way == "ebbtide.torch.install":
        ebbtide.torch.install()
    elif way == "ebbtide.torch.offload":
        block = lambda: ebbtide.torch.offload(peak // 3, host_cache=peak)  # noqa: E731
    with block():
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, layers).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        batch, target = torch.randn(2, 8, 512, width).to(device)
        seconds = []
        for _ in range(WARM_STEPS + TIMED_STEPS):
            start = time.perf_counter()
            with step_block():
                loss = torch.nn.functional.mse_loss(model(batch), target)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            last_loss = loss.item()  # which waits for the step
            seconds.append(time.perf_counter() - start)
        if way.startswith("ebbtide"):
            taken = ebbtide.torch.stats().peak_resident_bytes
        else:
            taken = getattr(torch, device).max_memory_reserved()
    return statistics.median(seconds[WARM_STEPS:]), taken, last_loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=1024)
    options = parser.parse_args()
    if options.rounds < 1 or options.layers < 1 or options.width < 64 or options.width % 64:
        parser.error("rounds and layers must be positive, and the width a multiple of 64")
    os.environ["TASK_QUEUE_ENABLE"] = "0"
    try:
        name, device = apart(find_device)
    except ebbtide.Error as error:
        print(f"skipped, for want of an accelerator: {error}")
        return

    print("| Page size | Offload and reload, GB/s |\n|--:|--:|")
    for page_mib in 2, 8, 32:
        print(f"| {page_mib} MiB | {apart(paging_rate, name, page_mib * MIB) / 1e9:.1f} |")

    runs = {way: [] for way in WAYS}
    for _ in range(options.rounds):
        for way in WAYS:
            peak = runs[WAYS[0]][0][1] if way != WAYS[0] else None
            runs[way].append(apart(train, way, device, options.layers, options.width, peak))
    print("\n| Way | Seconds a step | Ratio | Peak, MiB | Last loss |\n|---|--:|--:|--:|--:|")
    for way, results in runs.items():
        seconds, taken, losses = zip(*results, strict=True)
        ratios = [ours / stock[0] for ours, stock in zip(seconds, runs[WAYS[0]], strict=True)]
        print(
            f"| {way} | {statistics.median(seconds):.3f} | {statistics.median(ratios):.2f} "
            f"| {max(taken) // MIB:,} | {losses[-1]:.6f} |"
        )


if __name__ == "__main__":
    main()
