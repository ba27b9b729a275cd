"""Tests that need a kernel limit are skipped only where none can be had."""

import os

import pytest

import support


@pytest.mark.parametrize(
    ("group", "verdict"), [("/our/group", pytest.fail.Exception), (None, pytest.skip.Exception)]
)
def test_a_broken_cap_script_fails_where_a_limit_can_be_had(tmp_path, monkeypatch, group, verdict):
    script = tmp_path / "capped"
    script.write_text("#!/bin/sh\necho no limit today >&2\nexit 77\n")
    script.chmod(0o755)
    monkeypatch.setattr(support, "CAPPED", script)
    monkeypatch.setattr(support, "writable_memory_cgroup", lambda: group)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="no limit") as raised:
        support.run(["true"], cap_mib=64)
    assert raised.type is verdict


@pytest.mark.parametrize(
    ("membership", "group", "delegated", "found"),
    [
        pytest.param("5:cpu:/job\n4:memory:/job\n0::/", "memory/job", None, True, id="v1"),
        pytest.param("4:memory:/docker/1f", "memory", None, True, id="v1_in_a_container"),
        pytest.param("4:memory:/job", "cpu/job", None, False, id="v1_not_mounted"),
        pytest.param("0::/job", "job", "cpu memory", True, id="v2"),
        pytest.param("0::/job", "job", "cpu", False, id="v2_not_delegated"),
    ],
)
def test_finding_where_a_limit_can_be_had(
    tmp_path, monkeypatch, membership, group, delegated, found
):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / group).mkdir(parents=True)
    if delegated is not None:
        (tmp_path / group / "cgroup.subtree_control").write_text(delegated)
    expected = tmp_path / group if found else None
    assert support.writable_memory_cgroup(tmp_path / "cgroup", tmp_path) == expected
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert support.writable_memory_cgroup(tmp_path / "cgroup", tmp_path) is None
