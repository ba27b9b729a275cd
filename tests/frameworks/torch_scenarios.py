"""Programs that run under ebbtide.torch.offload(), and the stand-in that lets them run on the CPU.

The stand-in takes the place of PyTorch's C++ pluggable allocator, and puts CPU tensors in a fake
device's memory. Each has pages of its own, which leave their addresses as soon as their last pin
ends, so any touch outside a pin is a segmentation fault. test_torch.py runs each scenario in
a process of its own.
"""

import copy
import ctypes
import functools
import hashlib
import io
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch._dynamo
from torch import nn
from torch.utils.checkpoint import checkpoint

import ebbtide.torch
from ebbtide._frameworks import registry
from ebbtide._frameworks.torch.mode import PinningMode
from ebbtide._frameworks.torch.runtime import runtime
from ebbtide._planning import planner
from support import MIB
from support.accelerators import Fake

PAGE = 16 * 1024


def scenario(function):
    """Marks a function for test_torch.py to run."""
    return function


def stand_in(kind, driver, framework):
    torch.set_num_threads(1)
    fake = Fake(driver, host_runs_kernels=1, granularity=PAGE, capacity=64 * MIB)
    framework.is_npu = kind == "ascend"
    framework.library.framework_set_page(PAGE, 32 if framework.is_npu else 0)

    def pluggable(allocate, free):
        framework.functions = allocate, free
        return framework

    torch._C._cuda_customAllocator = pluggable
    torch._C._cuda_changeCurrentAllocator = lambda chosen: chosen.plug(*chosen.functions)
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    if kind == "cuda":
        with mock.patch("torch.cuda.is_available"), mock.patch("torch.version.cuda", "13.0"):
            runtime()
    else:
        # torch_npu's Python side is a renamed copy of CUDA's.
        torch.npu = SimpleNamespace(
            is_available=lambda: True,
            current_stream=lambda index: SimpleNamespace(npu_stream=0),
            memory=SimpleNamespace(
                NPUPluggableAllocator=torch.cuda.memory.CUDAPluggableAllocator,
                change_current_allocator=torch.cuda.memory.change_current_allocator,
            ),
        )
        os.environ.pop("TASK_QUEUE_ENABLE", None)
        with pytest.raises(ebbtide.Error, match="TASK_QUEUE_ENABLE=0"):
            ebbtide.torch.install()
        os.environ["TASK_QUEUE_ENABLE"] = "0"

    registry.Device = functools.partial(ebbtide.Device, page_size=PAGE, _strict=True)
    end = PinningMode._end

    def end_at_once(*arguments):
        end(*arguments)
        for entry in registry.devices.opened:
            entry.device.synchronize()

    PinningMode._end = end_at_once
    return fake


def has_device():
    return torch.cuda.is_available() or hasattr(torch, "npu")


def offload(budget="2MiB"):
    return ebbtide.torch.offload(budget, host_cache="1MiB")


def digest(tensors):
    return hashlib.sha256(b"".join(each.detach().cpu().numpy() for each in tensors)).hexdigest()


class Transformer(nn.Module):
    def __init__(self, words=256, width=64, length=32):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.positions = nn.Parameter(torch.randn(length, width) / 50)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        hidden += self.positions[: tokens.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        return self.head(self.layers(hidden, mask, is_causal=True))


def train(budget, device="cpu", width=64, steps=3, after_step=lambda: None, **optimizer_options):
    """Returns the losses and a digest of the weights, and the stats."""
    losses = []
    if device != "cpu":
        os.environ |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "TASK_QUEUE_ENABLE": "0"}
        torch.use_deterministic_algorithms(True)
    with offload(budget):
        torch.manual_seed(0)
        model = Transformer(width=width).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, **optimizer_options)
        tokens = torch.randint(256, (4, 33), device=device)
        for _ in range(steps):
            logits = model(tokens[:, :-1]).view(-1, 256)
            loss = nn.functional.cross_entropy(logits, tokens[:, 1:].reshape(-1))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            after_step()
        stats = ebbtide.torch.stats()
    return (losses, digest(model.parameters())), stats


def evict_everything():
    """Leaves nothing else on the device."""
    return [torch.zeros(MIB // 8) for _ in range(6)]


def touch_outside_a_pin():
    with offload("100%"):
        tensor = torch.ones(100)
        with torch.utils._python_dispatch._disable_current_modes():
            tensor.sum()


@scenario
def a_learned_plan_reads_less():
    planner._PAUSE_PER_PLANNING_SECOND = 0
    read = []
    train("3MiB", steps=5, after_step=lambda: read.append(ebbtide.torch.stats().spill_read_bytes))
    second_step, last_step = read[1] - read[0], read[-1] - read[-2]
    assert registry.devices.opened[0].learner._planner._period > 100
    assert last_step < second_step


@scenario
def undeclared_writes_are_kept():
    with offload():
        norm, batch = nn.BatchNorm1d(PAGE), torch.arange(2.0 * PAGE).view(2, PAGE)
        for _ in range(3):
            evict_everything()
            norm(batch)
        evict_everything()
        assert torch.allclose(norm.running_mean, batch.mean(0) * (1 - 0.9**3))


@scenario
def a_custom_operator_is_trusted_with_nothing():
    library = torch.library.Library("scenario", "DEF")
    library.define("bump(Tensor x) -> ()")
    library.impl("bump", lambda x: (x.add_(1), None)[1], "CPU")
    with offload():
        tensor = torch.zeros(PAGE)
        evict_everything()
        torch.ops.scenario.bump(tensor)
        evict_everything()
        assert tensor.sum().item() == PAGE


@scenario
def outputs_resizes_and_composites_are_covered():
    with offload():
        grid, out = torch.arange(6.0 * PAGE).view(6, PAGE), torch.empty(0)
        torch.add(grid, 1, out=out)
        out.resize_(7, PAGE)
        out.untyped_storage().resize_(8 * 4 * PAGE)
        with torch.inference_mode():
            flat = grid.t().reshape(-1)
        evict_everything()
        assert torch.equal(out[:6] - 1, flat.view(PAGE, 6).t())


@scenario
def sparse_tensors_and_subclasses_are_covered():
    from torch.testing._internal.two_tensor import TwoTensor

    with offload():
        eye, ones = torch.eye(64), torch.ones(64, 2)
        with warnings.catch_warnings(action="ignore"):
            sparse = eye.to_sparse(), eye.to_sparse_csr()
        pair = TwoTensor(eye, eye * 2)
        evict_everything()
        assert all(torch.equal(each @ ones, ones) for each in sparse)
        assert (pair + 1).b.sum().item() == 64 * 66


@scenario
def gradients_with_no_memory_and_recomputation_are_covered():
    with offload():
        weights = torch.full((PAGE,), -2.0, requires_grad=True)
        loss = checkpoint(lambda x: x.sgn() + x.square(), weights, use_reentrant=False).sum()
        evict_everything()
        loss.backward()
        assert weights.grad.sum().item() == -4 * PAGE


@scenario
def printing_converting_and_copying_are_covered():
    with offload():
        values = [torch.arange(4).sum() + step for step in range(2)]
        parameter = nn.Parameter(torch.ones(2))
        evict_everything()
        assert str(values) == "[tensor(6), tensor(7)]"
        assert "tensor([1., 1.]" in repr(parameter)
        assert torch.equal(torch.tensor(values), torch.arange(6, 8))
        assert torch.tensor(values, dtype=torch.float32).sum().item() == 13
        assert f"{copy.deepcopy(values)[1]:03}" == "007"
    assert "__float__" not in vars(torch.Tensor)


@scenario
def a_tensor_whose_address_is_taken_stays():
    with offload():
        addressed, exported = torch.full((MIB // 8,), 3.0), torch.full((MIB // 8,), 4.0)
        address, array = addressed.data_ptr(), np.from_dlpack(exported)
        addressed += 1
        evict_everything()
        assert ctypes.c_float.from_address(address).value == array[-1] == 4
        with pytest.raises(ebbtide.OutOfMemory, match="1 MiB because raw addresses were taken"):
            torch.empty(3 * MIB // 8)


@scenario
def a_hidden_workspace_stays():
    with offload():
        workspace = registry.devices.open(0).allocator.allocate(PAGE, 0)
        ctypes.memset(workspace, 5, PAGE)
        evict_everything()
        assert ctypes.string_at(workspace, PAGE) == b"\5" * PAGE


@scenario
def list_operators_go_a_few_members_at_a_time():
    with offload():
        members = [torch.full((MIB // 16,), float(value)) for value in range(24)]
        torch._foreach_add_(members, list(range(24)))
        torch._foreach_addcmul_(members, members, members, torch.zeros(24))
        assert [each.item() for each in torch._foreach_max(members)] == list(range(0, 48, 2))
        assert torch._foreach_pow(2.0, members)[5][0].item() == 1024


@scenario
def new_threads_are_covered():
    def work(tensor):
        for _ in range(10):
            tensor += 1
        return tensor.sum().item()

    with offload(), ThreadPoolExecutor(3) as pool:
        tensors = [torch.zeros(MIB // 16) for _ in range(12)]
        assert list(pool.map(work, tensors)) == [10 * MIB // 16] * 12


@scenario
def out_of_memory_is_pytorchs_error_and_ebbtides():
    with offload():
        halves = [torch.ones(MIB // 5) for _ in range(3)]
        with pytest.raises(torch.cuda.OutOfMemoryError, match=r"The operator was aten\.add"):
            halves[0] + halves[1]
        with pytest.raises(ebbtide.OutOfMemory, match=r"CUDA out of memory.*aten\.cat"):
            torch.cat(halves)
        assert halves[2].sum().item() == MIB // 5
        assert ebbtide.torch.stats().pinned_bytes == 0


@scenario
def what_cannot_be_covered_is_refused():
    torch._C._cuda_jiterator_compile_and_launch_kernel = print
    with offload():
        tensor = torch.ones(4)
        with pytest.raises(ebbtide.Error, match="kernels use memory"):
            torch._C._cuda_jiterator_compile_and_launch_kernel(tensor)
        with pytest.raises(ebbtide.Error, match="collective"):
            torch.ops._c10d_functional.all_reduce(tensor, "sum", "0")
        with pytest.raises(ebbtide.Error, match=r"torch\.compile"):
            torch.compile(lambda x: x + 1, backend="eager")(tensor)
        with torch.compiler.set_stance("force_eager"):
            assert torch.compile(lambda x: x + 1)(tensor).sum().item() == 8
        with pytest.raises(ebbtide.Error, match="graphs"):
            torch.cuda.CUDAGraph.capture_begin(None)
        with pytest.raises(ebbtide.Error, match="nested"), offload():
            pass
        assert tensor.sum().item() == 4


@scenario
def tensors_come_back_after_a_block_and_leave_in_the_next():
    ebbtide.torch.install()
    before = [torch.full((MIB // 8,), float(value)) for value in range(8)]
    for round_ in range(1, 3):
        with pytest.raises(KeyError), ebbtide.torch.offload("2MiB"):  # noqa: PT012
            assert ebbtide.torch.stats().resident_bytes <= 2 * MIB
            for tensor in before:
                tensor += 1
            raise KeyError
        assert [tensor.numpy()[-1] for tensor in before] == list(range(round_, round_ + 8))
    saved = io.BytesIO()
    torch.save(before, saved)
    assert saved.tell() > 4 * MIB


@scenario
def tensors_that_do_not_fit_stay_covered_after_the_block():
    ebbtide.torch.install("4MiB")
    with pytest.warns(RuntimeWarning, match="goes on offloading"), offload():
        tensors = [torch.full((MIB // 4,), float(value)) for value in range(8)]
    assert [tensor[-1].item() for tensor in tensors] == list(range(8))
    del tensors[1:]
    with offload():
        pass
    assert tensors[0].numpy()[-1] == 0


@scenario
def bad_arguments_are_refused_before_anything_changes():
    for budget, error in ("lots", ValueError), (0, ValueError), (1.5, TypeError), (None, TypeError):
        with pytest.raises(error, match="budget"), offload(budget):
            pass
    with pytest.raises(ValueError, match="host_cache"), ebbtide.torch.offload(MIB, host_cache=-1):
        pass
    too_late = RuntimeError("Can't swap an already initialized allocator")
    with (
        mock.patch("torch._C._cuda_changeCurrentAllocator", side_effect=too_late),
        pytest.raises(ebbtide.Error, match="before anything uses the device"),
    ):
        ebbtide.torch.install()
    with offload(100):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="the budget can be from 16,384"):
                torch.ones(3)
    with offload():
        assert torch.ones(3).sum().item() == 3
