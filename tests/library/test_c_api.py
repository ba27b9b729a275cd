"""ebbtide.h, from programs that are built as its users would build theirs."""

import os
import re

import pytest

import ebbtide
from ebbtide._system.spill_dir import choose_spill_dir
from support import ROOT, require, run
from support.accelerators import build_fake
from support.c_programs import COMPILER, cases_of, program

DIRECTORY = ebbtide.c_api_dir()
FLAGS = f"-I{DIRECTORY}", f"-L{DIRECTORY}", f"-Wl,-rpath,{DIRECTORY}", "-lebbtide_device"
STRICT = "-Wall", "-Wextra", "-Wpedantic", "-Werror"
CASES = [(case, kind) for _, case in cases_of("c_api") for kind in ("host", "cuda", "ascend")]
CASES += [
    ("a_move_does_not_wait_for_its_stream", "host"),
    ("a_wrapped_stream_orders_moves", "cuda"),
]


@pytest.fixture(scope="module")
def spill_dir():
    return choose_spill_dir(None, "")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    require(COMPILER, "--version")
    built = tmp_path_factory.mktemp("example") / "pipeline"
    source = ROOT / "examples" / "pipeline.c"
    run([COMPILER, "-std=c99", "-O2", *STRICT, source, *FLAGS, "-o", built]).succeeded()
    return built


@pytest.mark.parametrize(("case", "kind"), CASES)
def test_a_case(case, kind, spill_dir):
    env = {} if kind == "host" else {"LD_PRELOAD": str(build_fake(kind))}
    run([program("c_api", *FLAGS), case, kind, spill_dir], env=env).succeeded()


@pytest.mark.parametrize("cap_mib", [None, 48])
def test_the_example_works_on_eight_times_its_budget(example, spill_dir, cap_mib):
    printed = run([example, spill_dir], cap_mib=cap_mib).succeeded().stdout
    peak = re.fullmatch(r"0 wrong values; (\d+) MiB at the peak, for 128 MiB of buffers\n", printed)
    assert int(peak[1]) <= 16


def test_a_ram_disk_is_refused(example):
    if run(["stat", "-fc%T", "/dev/shm"]).stdout != "tmpfs\n" or not os.access("/dev/shm", os.W_OK):
        pytest.skip("there is no RAM disk to write to")
    assert "is in RAM" in run([example, "/dev/shm"]).stderr


def test_the_header_is_cxx_too():
    compiler = os.environ.get("CXX", "g++")
    require(compiler, "--version")
    header = DIRECTORY / "ebbtide.h"
    run([compiler, "-std=c++11", *STRICT, "-fsyntax-only", "-xc++", header]).succeeded()


def test_the_library_exports_what_the_header_declares_and_no_more():
    require("nm", "--version")
    listing = run(["nm", "-D", "--defined-only", DIRECTORY / "libebbtide_device.so"]).succeeded()
    declared = re.findall(r"^\w.* (ebbtide_\w+)\(", (DIRECTORY / "ebbtide.h").read_text(), re.M)
    assert {line.split()[-1] for line in listing.stdout.splitlines()} == set(declared)
