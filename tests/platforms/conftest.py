import os
import platform
import sys

import pytest

pytest.register_assert_rewrite("guest", "jobs")


@pytest.fixture(scope="session")
def guest(tmp_path_factory):
    """One virtual machine serves all the rows that need one."""
    from guest import booted
    from host import require_programs

    if platform.machine() != "x86_64" or sys.version_info[:2] != (3, 11):
        pytest.skip("the guest needs a wheel for Debian 12's Python, which is 3.11, on x86-64")
    if os.geteuid() != 0:
        pytest.skip("only root can build the guest's file system")
    require_programs({"qemu-system-x86_64": "qemu-system-x86", "mke2fs": "e2fsprogs"})
    with booted(tmp_path_factory.mktemp("guest")) as machine:
        yield machine
