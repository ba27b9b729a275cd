"""The wheels of `make wheels`: their tags, and what their libraries need and export."""

import re
import zipfile

import pytest
from wheel_installs import wheel

from support import run, run_stock

pytestmark = pytest.mark.platform

TAGS = {"3.11": "cp311-cp311", "3.12": "cp312-abi3", "3.14t": "cp314-cp314t"}
ELF_MACHINES = {"x86_64": "X86-64", "aarch64": "AArch64"}
PARTS_OF_LIBC = {"libc", "libdl", "libm", "libpthread", "librt"}


@pytest.fixture(scope="module", params=ELF_MACHINES)
def machine(request):
    return request.param


@pytest.fixture(scope="module", params=TAGS)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def contents(version, machine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with zipfile.ZipFile(wheel(version, machine)) as archive:
        archive.extractall(folder)
    return folder


def readelf(library, *options):
    return run(["readelf", "--wide", *options, library], env={"LC_ALL": "C"}).succeeded().stdout


def needed_by(library):
    return set(re.findall(r"\(NEEDED\).*\[(?!ld-)(.+?)\.so", readelf(library, "--dynamic")))


def test_auditwheel_agrees_with_the_tag(version, machine):
    built = wheel(version, machine)
    assert built.name.endswith(f"-{TAGS[version]}-manylinux_2_28_{machine}.whl")
    verdict = " ".join(run_stock("-m", "auditwheel", "show", built).succeeded().stdout.split())
    assert int(re.search(r'platform tag: "manylinux_2_(\d+)_', verdict)[1]) <= 28


def test_its_libraries_fit_the_tag_and_name_no_directory(contents, version, machine):
    suffix = (
        "abi3" if version == "3.12" else f"cpython-{version.replace('.', '')}-{machine}-linux-gnu"
    )
    modules = {f"_{name}.{suffix}.so" for name in ("core", "device", "placement", "plugins")}
    libraries = list(contents.rglob("*.so*"))
    assert {library.name for library in libraries} == modules | {
        "libebbtide.so",
        "libebbtide_device.so",
    }
    assert (contents / "ebbtide/c_api/ebbtide.h").is_file()
    for library in libraries:
        listing = readelf(library, "--file-header", "--dynamic")
        assert ELF_MACHINES[machine] in listing
        assert not re.search(r"\((RPATH|RUNPATH)\)", listing)


def test_the_preload_needs_only_libc(contents):
    assert needed_by(contents / "ebbtide/libebbtide.so") <= PARTS_OF_LIBC


def test_the_preload_exports_nothing_of_its_cxx_library_or_codecs(contents):
    rows = map(str.split, readelf(contents / "ebbtide/libebbtide.so", "--dyn-syms").splitlines())
    defined = [row for row in rows if len(row) == 8 and row[4] != "LOCAL" and row[6].isdigit()]
    assert {row[3] for row in defined} == {"FUNC"}
    names = {row[7] for row in defined}
    assert {"malloc", "mallinfo2", "pidfd_spawn"} <= names
    assert not [name for name in names if re.match("_Z|__cxa|_Unwind|LZ4|ZSTD|ebbtide", name)]


def test_the_plugins_throw_through_the_systems_cxx_library(contents):
    (plugins,) = contents.glob("ebbtide/_plugins.*.so")
    assert re.search(r"UND __cxa_throw@", readelf(plugins, "--dyn-syms"))


def test_the_codecs_licences_come_with_them(contents):
    for codec in ("lz4", "zstd"):
        (licence,) = contents.glob(f"*.dist-info/licenses/LICENSE.{codec}")
        assert "Redistributions in binary form" in licence.read_text()
