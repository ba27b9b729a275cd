"""Parse JSON lines of payments into dicts, build a networkx graph, and find its components."""

import hashlib
import json
import random
import tempfile

import networkx as nx

PAYMENTS, ACCOUNTS = 800_000, 250_000
rng = random.Random(0)
with tempfile.TemporaryFile("w+") as lines:
    for i in range(PAYMENTS):
        lines.write(
            f'{{"id": {i}, "from": "acct-{rng.randrange(ACCOUNTS)}", '
            f'"to": "acct-{rng.randrange(ACCOUNTS)}", '
            f'"cents": {rng.randrange(10**6)}, "tags": ["web", "batch-{i % 311}"]}}\n'
        )
    lines.seek(0)
    payments = [json.loads(line) for line in lines]
graph = nx.DiGraph()
graph.add_edges_from((p["from"], p["to"], {"cents": p["cents"]}) for p in payments)
sizes = sorted(map(len, nx.weakly_connected_components(graph)))
richest = sorted(graph.in_degree(weight="cents"), key=lambda pair: (-pair[1], pair[0]))[:100]
print("digest", hashlib.sha256(repr((sizes, richest)).encode()).hexdigest()[:16])
