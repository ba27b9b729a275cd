"""The program that the round trip runs: it fills more than its budget, and reads it all back."""

import os
import random
import sys

BLOCK_BYTES = 8 << 20
BLOCKS = 24
_PATTERN_BYTES = 4096


def _pattern(index: int) -> bytes:
    return random.Random(index).randbytes(_PATTERN_BYTES)


def _is_intact(block: bytes, index: int) -> bool:
    return block.count(_pattern(index)) * _PATTERN_BYTES == BLOCK_BYTES


def main() -> None:
    blocks = [_pattern(index) * (BLOCK_BYTES // _PATTERN_BYTES) for index in range(BLOCKS)]
    # The first blocks are on disk by now.
    reader, writer = os.pipe()
    os.write(writer, memoryview(blocks[0])[:_PATTERN_BYTES])
    if os.read(reader, _PATTERN_BYTES) != _pattern(0):
        sys.exit("a system call saw the wrong bytes")
    if (child := os.fork()) == 0:
        os._exit(0 if _is_intact(blocks[1], 1) else 1)
    if os.waitpid(child, 0)[1] != 0:
        sys.exit("a forked child could not read its parent's bytes")
    if not all(_is_intact(block, index) for index, block in enumerate(blocks)):
        sys.exit("a block came back changed")


if __name__ == "__main__":
    main()
