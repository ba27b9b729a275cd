"""PyTorch's tensors in the library. test_pool.py runs these in a process of their own."""

import threading

import numpy as np
import pytest
import torch

from support.library import PAGE, opened, stalled

DTYPES = [torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.bool, torch.int64]


def a_tensor_shares_a_buffer_and_pins_it(device):
    buffer = device.allocate(4 * PAGE)
    tensor = torch.from_dlpack(buffer).view(torch.float32).fill_(3)
    assert tensor.data_ptr() == buffer.address
    buffer.offload()
    assert tensor.sum() == 3 * len(tensor)
    del tensor
    assert device.stats().pinned_bytes == 0
    buffer.__dlpack__()  # a capsule that nobody takes
    assert device.stats().pinned_bytes == 0
    weights = torch.ones(1000)
    device.adopt(weights).view(np.float32)[:] = 2
    assert weights.sum() == 2000
    last = torch.from_dlpack(buffer.view(np.float32, (2, -1)))
    device.close()
    assert last[1, 5] == 3


def any_dtype_and_parameters_are_adopted_and_copied(device):
    stream = device.stream()
    for dtype in DTYPES:
        values = torch.arange(6).reshape(2, 3).to(dtype)
        home = torch.nn.Parameter(torch.zeros(2, 3, dtype=dtype), dtype.is_floating_point)
        buffer, result = device.adopt(home), torch.zeros(2, 3, dtype=dtype)
        stream.copy(buffer, values)
        stream.copy(result, buffer)
        buffer.write_back()
        seen = buffer.view(dtype, (2, -1), writable=False)
        assert home.tolist() == result.tolist() == seen.tolist() == values.tolist()
        assert (seen.dtype, seen.data_ptr()) == (dtype, buffer.address)


def tensors_of_odd_shapes_are_adopted(device):
    table = torch.arange(12, dtype=torch.bfloat16).reshape(3, 4)
    for tensor in table[1], table[1, 1], table[1:2, 2], table[:0]:
        seen = device.adopt(tensor).view(tensor.dtype, tensor.shape)
        assert torch.equal(seen, tensor)


def tensors_that_are_not_plain_bytes_are_refused(device):
    for tensor, error, words in [
        (torch.ones(2, 2).T, ValueError, r"\.contiguous\(\)"),
        (torch.ones(2, device="meta"), ValueError, "is on meta"),
        (torch.ones(2).to_sparse(), TypeError, "sparse"),
        (torch.ones(2, dtype=torch.complex64).conj(), ValueError, "resolve_conj"),
        (torch._subclasses.FakeTensorMode().from_tensor(torch.ones(2)), TypeError, "no memory"),
    ]:
        with pytest.raises(error, match=words):
            device.adopt(tensor)
        with device.stream() as stream:
            stream.submit(id, tensor)
    with pytest.raises(ValueError, match="multiple of 4 bytes"):
        device.allocate(16).view(torch.float32, 1, offset=2)
    with pytest.raises(ValueError, match=r"do not make an array of torch\.bfloat16"):
        device.allocate(3).view(torch.bfloat16)


def reading_does_not_dirty(device):
    buffers = [device.allocate(4 * PAGE) for _ in range(4)]
    for value, buffer in enumerate(buffers):
        buffer.view(torch.bfloat16).fill_(value)
    for _ in range(3):
        for value, buffer in enumerate(buffers):
            assert (buffer.view(torch.bfloat16, writable=False) == value).all()
    assert 8 * PAGE <= device.stats().spill_written_bytes <= 16 * PAGE  # each page once at most
    assert device.adopt(b"\x80\x3f").view(torch.bfloat16, writable=False).item() == 1
    assert device.stats().pinned_bytes == 0


def a_pin_waits_for_tasks_that_were_given_tensors(device):
    for make in lambda buffer: buffer.view(torch.uint8)[5:], torch.from_dlpack:
        stream, first, second = device.stream(), *(device.allocate(6 * PAGE) for _ in "12")
        with stalled(stream) as gate:
            stream.submit(torch.fill_, make(first), 3)
            threading.Timer(0.05, gate.set).start()
            device.pin(write=[second]).release()
        assert first.view(writable=False)[-1] == 3


if __name__ == "__main__":
    for scenario in (
        a_tensor_shares_a_buffer_and_pins_it,
        any_dtype_and_parameters_are_adopted_and_copied,
        tensors_of_odd_shapes_are_adopted,
        tensors_that_are_not_plain_bytes_are_refused,
        reading_does_not_dirty,
        a_pin_waits_for_tasks_that_were_given_tensors,
    ):
        with opened() as opened_device:
            scenario(opened_device)
