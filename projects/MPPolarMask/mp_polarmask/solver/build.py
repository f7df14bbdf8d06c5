"""Builds the optimizer, with its parameter groups and gradient clipping."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from ..config import get_option
from ..config.auto_values import LEARNING_RATES, require_resolved
from ..errors import UserError
from ..modeling.trainer_validator import mark_solver_keys_applied
from .muon import step_hidden_layers

_GradientClipper = Callable[[list[nn.Parameter]], object]

_PRETRAINED_PREFIX = "backbone.bottom_up."
_OUTPUT_LAYER_PREFIXES = ("head.classify.", "head.regress.")
_MIN_HIDDEN_CHANNELS = 16


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Build a fused optimizer from Detectron2's and MP-PolarMask's SOLVER keys, for any trainer.

    Args:
        cfg: a config whose SOLVER keys are resolved, as `fit_config` returns it.
        model: its parameters that require gradients are optimized.

    Returns:
        An optimizer whose `step` also clips the gradients, and changes nothing if they are not
        finite. After a step, its `found_inf` is a scalar tensor: 1 if it was skipped, else 0.
    """
    _validate_solver_config(cfg)
    solver_cfg = cfg.SOLVER
    optimizer_classes: dict[str, Any] = {
        "sgd": partial(torch.optim.SGD, momentum=solver_cfg.MOMENTUM, nesterov=solver_cfg.NESTEROV),
        "adamw": torch.optim.AdamW,
        "muon": torch.optim.AdamW,
    }
    optimizer_class = get_option("SOLVER.OPTIMIZER", solver_cfg.OPTIMIZER, optimizer_classes)
    optimizer = optimizer_class(_build_parameter_groups(cfg, model), fused=True)
    optimizer.defaults["max_norm"] = solver_cfg.MAX_GRADIENT_NORM or torch.inf
    clipper = _build_gradient_clipper(solver_cfg.CLIP_GRADIENTS)
    optimizer.register_step_pre_hook(partial(_prepare_gradients, clipper))
    if solver_cfg.OPTIMIZER == "muon":
        optimizer.register_step_pre_hook(step_hidden_layers)
    if solver_cfg.OPTIMIZER == "sgd" and solver_cfg.MOMENTUM:
        # Fused SGD leaves its momentum uninitialized if its first step is skipped.
        for parameter in _list_parameters(optimizer):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    mark_solver_keys_applied(model)
    return optimizer


def compute_base_learning_rate(cfg: CfgNode) -> float:
    """Return SOLVER.BASE_LR, scaled as FULL_RATE_ITER and REFERENCE_BATCH specify."""
    solver_cfg = cfg.SOLVER
    schedule_factor = 1.0
    if solver_cfg.MAX_ITER < solver_cfg.FULL_RATE_ITER:
        schedule_factor = solver_cfg.MAX_ITER / solver_cfg.FULL_RATE_ITER
    batch_size = solver_cfg.IMS_PER_BATCH
    batch_factor = (batch_size / (solver_cfg.REFERENCE_BATCH or batch_size)) ** 0.5
    return schedule_factor * solver_cfg.BASE_LR * batch_factor


def _validate_solver_config(cfg: CfgNode) -> None:
    require_resolved(cfg, ["SOLVER.MAX_ITER", "SOLVER.WARMUP_ITERS", *LEARNING_RATES])
    if cfg.SOLVER.BASE_LR <= 0:
        raise UserError(f"SOLVER.BASE_LR must be positive, not {cfg.SOLVER.BASE_LR}.")
    for key in ("BACKBONE_LR_FACTOR", "BIAS_LR_FACTOR"):
        if cfg.SOLVER[key] < 0:
            raise UserError(f"SOLVER.{key} must not be negative, but is {cfg.SOLVER[key]}.")


def _build_parameter_groups(cfg: CfgNode, model: nn.Module) -> list[dict[str, Any]]:
    """Group the parameters by learning rate, weight decay, and whether Muon updates them."""
    solver_cfg = cfg.SOLVER
    base_lr = compute_base_learning_rate(cfg)
    groups: dict[tuple[float, float, bool], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        lr_factor = solver_cfg.BACKBONE_LR_FACTOR if _PRETRAINED_PREFIX in name else 1
        weight_decay = solver_cfg.WEIGHT_DECAY
        if _is_norm_or_scale(model, name, parameter) and solver_cfg.WEIGHT_DECAY_NORM is not None:
            weight_decay = solver_cfg.WEIGHT_DECAY_NORM
        if name.endswith(".bias"):
            lr_factor *= solver_cfg.BIAS_LR_FACTOR
            if solver_cfg.WEIGHT_DECAY_BIAS is not None:
                weight_decay = solver_cfg.WEIGHT_DECAY_BIAS
        is_hidden = solver_cfg.OPTIMIZER == "muon" and _is_hidden_matrix(name, parameter)
        groups[base_lr * lr_factor, weight_decay, is_hidden].append(parameter)
    return [
        {"params": parameters, "lr": lr, "weight_decay": weight_decay, "is_hidden": is_hidden}
        for (lr, weight_decay, is_hidden), parameters in groups.items()
    ]


def _is_hidden_matrix(name: str, parameter: nn.Parameter) -> bool:
    """Whether `parameter` is the weight of a hidden layer that is trained from scratch."""
    if _PRETRAINED_PREFIX in name or name.startswith(_OUTPUT_LAYER_PREFIXES):
        return False
    return parameter.dim() > 1 and min(parameter.shape[:2]) >= _MIN_HIDDEN_CHANNELS


def _is_norm_or_scale(model: nn.Module, name: str, parameter: nn.Parameter) -> bool:
    """Whether `parameter` belongs to a normalization layer, or is a learned scale factor."""
    layer = model.get_submodule(name.rpartition(".")[0])
    return parameter.dim() <= 1 and not isinstance(layer, (nn.Conv2d, nn.Linear))


def _list_parameters(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _build_gradient_clipper(clip_cfg: CfgNode) -> _GradientClipper | None:
    """Return the function that applies SOLVER.CLIP_GRADIENTS in place, or None if disabled."""
    if not clip_cfg.ENABLED:
        return None
    norm_options = {"max_norm": clip_cfg.CLIP_VALUE, "norm_type": clip_cfg.NORM_TYPE}
    clippers = {
        "value": partial(clip_grad_value_, clip_value=clip_cfg.CLIP_VALUE),
        "norm": partial(_clip_norm_per_parameter, **norm_options),
        "full_model": partial(clip_grad_norm_, **norm_options),
    }
    return get_option("SOLVER.CLIP_GRADIENTS.CLIP_TYPE", clip_cfg.CLIP_TYPE, clippers)


def _clip_norm_per_parameter(
    parameters: list[nn.Parameter], max_norm: float, norm_type: float
) -> None:
    """Equivalent to Detectron2's "norm" clipping, in a few kernel launches for all parameters."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norms = torch.stack(torch._foreach_norm(gradients, norm_type))
    torch._foreach_mul_(gradients, (max_norm / (norms + 1e-6)).clamp(max=1).unbind())


def _prepare_gradients(clipper: _GradientClipper | None, optimizer: Any, *_: Any) -> None:
    """Unscale and clip the gradients, and set `optimizer.found_inf`, as a pre-hook of the step."""
    parameters = [
        parameter for parameter in _list_parameters(optimizer) if parameter.grad is not None
    ]
    # GradScaler leaves unscaling to a fused optimizer, but clipping needs the true gradients.
    if getattr(optimizer, "grad_scale", None) is not None:
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        torch._foreach_div_(gradients, optimizer.grad_scale)
        optimizer.grad_scale = None
    total_norm = clip_grad_norm_(parameters, optimizer.defaults["max_norm"], foreach=True)
    if clipper:
        clipper(parameters)
    # A fused optimizer reads this flag on the device and skips the step, as under GradScaler.
    optimizer.found_inf = (~total_norm.isfinite()).float()
