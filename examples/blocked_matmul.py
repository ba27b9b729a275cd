"""Multiplies matrices that take four times the budget, loading each tile ahead of its turn."""

import itertools

import numpy as np

import ebbtide

TILES = 4  # along each side
SIDE = 512  # of a tile
TILE_BYTES = SIDE * SIDE * 8
BUDGET = 3 * TILES**2 * TILE_BYTES // 4

Position = tuple[int, int]
POSITIONS = list(itertools.product(range(TILES), repeat=2))


def tile_of(seed: int, position: Position) -> np.ndarray:
    return np.random.default_rng([seed, *position]).standard_normal((SIDE, SIDE))


def view(tile: ebbtide.Buffer, *, writable: bool) -> np.ndarray:
    return tile.view(np.float64, (SIDE, SIDE), writable=writable)


def matrix(device: ebbtide.Device, name: str, seed: int | None) -> dict[Position, ebbtide.Buffer]:
    tiles = {position: device.allocate(TILE_BYTES, name=name) for position in POSITIONS}
    for position, tile in tiles.items():
        if seed is None:
            tile.clear()  # takes no memory until it is written
        else:
            view(tile, writable=True)[:] = tile_of(seed, position)
    return tiles


def main() -> None:
    with ebbtide.Device("host", budget=BUDGET, page_size=TILE_BYTES) as device:
        a, b, c = matrix(device, "a", 1), matrix(device, "b", 2), matrix(device, "c", None)

        steps = [(a[i, k], b[k, j], c[i, j]) for i, j in POSITIONS for k in range(TILES)]
        for (left, right, out), following in zip(steps, [*steps[1:], ()], strict=True):
            with device.pin(read=[left, right], write=[out]):
                for tile in following:
                    tile.prefetch()  # read from disk while this step computes
                product = view(left, writable=False) @ view(right, writable=False)
                view(out, writable=True)[:] += product

        for i, j in POSITIONS:
            expected = sum(tile_of(1, (i, k)) @ tile_of(2, (k, j)) for k in range(TILES))
            np.testing.assert_allclose(view(c[i, j], writable=False), expected, atol=1e-9)
        print(f"The product of two {TILES * SIDE} x {TILES * SIDE} matrices agrees with NumPy.")
        print(device.stats())


if __name__ == "__main__":
    main()
