"""Load parquet into a Hugging Face dataset, map it with two workers, and take it to pandas."""

import hashlib
import sys
import tempfile

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROWS, WIDTH = 400_000, 256
datasets.disable_progress_bars()
rng = np.random.default_rng(0)


def normalise(batch):
    vectors = np.asarray(batch["vector"], np.float32)
    return {"unit": vectors / np.linalg.norm(vectors, axis=1, keepdims=True)}


with tempfile.TemporaryDirectory() as folder:
    values = pa.array(rng.random(ROWS * WIDTH, np.float32))
    pq.write_table(
        pa.table(
            {
                "text": [f"review number {i} of product {i % 977}" for i in range(ROWS)],
                "label": rng.integers(0, 5, ROWS),
                "vector": pa.FixedSizeListArray.from_arrays(values, WIDTH),
            }
        ),
        f"{folder}/reviews.parquet",
        use_dictionary=False,
    )
    del values
    data = datasets.Dataset.from_parquet(f"{folder}/reviews.parquet", cache_dir=folder).with_format(
        "numpy"
    )
    data = data.map(
        normalise,
        batched=True,
        num_proc=None if "alone" in sys.argv[1:] else 2,
        remove_columns=["vector"],
    )
    data = data.filter(lambda label: label > 0, input_columns="label", batched=True)
    frame = data.to_pandas()
    matrix = np.stack(frame["unit"])
print(
    "digest",
    hashlib.sha256(matrix[::50].tobytes() + frame["label"].to_numpy().tobytes()).hexdigest()[:16],
)
