"""ebbtide.torch: on the CPU through a stand-in for a device, and on hardware if any."""

import ast
import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

import ebbtide
from support import MIB, ROOT
from support.accelerators import Framework, build_fake, in_process, require_hardware

# Read, not imported: PyTorch has to load after the stand-in, in another process.
SCENARIOS = [
    node.name
    for node in ast.parse((ROOT / "tests/frameworks/torch_scenarios.py").read_text()).body
    if [ast.unparse(each) for each in getattr(node, "decorator_list", [])] == ["scenario"]
]

framework = None


def load(path):
    global framework
    framework = Framework(path)
    importlib.import_module("torch_scenarios")


def call(name, arguments, options, kind=None, driver=None):
    scenarios = importlib.import_module("torch_scenarios")
    if kind is not None:
        scenarios.stand_in(kind, driver, framework)
    return getattr(scenarios, name)(*arguments, **options)


@pytest.fixture(scope="module")
def on_the_cpu():
    """Runs a function of torch_scenarios.py in a fork of a process that has PyTorch loaded."""
    start = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, start, load, (build_fake("framework"),)) as loaded:

        def run(name, *arguments, kind="cuda", **options):
            job = call, name, arguments, options, kind, kind and build_fake(kind)
            return loaded.submit(in_process, *job, start="fork").result()

        yield run


@pytest.mark.parametrize(
    ("kind", "optimizer"),
    [("cuda", {"foreach": True}), ("cuda", {"fused": True}), ("ascend", {"foreach": False})],
)
def test_a_transformer_trains_to_the_same_bits_in_a_third_of_its_peak(on_the_cpu, kind, optimizer):
    expected, unlimited = on_the_cpu("train", "100%", kind=kind, **optimizer)
    assert unlimited.cached_bytes == unlimited.spill_written_bytes == 0
    budget = unlimited.peak_used_bytes // 3
    result, stats = on_the_cpu("train", budget, kind=kind, **optimizer)
    assert result == expected
    assert result[0][-1] < result[0][0], "it learns"
    assert stats.peak_resident_bytes <= budget
    assert stats.spill_read_bytes > 0


def test_a_touch_outside_a_pin_is_fatal_here(on_the_cpu):
    with pytest.raises(BrokenProcessPool):
        on_the_cpu("touch_outside_a_pin")


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(on_the_cpu, name):
    on_the_cpu(name)


def test_torch_npu_configures_the_driver_and_gets_statistics(on_the_cpu):
    on_the_cpu("torch_npu_configures_the_driver_and_gets_statistics", kind="ascend")


@pytest.mark.parametrize(
    ("budget", "options", "expected"),
    [
        ("2MiB", {}, 16 * 1024),  # the fake's granularity
        ("12GiB", {}, 8 * MIB),
        ("100%", {}, 32 * MIB),
        ("12GiB", {"page_size": "1MiB"}, MIB),
    ],
)
def test_the_page_size_follows_the_budget_unless_it_is_given(on_the_cpu, budget, options, expected):
    assert on_the_cpu("page_size_of", budget, **options) == expected


def test_without_a_device_the_error_points_to_ebbtide_run(on_the_cpu):
    if on_the_cpu("has_device", kind=None):
        pytest.skip("PyTorch has a device here")
    with pytest.raises(ebbtide.Error, match=r"libcuda\.so\.1.*libascendcl\.so.*ebbtide run"):
        on_the_cpu("train", MIB, kind=None)


@pytest.mark.parametrize(("name", "device"), [("cuda:0", "cuda"), ("ascend:0", "npu")])
def test_a_transformer_trains_on_hardware(name, device):
    require_hardware(name)
    if not in_process(call, "has_device", (), {}):
        pytest.skip(f"this PyTorch was built without {device}")
    options = {"device": device, "width": 2048}
    expected, unlimited = in_process(call, "train", ("100%",), options)
    budget = unlimited.peak_used_bytes // 3
    result, stats = in_process(call, "train", (budget,), options)
    assert result == expected
    assert stats.peak_resident_bytes <= budget
