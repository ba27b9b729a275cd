import numpy as np
from numpy.typing import NDArray

def place(
    sizes: NDArray[np.int64],
    steps: NDArray[np.int64],
    *,
    page_size: int,
    addresses: NDArray[np.int64],
    physical: NDArray[np.int64],
) -> None: ...
