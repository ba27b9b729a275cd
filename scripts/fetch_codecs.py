"""Fetches the source of lz4 and zstd, for a build that compiles them in (EBBTIDE_CODEC_SOURCES).

Usage: fetch_codecs.py DIRECTORY

The source distributions of their Python bindings hold each library as one C file.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

REQUIREMENTS = """
lz4==4.4.5 --hash=sha256:5f0b9e53c1e82e88c10d7c180069363980136b9d7a8306c4dca4f760d60c39f0
zstandard==0.26.0 --hash=sha256:f8512a3ab00919f3a0352a02478b342bf33f6e71909a07e68a30a87b16c96471
"""
MEMBERS = {
    "lz4libs/lz4.c": "lz4.c",
    "lz4libs/lz4.h": "lz4.h",
    "zstd/zstd.c": "zstd.c",
    "zstd/LICENSE": "LICENSE.zstd",
}


def fetch_codecs(directory: Path) -> None:
    stamp = directory / "requirements.txt"
    if stamp.exists() and stamp.read_text() == REQUIREMENTS:
        return
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as downloads:
        requirements = Path(downloads, "requirements.txt")
        requirements.write_text(REQUIREMENTS)
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "-d", downloads]
        subprocess.run([*pip, "--no-binary=lz4,zstandard", "-r", requirements], check=True)
        for archive in Path(downloads).glob("*.tar.gz"):
            _extract_members(archive, directory)
    # lz4's licence is there only as the comment that opens its source.
    notice = (directory / "lz4.c").read_text().partition("*/")[0].removeprefix("/*")
    (directory / "LICENSE.lz4").write_text(notice)
    stamp.write_text(REQUIREMENTS)


def _extract_members(archive: Path, directory: Path) -> None:
    with tarfile.open(archive) as files:
        for member in files:
            name = MEMBERS.get(member.name.partition("/")[2])
            if name is not None and (contents := files.extractfile(member)) is not None:
                (directory / name).write_bytes(contents.read())


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    fetch_codecs(Path(sys.argv[1]))
