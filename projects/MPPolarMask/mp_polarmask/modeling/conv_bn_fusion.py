"""Fuses a backbone's batch norms into its convolutions, for inference."""

import logging
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .backbone.resnet import FusedNormConv2d, fuse_norm_into_weights
from .backbone.timm_backbone import TimmBackbone

logger = logging.getLogger(__name__)


@torch.no_grad()
def fuse_batch_norms(backbone: nn.Module) -> None:
    """Modify `backbone` in place. It then has other `state_dict` keys, and cannot be trained."""
    for name, module in list(backbone.named_modules()):
        if isinstance(module, FusedNormConv2d):
            backbone.set_submodule(name, _build_fused_conv(module))
        elif isinstance(module, TimmBackbone):
            for conv_name, norm_name in _find_conv_norm_pairs(module.body):
                norm = module.body.get_submodule(norm_name)
                _fuse_norm(module.body.get_submodule(conv_name), norm)
                # A timm norm layer may include its activation.
                module.body.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))


def _build_fused_conv(module: FusedNormConv2d) -> nn.Conv2d:
    out_channels, group_channels, height, width = module.weight.shape
    in_channels = group_channels * module.conv_options["groups"]
    conv = nn.Conv2d(
        in_channels, out_channels, (height, width), **module.conv_options, bias=False, device="meta"
    )
    conv.weight = module.weight
    _fuse_norm(conv, module.norm)
    return conv


def _fuse_norm(conv: Any, norm: nn.Module) -> None:
    weight, bias = fuse_norm_into_weights(conv.weight, conv.bias, norm)
    conv.weight = nn.Parameter(weight, requires_grad=False)
    conv.bias = nn.Parameter(bias, requires_grad=False)


class _DataflowRecorder(TorchFunctionMode):
    """Records this thread's operator calls. `torch.fx` would patch the models of other threads."""

    def __init__(self) -> None:
        super().__init__()
        self.use_counts: Counter[Tensor] = Counter()
        self.conv_weights: dict[Tensor, Tensor] = {}  # by the convolution's output
        self.running_means: dict[Tensor, Tensor] = {}  # by the batch norm's input

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if _list_tensors(result):  # A query of a shape does not count as a use.
            self.use_counts.update(_list_tensors([args, kwargs]))
        if func is F.conv2d:
            self.conv_weights[result] = args[1]
        elif func is F.batch_norm:
            self.running_means[args[0]] = args[1]
        return result


def _list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _find_conv_norm_pairs(model: nn.Module) -> list[tuple[str, str]]:
    """Return the names of each convolution and the batch norm that alone uses its output."""
    layers = list(model.named_modules())
    conv_names = {layer.weight: name for name, layer in layers if isinstance(layer, nn.Conv2d)}
    norm_names = {
        layer.running_mean: name for name, layer in layers if isinstance(layer, nn.BatchNorm2d)
    }
    if not norm_names:
        return []
    example_input = next(model.parameters()).new_zeros(1, 3, 64, 64)
    try:
        with _DataflowRecorder() as recorder:
            outputs = model.eval()(example_input)
    except (AssertionError, RuntimeError) as error:  # Without fusion it is only a little slower.
        logger.debug("Batch norms are not fused: the backbone rejects 64 x 64 pixels: %s", error)
        return []
    recorder.use_counts.update(_list_tensors(outputs))
    return [
        (conv_names[weight], norm_names[mean])
        for conv_output, weight in recorder.conv_weights.items()
        if weight in conv_names and (mean := recorder.running_means.get(conv_output)) in norm_names
        if all(recorder.use_counts[tensor] == 1 for tensor in (conv_output, weight, mean))
    ]
