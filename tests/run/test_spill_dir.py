import shutil
from pathlib import Path

import pytest

from ebbtide._base.console import UsageError
from ebbtide._base.procfs import Mount, read_mounts
from ebbtide._system.spill_dir import best_spill_dir, choose_spill_dir, choose_spill_limit
from support import GIB


@pytest.fixture
def in_ram():
    directory = Path("/dev/shm")
    if not any(m.point == directory and m.filesystem == "tmpfs" for m in read_mounts()):
        pytest.skip("/dev/shm is not a tmpfs")
    return directory


def pretend_mount(directory, filesystem, source="none"):
    return Mount(directory.stat().st_dev, Path("/"), directory, filesystem, source, ())


def test_a_directory_in_ram_is_refused_even_through_a_link(tmp_path, in_ram):
    (tmp_path / "link").symlink_to(in_ram)
    with pytest.raises(UsageError, match=r"link is in RAM \(tmpfs\).*real disk"):
        choose_spill_dir(str(tmp_path / "link"), "--spill-dir")


def test_the_default_passes_over_ram_and_needs_no_home(monkeypatch, in_ram):
    monkeypatch.setenv("TMPDIR", str(in_ram))
    monkeypatch.setenv("HOME", "/nonexistent")
    assert choose_spill_dir(None, "--spill-dir").stat().st_dev != in_ram.stat().st_dev


def test_the_first_usable_place_is_taken_and_left_empty(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    assert best_spill_dir([tmp_path / "missing", first, second], []) == first
    assert list(first.iterdir()) == []


def test_a_local_disk_is_preferred_to_the_network(tmp_path, in_ram):
    mounts = [pretend_mount(in_ram, "nfs4"), pretend_mount(tmp_path, "ext4")]
    assert best_spill_dir([in_ram, tmp_path], mounts) == tmp_path
    assert best_spill_dir([in_ram], mounts) == in_ram


def test_when_nothing_is_usable_each_place_has_its_reason(tmp_path):
    mounts = [pretend_mount(tmp_path, "ext4", "/dev/zram0")]
    reasons = r"is in RAM \(/dev/zram0\).*missing does not exist.*/proc cannot be written to"
    with pytest.raises(UsageError, match=f"{reasons}.*--spill-dir"):
        best_spill_dir([tmp_path, tmp_path / "missing", Path("/proc")], mounts)


def test_a_file_is_refused():
    with pytest.raises(UsageError, match="is not a directory"):
        choose_spill_dir(__file__, "--spill-dir")


def test_the_limit_is_a_size_or_a_share_of_the_free_space(tmp_path):
    assert choose_spill_limit(None, "--spill-limit", tmp_path) is None
    assert choose_spill_limit("2G", "--spill-limit", tmp_path) == 2 * GIB
    half = pytest.approx(shutil.disk_usage(tmp_path).free / 2, rel=0.1)
    assert choose_spill_limit("50%", "--spill-limit", tmp_path) == half
