"""Builds the fake drivers, and runs test bodies in processes that have loaded one.

A fake ends the process on a broken rule, and a loaded driver never leaves, so each body gets a
process of its own.
"""

import ctypes
import functools
import importlib.metadata
import multiprocessing
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from support import ROOT, TIMEOUT_SECONDS, code, run_stock

FAKES = ROOT / "tests" / "fakes"
SONAMES = {"cuda": "libcuda.so.1", "ascend": "libascendcl.so", "gmem": "libgmem.so"}

multiprocessing.set_forkserver_preload(["pytest", "numpy", "ebbtide._library.device"])


def cuda_headers():
    """NVIDIA's own, from its package in the test extra."""
    package = importlib.metadata.distribution("nvidia-cuda-runtime-cu12")
    return package.locate_file("nvidia/cuda_runtime/include")


@functools.cache
def compiled(name, *arguments):
    compiler = shutil.which(os.environ.get("CXX", "g++")) or pytest.skip("there is no C++ compiler")
    output = Path(tempfile.mkdtemp(dir=_build_directory().name), name)
    subprocess.run([compiler, "-std=c++20", "-o", output, *arguments], check=True)
    return output


def build_fake(kind, *flags):
    name = SONAMES.get(kind, f"lib{kind}.so")
    if kind == "cuda":
        flags += ("-isystem", cuda_headers())
    return compiled(name, "-shared", "-fPIC", f"-Wl,-soname,{name}", *flags, FAKES / f"{kind}.cpp")


class Fake:
    """A loaded fake driver, which the backend then finds by its name. Index it for its settings."""

    def __init__(self, path, **settings):
        self.library = ctypes.CDLL(str(path))
        self.library.fake_get.restype = ctypes.c_long
        self.library.fake_create_stream.restype = ctypes.c_void_p
        for name, value in settings.items():
            self[name] = value

    def __getitem__(self, name):
        return self.library.fake_get(name.encode())

    def __setitem__(self, name, value):
        self.library.fake_set(name.encode(), ctypes.c_long(value))

    def create_stream(self, device=0):
        return self.library.fake_create_stream(device)

    def launch_fill(self, stream, address, size, value, device=0):
        """Queues a kernel that sets every byte."""
        self.library.fake_launch_fill(device, *map(ctypes.c_void_p, (stream, address, size)), value)

    def read(self, stream, address, size, device=0):
        """Waits for the stream."""
        contents = ctypes.create_string_buffer(size)
        self.library.fake_read(device, *map(ctypes.c_void_p, (stream, address, size)), contents)
        return contents.raw


class Framework:
    """The C++ side of a framework's pluggable allocator. Its methods are named as PyTorch's."""

    def __init__(self, path, *, is_npu=False):
        self.library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        self.is_npu = is_npu

    def plug(self, allocate, free):
        self.library.framework_set_functions(ctypes.c_void_p(allocate), ctypes.c_void_p(free))

    def set_record_stream_fn(self, address):
        self.library.framework_set_record_stream(ctypes.c_void_p(address))

    def set_reset_fn(self, address):
        self.library.framework_set_reset(ctypes.c_void_p(address))

    def raw_alloc(self, size, stream=None, device=0):
        pointer = ctypes.c_void_p()
        arguments = ctypes.c_size_t(size), device, ctypes.c_void_p(stream), ctypes.byref(pointer)
        self._call("allocate", *arguments)
        return pointer.value

    def raw_delete(self, address):
        self._call("free", ctypes.c_void_p(address))

    def record_stream(self, address, stream):
        self._call("record_stream", ctypes.c_void_p(address), ctypes.c_void_p(stream), self.is_npu)

    def empty_cache(self):
        self._call("empty_cache", self.is_npu)

    def _call(self, name, *arguments):
        function = self.library[f"framework_{name}"]
        function.restype = ctypes.c_char_p
        if failure := function(*arguments):
            raise RuntimeError(failure.decode())


def in_process(body, *arguments, start="forkserver"):
    """Returns or raises what `body(*arguments)` does, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        try:
            return pool.submit(body, *arguments).result(TIMEOUT_SECONDS)
        except TimeoutError:
            for process in pool._processes.values():
                process.kill()
            raise


def with_fake(kind, body, *arguments, flags=(), **settings):
    """Runs `body(fake, *arguments)` in a new process."""
    return in_process(_load_and_run, build_fake(kind, *flags), settings, body, arguments)


def require_hardware(name):
    if reason := _why_it_cannot_open(name):
        pytest.skip(f"needs real hardware: {reason}")


@functools.cache
def _build_directory():
    return tempfile.TemporaryDirectory(prefix="ebbtide-fakes-")


def _load_and_run(path, settings, body, arguments):
    return body(Fake(path, **settings), *arguments)


@functools.cache
def _why_it_cannot_open(name):
    outcome = run_stock(
        "-W", "error::RuntimeWarning", *code(f"import ebbtide; ebbtide.Device({name!r})")
    )
    return outcome.stderr.strip().splitlines()[-1] if outcome.status != 0 else None
