"""Embed long support tickets with sentence-transformers in large batches."""

import hashlib
import random

import transformers
from sentence_transformers import SentenceTransformer

transformers.logging.disable_progress_bar()
rng = random.Random(0)
TEXT = "printer invoice late broken refund parcel login screen cable order blue again today help"
words = TEXT.split()
tickets = [" ".join(rng.choices(words, k=rng.randrange(120, 250))) for _ in range(160)]
vectors = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(
    tickets, batch_size=160
)
print("digest", hashlib.sha256(vectors.tobytes()).hexdigest()[:16])
