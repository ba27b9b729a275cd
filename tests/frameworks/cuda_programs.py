"""Programs for a real NVIDIA GPU. Each prints what it computed: `cuda_programs.py NAME [WAY]`.

WAY is `stock`, `install` (ebbtide is the allocator) or `offload` (within BUDGET). Without one, all
run side by side, and must agree.
"""

import contextlib
import hashlib
import importlib.util
import io
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import torch
from torch import nn

import ebbtide.cupy
import ebbtide.torch

MIB = 1 << 20
BUDGET = 384 * MIB
SLOW_CYCLES = 20_000_000  # about 10 ms, so that the host runs ahead of the stream
# Little enough for most programs to reach the disk too.
HOST_CACHES = {"hugging_face_model": 8 * BUDGET}
NEEDED_MODULES = {
    "hugging_face_model": ("transformers", "accelerate"),
    "triton_kernel": ("triton",),
    "cupy_arrays": ("cupy",),
}
SKIPPED_STATUS = 77


class CannotRunHere(Exception):
    pass


def digest(tensors):
    contents = hashlib.sha256()
    for tensor in tensors:
        contents.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return contents.hexdigest()


def fill_budget():
    """Returns enough tensors to push all others off the device."""
    return [torch.full((8 * MIB,), float(value), device="cuda") for value in range(16)]


def train(model, loss_of, optimizer=torch.optim.AdamW, **options):
    model.cuda()
    optimizer = optimizer(model.parameters(), 1e-3, **options)
    for _ in range(3):
        loss_of(model).backward()
        fill_budget()
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return digest(model.state_dict().values())


def hugging_face_model():
    """The weights alone are larger than BUDGET."""
    import hugging_face

    with tempfile.TemporaryDirectory() as directory:
        hugging_face.save_a_new_model(directory, width=1024, layers=8)
        # Over several devices, each way would be given another layout.
        device_map = "auto" if torch.cuda.device_count() == 1 else "cuda"
        return hugging_face.load_train_generate_and_save(directory, device_map)


def transformer_in_bfloat16():
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    batch = torch.randn(4, 256, 1024, device="cuda")

    def loss_of(model):
        with torch.autocast("cuda", torch.bfloat16):
            return model(batch).square().mean()

    return train(nn.TransformerEncoder(layer, 4), loss_of, fused=True)


def convolutions():
    blocks = [(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(True))] * 6
    batch = torch.randn(16, 64, 64, 64, device="cuda")
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    return train(model, lambda model: model(batch).square().mean(), torch.optim.SGD, momentum=0.9)


def recurrent_network():
    """cuDNN keeps its dropout state between calls, and the weights are views of one storage."""
    batch = torch.randn(32, 16, 512, device="cuda")
    return train(nn.LSTM(512, 512, 3, dropout=0.2), lambda model: model(batch)[0].square().mean())


def libraries():
    matrix = torch.randn(1024, 1024, device="cuda")
    results = []
    for function in (
        torch.fft.rfft2,
        torch.linalg.inv,
        lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(1024, device="cuda")),
        lambda x: torch.linalg.qr(x)[1],
        lambda x: x.view(-1).sort()[0],
        lambda x: (x > 2).nonzero(),
        lambda x: (x * (x > 3)).to_sparse().to_dense(),
    ) * 2:
        fill_budget()
        results.append(function(matrix))
    return digest(results)


def side_streams():
    side, results = torch.cuda.Stream(), []
    for value in range(24):
        source = torch.full((8 * MIB,), float(value), device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(SLOW_CYCLES)
            results.append(source * 2)
        source.record_stream(side)
        del source
        torch.full((8 * MIB,), -1.0, device="cuda")  # would take its place if it were free
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert [(each.min().item(), each.max().item()) for each in results] == [
        (2 * value, 2 * value) for value in range(24)
    ]
    return digest(results)


def threads():
    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensors = [torch.full((4 * MIB,), value, device="cuda") for _ in range(6)]
            for _ in range(5):
                for tensor in tensors:
                    tensor += value
            return digest(tensors)

    torch.cuda.init()
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, range(4)))


def host_copies():
    rows = torch.arange(24.0 * MIB).view(24, MIB)
    dataset = torch.utils.data.TensorDataset(rows)
    loader = torch.utils.data.DataLoader(dataset, 2, num_workers=2, pin_memory=True)
    on_device = [batch.to("cuda", non_blocking=True) for (batch,) in loader]
    fill_budget()
    saved = io.BytesIO()
    torch.save(on_device, saved)
    saved.seek(0)
    loaded = torch.load(saved)
    fill_budget()
    assert torch.equal(torch.cat([each.cpu() for each in loaded]), rows)
    return digest(loaded), str(loaded[-1]), loaded[0][0, :3].tolist()


def triton_kernel():
    import triton

    global tl
    import triton.language as tl

    @triton.jit
    def double(pointer):
        places = pointer + tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(places, tl.load(places) * 2)

    tensor = torch.randn(MIB, device="cuda")
    for _ in range(2):
        fill_budget()
        double[(1024,)](tensor)
    fill_budget()
    return digest([tensor])


def two_devices():
    if torch.cuda.device_count() < 2 or not torch.cuda.can_device_access_peer(0, 1):
        raise CannotRunHere("it needs two GPUs that are peers")
    copies = [each.to("cuda:1") + 1 for each in fill_budget()]
    return digest(each.to("cuda:0", torch.float64) for each in copies)


def running_out():
    kept = torch.arange(MIB, device="cuda")
    try:
        torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
    except torch.cuda.OutOfMemoryError as error:
        return "CUDA out of memory" in str(error), digest([kept, *fill_budget()])
    return None


def large_host_arrays():
    """For `ebbtide run`: the driver copies from and to pageable memory that is on the disk."""
    arrays = [torch.arange(start, start + 16 * MIB, dtype=torch.int32) for start in range(48)]
    for array in arrays:
        array.copy_(array.cuda() * 3)
    pinned = [array.pin_memory() for array in arrays[:2]]
    runtime, registered = torch.cuda.cudart(), arrays[2]
    torch.cuda.check_error(runtime.cudaHostRegister(registered.data_ptr(), registered.nbytes, 0))
    before = digest(arrays)
    for array in *pinned, registered:
        array.copy_(array.to("cuda", non_blocking=True) + 1, non_blocking=True)
    torch.cuda.synchronize()
    torch.cuda.check_error(runtime.cudaHostUnregister(registered.data_ptr()))
    return before, convolutions(), libraries(), digest([*arrays, *pinned])


def cupy_arrays():
    import cupy

    results = []
    for seed in range(40):
        with cupy.cuda.Stream(non_blocking=True) if seed % 2 else contextlib.nullcontext():
            matrix = cupy.asarray(np.random.default_rng(seed).random((512, 512)))
            results.append(cupy.sort(cupy.fft.fft2(matrix @ matrix).real).get())
    try:
        cupy.empty(1 << 40, np.uint8)
    except MemoryError:
        return hashlib.sha256(np.stack(results)).hexdigest(), cupy.empty(0).size
    return None


def result_of(name, way):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    plugin = ebbtide.cupy if name.startswith("cupy") else ebbtide.torch
    with contextlib.ExitStack() as stack:
        if way == "install":
            plugin.install()
        elif way == "offload":
            stack.enter_context(plugin.offload(BUDGET, host_cache=HOST_CACHES.get(name, BUDGET)))
        result = globals()[name]()
        if way != "stock":
            stats = plugin.stats()
            assert stats.peak_used_bytes > 0
            assert way == "install" or stats.peak_resident_bytes <= BUDGET < stats.peak_used_bytes
    return repr(result)


def compare(name):
    """Returns the exit status. This process never touches the device, so its forks can."""
    for module in NEEDED_MODULES.get(name, ()):
        if importlib.util.find_spec(module) is None:
            raise CannotRunHere(f"it needs {module}")
    ways = ["stock", "install"] if name.startswith("cupy") else ["stock", "install", "offload"]
    results = {}
    with contextlib.ExitStack() as stack:
        pools = [ProcessPoolExecutor(1, multiprocessing.get_context("fork")) for _ in ways]
        futures = {
            way: stack.enter_context(pool).submit(result_of, name, way)
            for way, pool in zip(ways, pools, strict=True)
        }
        for way, future in futures.items():
            if isinstance(error := future.exception(), CannotRunHere):
                raise error
            if error is None:
                results[way] = future.result()
                print(f"- {way}: {results[way]}", flush=True)
            else:
                print(
                    f"- {way} failed:\n```", *traceback.format_exception(error), "```", flush=True
                )
    return 0 if len(results) == len(ways) and len(set(results.values())) == 1 else 1


def main(name, way=None):
    if way is not None:
        return print(result_of(name, way))
    try:
        return compare(name)
    except CannotRunHere as reason:
        print(reason)
        return SKIPPED_STATUS


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
