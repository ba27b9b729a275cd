"""A DataLoader's forked workers read a data set that is larger than the budget."""

import hashlib

import torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
images = torch.arange(2**27, dtype=torch.int32).reshape(1024, -1)  # 512 MiB
loader = DataLoader(TensorDataset(images), batch_size=8, shuffle=True, num_workers=2)
digest = hashlib.sha256()
for _ in range(2):
    for (batch,) in loader:
        digest.update(batch[:, ::64].contiguous().numpy())
    images += 1
print("digest", digest.hexdigest())
