"""Topology and binding. Names like H7 are those of docs/mindspore.md."""

import ctypes
import os
from pathlib import Path

import pytest

import ebbtide
from ebbtide import numa
from ebbtide._system import numa_nodes


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Nodes 0 and 2 have memory, and 3 has none."""
    (tmp_path / "online").write_text("0,2-3\n")
    for node, cpus, kib in (0, "0-3,8", 4096), (2, "", 2048), (3, "9", 0):
        directory = tmp_path / f"node{node}"
        directory.mkdir()
        (directory / "cpulist").write_text(f"{cpus}\n")
        (directory / "meminfo").write_text(
            f"\nNode {node} MemTotal: {kib} kB\nNode {node} MemFree: {kib // 2} kB\n"
        )
    monkeypatch.setattr(numa_nodes, "_NODES", tmp_path)
    monkeypatch.setattr(numa_nodes, "_allowed_nodes", lambda: (0, 2))
    monkeypatch.setattr(numa_nodes, "_why_binding_fails", lambda: None)


def kernel_report(address):
    lines = Path("/proc/self/numa_maps").read_text().splitlines()
    return [line.split() for line in lines if int(line.split()[0], 16) <= address][-1]


def test_this_machine_is_described():
    nodes = numa.nodes()
    assert os.sched_getaffinity(0) <= {cpu for node in nodes for cpu in node.cpus}
    assert all(node.free_bytes <= node.total_bytes for node in nodes)
    assert any(node.total_bytes for node in nodes)


def test_memory_is_bound_even_after_offload():
    node = (numa_nodes._allowed_nodes() or [0])[-1]
    if numa.check_node(node) < 0 or not Path("/proc/self/numa_maps").exists():
        pytest.skip("this kernel, or container, does not bind memory to nodes")
    with ebbtide.Device(budget="64M", numa=node) as device:
        buffer = device.allocate("2M")
        for _ in range(2):
            with device.pin(write=[buffer]):
                ctypes.memset(buffer.address, 1, buffer.size)
                report = kernel_report(buffer.address)
                assert report[1] == f"bind:{node}"
                assert [word.split("=")[0] for word in report if word[0] == "N"] == [f"N{node}"]
            buffer.offload()
            device.trim()


def test_h7_each_node_has_one_shared_arena_that_starts_empty():
    node = (numa_nodes._allowed_nodes() or [0])[0]
    with numa.arena(node) as arena, numa.arena() as unbound:
        assert numa.arena(node) is arena is not unbound
        assert arena.stats().total_bytes == 0
    with numa.arena(node) as reopened:
        assert reopened.allocate(1).allocated


def test_node_minus_one_is_any_node():
    assert numa.check_node(-1) == -1
    with numa.arena(-1) as unbound, ebbtide.Device(budget="1M", numa=-1) as device:
        assert numa.arena() is unbound
        view = device.allocate(100).view()
        if Path("/proc/self/numa_maps").exists():
            assert not kernel_report(view.ctypes.data)[1].startswith("bind")


def test_h4_h8_a_kernel_without_numa_has_one_plain_node(tmp_path, monkeypatch):
    monkeypatch.setattr(numa_nodes, "_NODES", tmp_path / "absent")
    monkeypatch.setattr(numa_nodes, "_allowed_nodes", tuple)
    monkeypatch.setattr(numa_nodes, "_why_binding_fails", lambda: "not implemented")
    assert [node.id for node in numa.nodes()] == [0]
    assert numa.check_node(0) == -1
    with ebbtide.Device(budget="1M", numa=0) as device:
        assert device.allocate(100).view().size == 100


@pytest.mark.usefixtures("machine")
def test_h8_single_cpus_are_kept_in_lists():
    assert numa.nodes()[:2] == [
        numa.Node(id=0, cpus=(0, 1, 2, 3, 8), total_bytes=4 << 20, free_bytes=2 << 20),
        numa.Node(id=2, cpus=(), total_bytes=2 << 20, free_bytes=1 << 20),
    ]


@pytest.mark.usefixtures("machine")
def test_nodes_that_cannot_be_used_are_refused(monkeypatch):
    assert numa.check_node(2) == 2
    for node, words in (1, "has nodes 0, 2, 3"), (-2, "no NUMA node -2"), (3, "has no memory"):
        for use in numa.arena, lambda node: ebbtide.Device(numa=node):
            with pytest.raises(ebbtide.Error, match=words):
                use(node)
    with pytest.raises(TypeError):
        numa.check_node("0")
    monkeypatch.setattr(numa_nodes, "_allowed_nodes", lambda: (0,))
    with pytest.raises(ebbtide.Error, match="cpuset allows 0"):
        numa.check_node(2)
    monkeypatch.setattr(numa_nodes, "_why_binding_fails", lambda: "not permitted")
    with pytest.raises(ebbtide.Error, match="not permitted"):
        numa.check_node(0)
