"""The peak memory of a language model's forward pass: in PyTorch, and through ebbtide.export.

python benchmarks/export.py [MODEL ...] [--tokens 128] [--budget 8MiB]

Each way runs in a process of its own. A peak is the kernel's high-water mark of resident memory.
"""

import argparse
import hashlib
import json
import statistics
import subprocess
import sys
import time

from ebbtide._base.procfs import PROC, read_counters

MODELS = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]
WAYS = ["pytorch", "exported", "ebbtide"]


def mib(name: str) -> float:
    return read_counters(PROC / "self/status", name)[name] / 1024


def measure(name: str, way: str, options: argparse.Namespace) -> dict[str, object]:
    import torch
    import transformers

    import ebbtide.export

    class Logits(torch.nn.Module):
        def __init__(self, model: torch.nn.Module) -> None:
            super().__init__()
            self.model = model

        def forward(self, tokens: torch.Tensor) -> torch.Tensor:
            return self.model(tokens, use_cache=False).logits

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    architecture = getattr(transformers, config.architectures[0])
    # PyTorch loads much of its code at first use, so a model of next to no size goes first.
    config.update({"vocab_size": 64, "num_hidden_layers": 1, "bos_token_id": 0, "eos_token_id": 0})
    config.update({"hidden_size": config.num_attention_heads, "intermediate_size": 64})
    tiny = Logits(architecture(config).to(config.dtype)).eval()
    with torch.no_grad():
        tokens = torch.zeros(1, options.tokens, dtype=torch.long)
        (tiny if way == "pytorch" else torch.export.export(tiny, (tokens,)).module())(tokens)
    imports = mib("VmRSS")

    network = Logits(architecture.from_pretrained(name, dtype="auto")).eval()
    weights = sum(each.nbytes for each in network.parameters()) / 2**20
    random = torch.Generator().manual_seed(0)
    tokens = torch.randint(network.model.config.vocab_size, (1, options.tokens), generator=random)
    forward = network
    if way == "exported":
        forward = torch.export.export(network, (tokens,)).module()
    elif way == "ebbtide":
        model = ebbtide.export.Model(torch.export.export(network, (tokens,)))
        device = ebbtide.Device(budget=options.budget)
        forward = lambda tokens: model.run(device, tokens)  # noqa: E731
    ready = mib("VmRSS")

    seconds, digest = [], hashlib.sha256()
    for _ in range(options.passes):
        started = time.perf_counter()
        with torch.no_grad():
            logits = forward(tokens)
        seconds.append(time.perf_counter() - started)
        digest.update(logits.view(torch.uint8).numpy().data)
        del logits
    return {
        "weights": weights,
        "imports": imports,
        "ready": ready,
        "peak": mib("VmHWM"),
        "seconds": statistics.median(seconds),
        "digest": digest.hexdigest(),
    }


def compare(name: str, options: argparse.Namespace) -> None:
    print(f"{name}, {options.tokens} tokens, in MiB")
    columns = ["weights", "imports", "ready", "peak"]
    print(f"{'':>9}", *(f"{each:>8}" for each in columns), f"{'over imports':>13} {'seconds':>8}")
    digests = set()
    for way in WAYS:
        flags = [f"--{each}={getattr(options, each)}" for each in ("tokens", "passes", "budget")]
        command = [sys.executable, __file__, name, f"--only={way}", *flags]
        found = json.loads(subprocess.check_output(command).splitlines()[-1])
        digests.add(found["digest"])
        print(
            f"{way:>9}",
            *(f"{found[each]:>8.0f}" for each in columns),
            f"{found['peak'] - found['imports']:>13.0f} {found['seconds']:>8.2f}",
            flush=True,
        )
    if len(digests) != 1:
        raise SystemExit("the logits differ")
    print("The logits are the same, bit for bit.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, help="names on the hub, or folders")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--budget", default="8MiB")
    parser.add_argument("--only", choices=WAYS, help="measure one way here, and print JSON")
    options = parser.parse_args()
    if min(options.tokens, options.passes) < 1:
        parser.error("give one token or more, and one pass or more")
    for name in options.models:
        if options.only:
            print(json.dumps(measure(name, options.only, options)))
        else:
            compare(name, options)


if __name__ == "__main__":
    main()
