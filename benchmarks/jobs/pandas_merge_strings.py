"""Merge click events with a user table on a string key, then group, deduplicate and sort."""

import hashlib
import sys

import numpy as np
import pandas as pd

if "object" in sys.argv[1:]:  # strings as Python objects, the default before pandas 3
    pd.options.future.infer_string = False
EVENTS, USERS = 4_000_000, 400_000
rng = np.random.default_rng(0)
users = pd.DataFrame(
    {
        "user": [f"u-{i:09d}" for i in range(USERS)],
        "email": [f"person.{i}@mail{i % 97}.example.com" for i in range(USERS)],
        "country": pd.Series([f"country {i}" for i in range(60)])
        .take(rng.integers(0, 60, USERS))
        .array,
    }
)
pages = pd.Series([f"/shop/section-{i % 40}/item-{i}" for i in range(20_000)])
events = pd.DataFrame(
    {
        "user": users["user"].take(rng.integers(0, USERS, EVENTS)).array,
        "page": pages.take(rng.integers(0, len(pages), EVENTS)).array,
        "when": pd.Timestamp("2024-01-01")
        + pd.to_timedelta(rng.integers(0, 10**7, EVENTS), unit="s"),
        "cents": rng.integers(0, 10_000, EVENTS),
    }
)
events["url"] = "https://example.com" + events["page"]
full = events.merge(users, on="user", how="left")
summary = full.groupby(["country", "page"]).agg(total=("cents", "sum"), last=("when", "max"))
latest = full.sort_values("when", kind="stable").drop_duplicates("user", keep="last")

digest = hashlib.sha256(summary.iloc[::100].to_csv().encode())
digest.update(latest.iloc[::100].to_csv().encode())
print("digest", digest.hexdigest()[:16])
