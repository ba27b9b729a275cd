"""Solve a large unsymmetric sparse system directly with scipy's spsolve."""

import hashlib

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

SIDE = 750
line = sparse.diags([-1.2, 2.0, -0.8], [-1, 0, 1], shape=(SIDE, SIDE))
matrix = sparse.kronsum(line, line, format="csc")
solution = spsolve(matrix, np.random.default_rng(16).random(SIDE * SIDE))
print("digest", hashlib.sha256(solution.tobytes()).hexdigest()[:16])
