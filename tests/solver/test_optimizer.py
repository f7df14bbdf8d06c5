import pytest
import torch
from detectron2.solver import build_optimizer as build_detectron2_optimizer

from mp_polarmask import UserError, build_optimizer, get_config
from mp_polarmask.config import AUTO


@pytest.mark.parametrize("key", ["SOLVER.BASE_LR", "SOLVER.BACKBONE_LR_FACTOR"])
@pytest.mark.parametrize("value", [AUTO, -1, -0.5])
def test_build_optimizer_rejects_unresolved_or_negative_rates(key, value):
    with pytest.raises(UserError, match=key):
        build_optimizer(get_config("polarmask_R_50_FPN_1x", [key, value]), torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("is_clipped", "clip_type", "clip_value"),
    [(False, "value", 1.0), (True, "value", 0.01), (True, "norm", 0.05)],
)
def test_sgd_steps_match_detectron2(is_clipped, clip_type, clip_value):
    settings = ["SOLVER.BIAS_LR_FACTOR", 2, "SOLVER.WEIGHT_DECAY", 0.1]
    settings += ["SOLVER.WEIGHT_DECAY_NORM", 0.5, "SOLVER.WEIGHT_DECAY_BIAS", 0.3]
    cfg = get_config("polarmask_R_50_FPN_1x", settings)
    cfg.SOLVER.CLIP_GRADIENTS.update(ENABLED=is_clipped, CLIP_TYPE=clip_type, CLIP_VALUE=clip_value)

    def train_weights(optimizer_builder):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.GroupNorm(2, 4))
        optimizer = optimizer_builder(cfg, model)
        for _ in range(3):
            optimizer.zero_grad()
            (model(torch.rand(1, 3, 4, 4)) - 1).square().sum().backward()
            optimizer.step()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    expected_weights = train_weights(build_detectron2_optimizer)
    assert torch.allclose(train_weights(build_optimizer), expected_weights, atol=1e-5)


@pytest.mark.parametrize(("gradient", "expected_update"), [(1.0, 0.01), (5.0, 0.02)])
def test_optimizer_clips_unscaled_gradients_under_grad_scaler(gradient, expected_update):
    settings = ["SOLVER.MAX_GRADIENT_NORM", 2, "SOLVER.WEIGHT_DECAY", 0]
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = build_optimizer(get_config("polarmask_R_50_FPN_1x", settings), model)
    initial_weight = model.weight.item()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(gradient * model.weight.sum()).backward()
    scaler.step(optimizer)
    assert initial_weight - model.weight.item() == pytest.approx(expected_update, abs=1e-6)


def test_muon_skips_non_finite_step_and_orthogonalizes_the_next():
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(16, 24, 3)
    settings = ["SOLVER.MAX_ITER", 9, "SOLVER.WARMUP_ITERS", 0, "SOLVER.WEIGHT_DECAY", 0]
    optimizer = build_optimizer(get_config("finetune_R_18", settings), torch.nn.Sequential(conv))

    def compute_update(gradient):
        initial_weight = conv.weight.detach().clone()
        conv.weight.grad = gradient.clone()
        conv.bias.grad = torch.ones(24)
        optimizer.step()
        return initial_weight - conv.weight.detach()

    assert not compute_update(torch.nan * torch.randn_like(conv.weight)).any()
    gradient = torch.randn_like(conv.weight) * torch.logspace(-1.5, 0, 24).view(-1, 1, 1, 1)
    update = compute_update(gradient)
    singular_values = torch.linalg.svdvals(update.flatten(1))
    assert singular_values.max() < 2 * singular_values.min()
    assert (update * gradient).sum() > 0
