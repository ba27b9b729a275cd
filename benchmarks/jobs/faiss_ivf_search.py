"""Build a FAISS inverted-file index over embeddings, and search it with a batch of queries."""

import hashlib

import faiss
import numpy as np

VECTORS, WIDTH = 400_000, 384
rng = np.random.default_rng(0)
vectors = rng.random((VECTORS, WIDTH), np.float32)
index = faiss.index_factory(WIDTH, "IVF512,Flat")
index.train(vectors[:20_000])
index.add(vectors)
index.nprobe = 8
distances, neighbours = index.search(rng.random((1000, WIDTH), np.float32), 10)
print("digest", hashlib.sha256(neighbours.tobytes() + distances.tobytes()).hexdigest()[:16])
