"""Describes the machine for the results of `make test-gpu`, and fails if it has no usable GPU."""

import os
import platform
import sys

import torch

import ebbtide

print(f"- Linux {platform.release()}, {os.cpu_count()} cores, Python {platform.python_version()}")
print(f"- PyTorch {torch.__version__}, and ebbtide from {os.path.dirname(ebbtide.__file__)}")
try:
    with ebbtide.Device("cuda:0") as device:
        print(f"- {device.budget >> 20:,} MiB to use, in pages of {device.page_size >> 20} MiB")
except ebbtide.Error as error:
    sys.exit(f"{error}. To try these checks without a GPU, use --rehearse.")
print(f"- {torch.cuda.device_count()} x {torch.cuda.get_device_properties(0).name}")
