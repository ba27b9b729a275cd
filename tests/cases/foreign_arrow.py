"""Join, aggregate and sort 8 million orders in pyarrow, which bundles its own allocator."""

import hashlib

import numpy as np
import pyarrow as pa

ORDERS, CUSTOMERS = 8_000_000, 500_000
rng = np.random.default_rng(0)
customers = pa.table(
    {
        "customer": np.arange(CUSTOMERS),
        "email": [f"user{i:07d}@example.com" for i in range(CUSTOMERS)],
        "region": rng.integers(0, 4, CUSTOMERS),
    }
)
orders = pa.table(
    {
        "id": np.arange(ORDERS),
        "customer": rng.integers(0, CUSTOMERS, ORDERS),
        "product": rng.integers(0, 2000, ORDERS),
        "cents": rng.integers(100, 50_000, ORDERS),
    }
)
sales = orders.join(customers, "customer").combine_chunks()
summary = sales.group_by(["region", "product"]).aggregate([("cents", "sum")])
summary = summary.sort_by([("region", "ascending"), ("product", "ascending")])
ranked = sales.sort_by([("cents", "descending"), ("id", "ascending")])

digest = hashlib.sha256(repr(summary.to_pydict()).encode())
digest.update(repr(ranked.take(np.arange(0, ORDERS, 1000)).to_pydict()).encode())
print("digest", digest.hexdigest()[:16])
