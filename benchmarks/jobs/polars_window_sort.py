"""Read a parquet file of trips in polars, join it to its stations, add a window column and sort."""

import hashlib
import tempfile

import polars as pl

TRIPS, STATIONS = 12_000_000, 200_000
row = pl.col("id")
with tempfile.TemporaryDirectory() as folder:
    for part in range(12):
        pl.select(id=pl.int_range(part * TRIPS // 12, (part + 1) * TRIPS // 12)).with_columns(
            station=row * 7919 % STATIONS,
            seconds=row * 15_485_863 % 7199,
            rider=pl.format("rider-number-{}", row * 31 % 900_001),
        ).write_parquet(f"{folder}/{part:02}.parquet")
    trips = pl.read_parquet(f"{folder}/*.parquet")
stations = pl.select(id=pl.int_range(STATIONS)).select(
    station=row, street=pl.format("{} Harbour Street", row)
)
trips = trips.join(stations, on="station").with_columns(
    longest=pl.col("seconds").max().over("station")
)
ranked = trips.sort("seconds", "id")
print("digest", hashlib.sha256(ranked.gather_every(2000).write_csv().encode()).hexdigest()[:16])
