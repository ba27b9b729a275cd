"""Exported programs, and weights that stay in their files."""

import json
import mmap

import numpy as np
import pytest

from ebbtide._frameworks import file_weights
from ebbtide._frameworks.file_weights import FileWeights
from support import MIB, ROOT, code, run_ebbtide, run_stock
from support.library import noise

EXPORTED = """
import copy, pytest, torch, ebbtide
from torch import nn

class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(200, 64), nn.Linear(64, 200, bias=False)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList(nn.Linear(64, 192) for _ in range(4))
        self.norm = nn.BatchNorm1d(64)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, tokens, *, counter):
        x, skips = self.embed(tokens), []
        for layer in self.layers:
            q, k, v = layer(x).view(8, 32, 3, 4, 16).permute(2, 0, 3, 1, 4).unbind()
            mixed = nn.functional.scaled_dot_product_attention(q, k, v)
            x = x + mixed.transpose(1, 2).reshape(8, 32, 64)
            x[:, ::2].relu_()
            skips.append(x.sin())
        for skip in reversed(skips):
            x = x * skip
        x = self.norm(x.flatten(0, 1))
        self.calls.add_(1)
        counter.add_(2)
        return {"logits": self.head(x).t(), "best": x.max(1).indices, "tokens": tokens[1:]}

torch.manual_seed(0)
tokens = torch.randint(200, (8, 32))
for functional in False, True:
    network = Network()
    program = torch.export.export(network, (tokens,), {"counter": torch.zeros(3)})
    program = program.run_decompositions({}) if functional else program
    reference = copy.deepcopy(program).module()
    model = ebbtide.export.Model(program)
    keys = {key for step in model.schedule.steps for key in step.read + step.write}
    assert not keys & program.state_dict.keys()
    assert not {"view", "permute", "unbind", "getitem", "relu_", "add_", "t"} & keys
    least = model.schedule.least_budget("16K")
    assert 2 * least < model.schedule.peak("16K")
    with ebbtide.Device(budget=least, page_size="16K", _strict=True) as device, torch.no_grad():
        counters = torch.zeros(3), torch.zeros(3)
        for _ in range(2):
            tokens = torch.randint(200, (8, 32))
            got = model.run(device, tokens, counter=counters[0])
            wanted = reference(tokens, counter=counters[1])
            assert got.keys() == wanted.keys()
            assert all(torch.equal(got[name], wanted[name]) for name in wanted)
        assert counters[0].tolist() == [4, 4, 4]
        for name, value in reference.state_dict().items():
            assert torch.equal(program.state_dict[name], value), name
        assert device.stats().spill_written_bytes > 0
        with pytest.raises(ValueError, match="shape"):
            model.run(device, tokens[:4], counter=counters[0])
        with pytest.raises(TypeError, match="not arranged"):
            model.run(device, tokens)

class Sparse(nn.Module):
    def forward(self, x):
        return x.nonzero()

with pytest.raises(ebbtide.Error, match="not from their values"):
    ebbtide.export.Model(torch.export.export(Sparse(), (tokens,)))

class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = map(nn.Parameter, torch.rand(3, 4, 4)[1:])

    def forward(self, x):
        return x @ self.left @ self.right

for change, complaint in [
    (lambda it: it.half(), "was torch.float32 of shape"),
    (lambda it: setattr(it.left, "data", it.left.data.t()), "had strides"),
    (lambda it: it.left.untyped_storage().resize_(0), "had 192 bytes"),
    (lambda it: setattr(it.right, "data", torch.rand(3, 4, 4)[2]), "no longer shares"),
]:
    halves, x = Halves(), torch.rand(4, 4)
    model = ebbtide.export.Model(torch.export.export(halves, (x,)))
    with ebbtide.Device(budget="8M") as device:
        halves.right.data.mul_(2)
        torch.testing.assert_close(model.run(device, x), halves(x))
        change(halves)
        with pytest.raises(ValueError, match=complaint):
            model.run(device, x)
"""

FROM_A_FILE = """
import sys, safetensors.torch

def resident_mib(path):
    with open("/proc/self/smaps") as smaps:
        entries = smaps.read().split(path)[1:]
    return sum(int(each.split("Rss:")[1].split()[0]) for each in entries) / 1024

path, seen = sys.argv[1], []

@torch.library.custom_op("tests::look", mutates_args=())
def look(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    result = x @ weight
    seen.append(resident_mib(path))
    return result

look.register_fake(lambda x, weight: x @ weight)

class Chain(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = nn.ParameterList(weights[str(n)] for n in range(16))

    def forward(self, x):
        for weight in self.weights:
            x = look(x, weight).tanh()
        return x, self.weights[0][:1]

weights = {str(n): torch.randn(1024, 1024) / 32 for n in range(16)}
safetensors.torch.save_file(weights, path)
network, reference = Chain(safetensors.torch.load_file(path)), Chain(weights)
x = torch.randn(8, 1024)
model = ebbtide.export.Model(torch.export.export(network, (x,)))
with ebbtide.Device(budget="1MiB") as device, torch.no_grad():
    before, _ = resident_mib(path), seen.clear()
    got = model.run(device, x)
    assert max(seen) - before <= 64 / 3 and resident_mib(path) <= before, (before, seen)
    torch.testing.assert_close(got, reference(x))
    for each in network, reference:
        each.weights[5][700] = 0
    changed = model.run(device, x)
    torch.testing.assert_close(changed, reference(x))
    assert not torch.equal(changed[0], got[0]) and torch.equal(changed[0], network(x)[0])
"""


def test_an_exported_model_gives_the_same_bits_and_leaves_its_weights_in_their_file(tmp_path):
    # They share a process, since importing PyTorch takes most of the time.
    run_stock(*code(EXPORTED + FROM_A_FILE), tmp_path / "weights", timeout=500).succeeded()


@pytest.mark.long
def test_an_exported_model_reads_changed_weights_under_the_launcher(tmp_path):
    run_ebbtide(*code(EXPORTED + FROM_A_FILE), tmp_path / "weights", budget="1G").succeeded()


@pytest.mark.long
def test_a_language_model_runs_in_a_third_of_its_weights():
    def measure(way):
        model = "HuggingFaceTB/SmolLM2-135M"
        outcome = run_stock(ROOT / "benchmarks/export.py", model, "--only", way, timeout=900)
        if way == "pytorch" and outcome.status != 0:
            pytest.skip(f"cannot load {model}: {outcome.stderr.splitlines()[-1]}")
        return json.loads(outcome.succeeded().stdout.splitlines()[-1])

    stock, ours = measure("pytorch"), measure("ebbtide")
    assert ours["digest"] == stock["digest"]
    assert ours["peak"] - ours["imports"] <= ours["weights"] / 3


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a file").write_bytes(noise(16 * MIB))
    return tmp_path / "a file"


def mapped(path):
    """Two weights, in a private mapping that starts after the file does."""
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY, offset=MIB)
    array = np.frombuffer(memory, np.uint8)
    return {"first": array[100 : 7 * MIB], "second": array[8 * MIB + 4 :]}


def found(weights):
    with FileWeights(weights) as files:
        copies = {key: copy for key in weights if (copy := files.get(key)) is not None}
    return {key: np.array_equal(copy, weights[key]) for key, copy in copies.items()}


def test_only_weights_that_equal_their_file_are_read_from_it(path):
    others = {"anonymous": noise(MIB), "empty": noise(0)}
    weights = mapped(path)
    assert found(weights | others) == {"first": True, "second": True}
    assert found(weights) == {}  # comparing them has made them resident

    weights = mapped(path)
    weights["second"][-1] ^= 1
    assert found(weights) == {"first": True}


@pytest.mark.parametrize("change", ["replaced", "removed", "named like a removed one"])
def test_a_path_that_leads_elsewhere_is_not_read(path, change):
    weights = mapped(path)
    path.unlink()
    if change != "removed":
        other = path if change == "replaced" else path.with_name(f"{path.name} (deleted)")
        other.write_bytes(noise(16 * MIB, 1))
    assert found(weights) == {}


@pytest.mark.parametrize("pagemap", [None, "/dev/zero", "/dev/null"])
def test_without_a_working_pagemap_no_file_is_trusted(path, pagemap, monkeypatch):
    (path.parent / "self").mkdir()
    (path.parent / "self/maps").symlink_to("/proc/self/maps")
    if pagemap:
        (path.parent / "self/pagemap").symlink_to(pagemap)
    monkeypatch.setattr(file_weights, "PROC", path.parent)
    assert found(mapped(path)) == {}
