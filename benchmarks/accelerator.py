"""Times ebbtide on a real accelerator, beside PyTorch's caching allocator and save_on_cpu.

    python benchmarks/accelerator.py [--rounds N] [--layers N] [--width N] [--batch N] [--bfloat16]

Each way of training runs in a process of its own, and its row is printed at once. Without a device
it says why, and ends.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

import ebbtide.torch
from ebbtide._frameworks.registry import devices

MIB = 1 << 20
WARM_STEPS, TIMED_STEPS = 4, 5


@dataclass(frozen=True)
class Way:
    name: str
    uses_ebbtide: bool = True
    part_of_peak: int | None = None  # the budget is the peak over this
    page_size: int | None = None
    aim: float | None = None  # as a part of the caching allocator's speed


@dataclass(frozen=True)
class Result:
    seconds: float  # for a step
    taken_bytes: int  # the most that was taken from the driver
    needed_bytes: int  # the most that was in tensors
    page_size: int | None
    last_loss: float


STOCK = Way("caching allocator", uses_ebbtide=False)
SAVE_ON_CPU = Way("save_on_cpu", uses_ebbtide=False)
INSTALLED = Way("install()", aim=1.0)
WAYS = (
    STOCK,
    INSTALLED,
    Way("offload(), half the peak", part_of_peak=2, aim=0.9),
    Way("offload(), a third of the peak", part_of_peak=3),
    SAVE_ON_CPU,
)


def apart(function, *arguments):
    """This process never touches the device, so its forks can."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def find_device():
    """PyTorch's name for it."""
    reasons = []
    for name, torch_name in ("cuda:0", "cuda"), ("ascend:0", "npu"):
        try:
            ebbtide.Device(name).close()
        except ebbtide.Error as error:
            reasons.append(str(error))
        else:
            return torch_name
    raise ebbtide.Error("; ".join(reasons))


def train(way, device, options, peak):
    block = step_block = contextlib.nullcontext
    if way == SAVE_ON_CPU:
        step_block = functools.partial(torch.autograd.graph.save_on_cpu, pin_memory=True)
    elif way == INSTALLED:
        ebbtide.torch.install()
    elif way.uses_ebbtide:
        sizes = {"host_cache": peak, "page_size": way.page_size}
        block = functools.partial(ebbtide.torch.offload, peak // way.part_of_peak, **sizes)
    with block():
        torch.manual_seed(0)
        width = options.width
        layer = torch.nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, options.layers, enable_nested_tensor=False)
        optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-4)
        batch, target = torch.randn(2, options.batch, options.length, width).to(device)
        seconds = []
        for _ in range(WARM_STEPS + TIMED_STEPS):
            start = time.perf_counter()
            with step_block(), torch.autocast(batch.device.type, torch.bfloat16, options.bfloat16):
                loss = torch.nn.functional.mse_loss(model(batch), target)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            last_loss = loss.item()  # which waits for the step
            seconds.append(time.perf_counter() - start)
        module = getattr(torch, device)
        taken, page_size = module.max_memory_reserved(), None
        if way.uses_ebbtide:
            taken = ebbtide.torch.stats().peak_resident_bytes
            page_size = devices.opened[0].device.page_size
        median = statistics.median(seconds[WARM_STEPS:])
        return Result(median, taken, module.max_memory_allocated(), page_size, last_loss)


def row(way, result, stock):
    speed = stock.seconds / result.seconds
    aim = "" if way.aim is None else f"{way.aim}: {'met' if speed >= way.aim else 'missed'}"
    page = "" if result.page_size is None else f"{result.page_size / MIB:g} MiB"
    return (
        f"| {way.name} | {page} | {result.seconds:.3f} | {speed:.2f} | {aim} "
        f"| {result.taken_bytes // MIB:,} | {result.last_loss:.6f} |"
    )


def compare(ways, device, options):
    """Returns whether every way ran. One that fails does not keep the others from it."""
    results = {}
    for way in ways:
        peak = results[INSTALLED].needed_bytes if way.part_of_peak else None
        try:
            results[way] = apart(train, way, device, options, peak)
        except Exception as error:
            if way in (STOCK, INSTALLED):
                raise
            print(f"| {way.name} | | failed: {error!r} |", flush=True)
        else:
            print(row(way, results[way], results[STOCK]), flush=True)
    return len(results) == len(ways)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"rounds": 3, "layers": 12, "width": 1024, "batch": 16, "length": 512}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--bfloat16", action="store_true", help="train under autocast")
    parser.add_argument(
        "--pages", type=int, nargs="+", default=[], metavar="KIB", help="more page sizes to try"
    )
    options = parser.parse_args()
    if min(getattr(options, name) for name in sizes) < 1 or options.width % 64:
        parser.error("the numbers must be positive, and the width a multiple of 64")
    return options


def main():
    options = parse_options()
    os.environ["TASK_QUEUE_ENABLE"] = "0"
    try:
        device = apart(find_device)
    except ebbtide.Error as error:
        print(f"skipped, for want of an accelerator: {error}")
        return 0
    half = WAYS[2].name
    ways = [*WAYS, *(Way(half, part_of_peak=2, page_size=kib << 10) for kib in options.pages)]
    print("| Way | Page | Seconds a step | Speed | Aim | Peak, MiB | Last loss |")
    print("|---|--:|--:|--:|---|--:|--:|", flush=True)
    failures = sum(not compare(ways, device, options) for _ in range(options.rounds))
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
