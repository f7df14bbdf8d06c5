"""Decides whether a model runs in bfloat16."""

import torch
from torch import nn

# On a CPU, a smaller network spends more time on type conversions than it saves on arithmetic.
_MIN_PARAMETER_COUNT = 2_000_000


def should_use_bfloat16(model: nn.Module) -> bool:
    """Return whether `model` is expected to be faster in bfloat16 than in float32 on its device."""
    device = next(model.parameters()).device
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    is_large = sum(parameter.numel() for parameter in model.parameters()) > _MIN_PARAMETER_COUNT
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() and is_large
