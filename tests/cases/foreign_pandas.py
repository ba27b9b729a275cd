"""pandas groups, merges and sorts a frame with Arrow strings, after a trip through Parquet."""

import hashlib
import tempfile

import numpy as np
import pandas as pd

ROWS = 3_000_000
rng = np.random.default_rng(0)
shops = pd.DataFrame({"shop": range(1000), "name": [f"shop number {n:020d}" for n in range(1000)]})
shops["name"] = shops["name"].astype("string[pyarrow]")
sales = pd.DataFrame({"shop": rng.integers(0, 1000, ROWS), "cents": rng.integers(0, 10**6, ROWS)})
sales = sales.merge(shops, on="shop")
with tempfile.TemporaryFile(dir="/var/tmp") as file:
    sales.to_parquet(file)
    assert pd.read_parquet(file).equals(sales)

digest = hashlib.sha256(sales.groupby("name")["cents"].sum().to_csv().encode())
digest.update(sales[::100].sort_values(["cents", "shop"]).to_csv().encode())
print("digest", digest.hexdigest())
