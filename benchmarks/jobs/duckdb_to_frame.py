"""Join and sort sales in an in-memory DuckDB database, and fetch the result as a pandas frame."""

import hashlib
import tempfile

import duckdb

with tempfile.TemporaryDirectory() as folder:
    db = duckdb.connect(config={"temp_directory": folder})
    db.execute("""
        create table sales as select i as id, hash(i) % 500000 as shop,
            (hash(i + 1) % 50000)::bigint as cents, (hash(i + 2) % 365)::bigint as day
        from range(12000000) t(i)
    """)
    db.execute("""
        create table shops as select i as shop, i % 50 as region, i * 0.25::double as area
        from range(500000) t(i)
    """)
    frame = db.execute("""
        select id, day, cents, region, area from sales join shops using (shop) order by cents, id
    """).df()
totals = frame.groupby(["region", "day"])["cents"].sum()
digest = hashlib.sha256(totals.to_csv().encode())
digest.update(frame.iloc[::2000].to_csv().encode())
print("digest", digest.hexdigest()[:16])
