"""A model's whole life in transformers, on whatever "cuda" is. It needs no network."""

import hashlib
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers

WORDS = 256


def save_a_new_model(directory, *, width, layers):
    torch.manual_seed(0)
    configuration = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(configuration).save_pretrained(directory)


def load_train_generate_and_save(directory, device_map):
    """Returns the losses, the generated tokens and a digest of the saved files."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        directory,
        device_map=device_map,
        use_kernels=False,  # or it may fetch some
    )
    assert not any(each.is_meta for each in model.parameters()), "accelerate has kept some back"
    torch.manual_seed(0)
    tokens = torch.randint(WORDS, (2, 16)).to(model.device)
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4)
    losses = []
    for _ in range(2):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    generated = model.eval().generate(tokens[:1, :4], max_new_tokens=3, do_sample=False)
    contents = hashlib.sha256()
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        safetensors.torch.save_model(model, Path(saved, "other.safetensors"))
        for name in "model", "other":
            contents.update(Path(saved, f"{name}.safetensors").read_bytes())
    return losses, generated.cpu().tolist(), contents.hexdigest()
