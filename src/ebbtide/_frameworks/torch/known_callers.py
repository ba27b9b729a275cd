"""Library code that is known to ask for more than it uses.

Each entry comes from reading that library's source. Code that is not listed is taken at its word.
"""

import sys
from types import FrameType

# These take a tensor's address only to find shared memory, and launch no
# kernel with it. safetensors also reads through one, but only after a copy to the host.
_MODULES_THAT_COMPARE_ADDRESSES = frozenset(
    {
        "accelerate.big_modeling",
        "accelerate.hooks",
        "accelerate.utils.modeling",
        "huggingface_hub.serialization._torch",
        "peft.tuners.tuners_utils",
        "safetensors.torch",
        "torch.autograd.graph",
        "torch.nn.modules.rnn",
        "transformers.modeling_utils",
        "transformers.trainer",
    }
)
# Function modes, such as `with torch.device(...)`, come between a caller and its operator.
_MAX_FRAMES_TO_CALLER = 8


def only_compares_addresses(caller: FrameType | None) -> bool:
    return (
        caller is not None and caller.f_globals.get("__name__") in _MODULES_THAT_COMPARE_ADDRESSES
    )


def is_warming_the_cache() -> bool:
    """Whether a loader is allocating a model-sized tensor, which it will drop untouched."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MAX_FRAMES_TO_CALLER):
        if frame is None:
            break
        if frame.f_code.co_name == "caching_allocator_warmup":
            return frame.f_globals.get("__name__") == "transformers.modeling_utils"
        frame = frame.f_back
    return False
