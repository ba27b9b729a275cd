"""Saves a small GPT-2 with safetensors, loads it back, and trains it with AdamW."""

import hashlib
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
config = GPT2Config(
    vocab_size=8192, n_positions=64, n_embd=512, n_layer=6, n_head=8, bos_token_id=0, eos_token_id=0
)
with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
    GPT2LMHeadModel(config).save_pretrained(folder)  # 88 MiB
    model = GPT2LMHeadModel.from_pretrained(folder).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for tokens in torch.randint(config.vocab_size, (3, 2, 64)):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print("loss", loss.item().hex())

digest = hashlib.sha256()
for weights in model.parameters():
    digest.update(weights.detach().numpy())
print("digest", digest.hexdigest())
