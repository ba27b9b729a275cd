"""Heat spreading through a plate, in plain NumPy that knows nothing of memory limits.

It needs about 2 GiB. To run it in a quarter of that:

    ebbtide run --budget 512M examples/heat.py
"""

import math
import sys

import numpy as np

SIDE = 7168  # 392 MiB for each array
STEPS = 3
DIFFUSIVITY = 0.2
WAVES = 448


def ripples() -> np.ndarray:
    wave = np.sin(np.linspace(0, 2 * math.pi * WAVES, SIDE, endpoint=False))
    return np.outer(wave, wave)


def diffuse(plate: np.ndarray) -> np.ndarray:
    """One explicit time step, on a plate whose edges wrap around."""
    vertical = np.roll(plate, 1, axis=0) + np.roll(plate, -1, axis=0)
    horizontal = np.roll(plate, 1, axis=1) + np.roll(plate, -1, axis=1)
    return plate + DIFFUSIVITY * (vertical + horizontal - 4 * plate)


def main() -> None:
    plate = ripples()
    print(f"a plate of {SIDE} x {SIDE} cells, {plate.nbytes >> 20} MiB for each array", flush=True)
    for step in range(1, STEPS + 1):
        plate = diffuse(plate)
        print(f"step {step}: the hottest cell is at {plate.max():.6f}", flush=True)

    # Ripples keep their shape and fade at a known rate, so every cell can be checked.
    fading = 1 - 8 * DIFFUSIVITY * math.sin(math.pi * WAVES / SIDE) ** 2
    error = np.abs(plate - ripples() * fading**STEPS).max()
    if not error < 1e-9:
        sys.exit(f"wrong: a cell is {error:.3g} away from the exact solution")
    print(f"correct: every cell is within {error:.1e} of the exact solution")


if __name__ == "__main__":
    main()
