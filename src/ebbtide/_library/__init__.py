"""Devices, buffers, streams and schedules: the classes that `ebbtide` exports."""
