"""Join, aggregate and sort 12 million orders in polars, which bundles its own allocator."""

import hashlib

import polars as pl

ORDERS, CUSTOMERS = 12_000_000, 500_000
row = pl.col("id")
customers = pl.select(id=pl.int_range(CUSTOMERS)).select(
    customer=row, email=pl.format("user{}@example.com", row), region=row % 4
)
orders = pl.select(id=pl.int_range(ORDERS)).with_columns(
    customer=row * 7919 % CUSTOMERS, product=row * 104_729 % 2003, cents=row * 15_485_863 % 49_999
)
sales = orders.join(customers, on="customer", how="left")
summary = sales.group_by("region", "product").agg(pl.col("cents").sum()).sort("region", "product")
ranked = sales.sort("cents", "id")

digest = hashlib.sha256(summary.write_csv().encode())
digest.update(ranked.gather_every(1000).write_csv().encode())
print("digest", digest.hexdigest()[:16])
