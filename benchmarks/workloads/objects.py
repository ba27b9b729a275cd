"""Python's own objects: parses records, indexes them, sorts them and writes them out."""

import hashlib
import json
import time

RECORDS, STEPS = 60_000, 8

digest = hashlib.sha256()
for _ in range(STEPS):
    started = time.perf_counter()
    lines = [
        f'{{"id": {i}, "user": "u{i * 7919 % 9973}", "tags": [{i % 7}]}}' for i in range(RECORDS)
    ]
    by_user = {}
    for record in map(json.loads, lines):
        by_user.setdefault(record["user"], []).append(record)
    digest.update(json.dumps(sorted(by_user.items())).encode())
    print(f"step {time.perf_counter() - started:.4f}", flush=True)
print("digest", digest.hexdigest())
