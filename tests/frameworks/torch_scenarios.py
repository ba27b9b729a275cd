"""Programs that run under ebbtide.torch, on the stand-in for a device.

Any touch outside a pin is a segmentation fault there. test_torch.py runs each scenario in a process
of its own.
"""

import copy
import ctypes
import hashlib
import io
import os
import re
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch._dynamo
from torch import nn
from torch.utils.checkpoint import checkpoint

import ebbtide.torch
from ebbtide._frameworks import registry
from ebbtide._planning import planner
from support import GIB, MIB, torch_stand_in
from support.accelerators import FAKES, compiled

PAGE = 16 * 1024
fake = None  # the driver, if it is one


def scenario(function):
    """Marks a function for test_torch.py to run."""
    return function


def stand_in(kind, driver, framework):
    global fake
    fake = torch_stand_in.stand_in(kind, driver, framework, page=PAGE, capacity=64 * MIB)


def has_device():
    return torch.cuda.is_available() or hasattr(torch, "npu")


def offload(budget="2MiB"):
    return ebbtide.torch.offload(budget, host_cache="1MiB", page_size=fake and PAGE)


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
def tensors_made_from_data_can_leave_before_their_first_use():
    with offload():
        tensors = [torch.tensor(np.full(MIB // 16, value)) for value in range(8)]
        assert [tensor[-1].item() for tensor in tensors] == list(range(8))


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
    with pytest.raises(ValueError, match="page_size"), ebbtide.torch.offload(MIB, page_size=3000):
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


@scenario
def a_hugging_face_model_larger_than_the_budget_loads_trains_generates_and_saves():
    import hugging_face

    torch_stand_in.accept_cuda_as_a_device()
    with tempfile.TemporaryDirectory() as directory:
        hugging_face.save_a_new_model(directory, width=128, layers=2)
        size = os.path.getsize(f"{directory}/model.safetensors")
        expected = hugging_face.load_train_generate_and_save(directory, "cuda")
        with ebbtide.torch.offload(size * 9 // 10, host_cache=2 * size):
            assert hugging_face.load_train_generate_and_save(directory, "auto") == expected
            assert ebbtide.torch.stats().peak_resident_bytes < size
        ebbtide.torch.install()
        assert hugging_face.load_train_generate_and_save(directory, "cuda") == expected


@scenario
def pytorchs_statistics_are_answered():
    ebbtide.torch.install("8MiB")
    assert torch.cuda.memory_reserved() == fake["objects"] == 0
    kept = torch.ones(MIB // 4)
    torch.ones(MIB // 2)
    assert torch.cuda.memory_allocated() == kept.nbytes
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_reserved(0) == 3 * MIB
    assert re.search(r"Allocated memory +\| +1024 KiB \| +3072 KiB", torch.cuda.memory_summary())
    assert torch.cuda.mem_get_info()[0] == torch.cuda.memory.mem_get_info("cuda:0")[0] == 5 * MIB
    torch.cuda.empty_cache()
    torch.cuda.reset_accumulated_memory_stats()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_reserved() == MIB
    with mock.patch("torch._C._accelerator_isAllocatorInitialized"):
        assert torch.accelerator.memory_allocated(0) == MIB
    fake["capacity"] = 2 * MIB  # another process has taken the rest
    assert torch.cuda.mem_get_info(0)[0] == MIB


@scenario
def in_a_block_the_host_cache_counts_as_free_memory():
    with offload():
        assert torch.cuda.mem_get_info()[0] == 3 * MIB
        tensors = evict_everything() + evict_everything()
        assert torch.cuda.mem_get_info()[0] == 0
        assert torch.cuda.memory_reserved() >= torch.cuda.memory_allocated() == 6 * MIB
        del tensors


def torch_npu_configures_the_driver_and_gets_statistics():
    ebbtide.torch.install("8MiB")
    assert ebbtide.torch.stats().used_bytes == 0
    assert fake["configured"]
    kept = torch.ones(MIB // 4 - 8)
    figures = sys.modules["torch_npu"]._C._npu_memoryStats(0)
    assert figures["allocated_bytes"]["all"]["current"] == kept.nbytes + 32
    assert torch.npu.mem_get_info()[0] == 7 * MIB


@scenario
def cudnn_can_retry_with_a_smaller_workspace():
    home = Path(torch.__file__).parent
    flags = "-shared", "-fPIC", "-isystem", home / "include"
    cudnn = compiled("libcudnn.so", *flags, FAKES / "cudnn.cpp", home / "lib/libc10.so")
    allocate = ctypes.CDLL(registry.ENTRY_POINTS[0]).ebbtide_allocate
    message = ctypes.create_string_buffer(1000)
    ebbtide.torch.install("3MiB")
    sizes = ctypes.c_size_t(64 * MIB), message, ctypes.c_size_t(len(message))
    assert ctypes.CDLL(cudnn).find_workspace(allocate, *sizes) == 2 * MIB
    assert message.value.startswith(b"CUDA out of memory. ebbtide cannot provide 4 MiB")


@scenario
def code_that_only_compares_addresses_pins_nothing():
    with offload(), torch.device("cpu"):
        network = nn.LSTM(128, 128, 8)
        # It goes as far as it would with cuDNN.
        with (
            mock.patch.object(torch.Tensor, "is_cuda", True),
            mock.patch("torch.backends.cudnn.is_acceptable"),
            mock.patch("torch.cuda.device_of", side_effect=KeyError),
            pytest.raises(KeyError),
        ):
            network.flatten_parameters()
        assert ebbtide.torch.stats().pinned_bytes == 0
        network.weight_hh_l0.const_data_ptr()
        assert ebbtide.torch.stats().pinned_bytes == network.weight_hh_l0.nbytes


def page_size_of(budget, **options):
    fake["capacity"] = 64 * GIB
    with ebbtide.torch.offload(budget, host_cache=0, **options):
        assert torch.ones(3).sum().item() == 3
    return registry.devices.opened[0].device.page_size
