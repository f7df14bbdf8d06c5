"""The training loop, with bfloat16 autocast and distributed data parallelism."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import TrainerBase
from detectron2.solver import build_lr_scheduler
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..checkpoint.serialization import Checkpoint, load_weights_strictly
from ..errors import UserError
from ..modeling.precision import should_use_bfloat16
from ..solver.build import build_optimizer

LOG_PERIOD = 20  # steps

logger = logging.getLogger(__name__)


class Trainer(TrainerBase):
    """A trainer for Detectron2's hooks, which synchronizes with the GPU only to log the losses.

    Attributes:
        next_iter: the number of completed steps.
        uses_autocast: whether the forward pass runs in bfloat16.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module, data_loader: Iterable[Any]) -> None:
        super().__init__()
        self.cfg = cfg
        self.data_loader = data_loader
        self.model = model.train()
        self.optimizer: Any = build_optimizer(cfg, model)
        self.scheduler = build_lr_scheduler(cfg, self.optimizer)
        self.device = next(model.parameters()).device
        self.uses_autocast = cfg.SOLVER.AMP.ENABLED and should_use_bfloat16(model)
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.next_iter = 0
        self._batches: Iterator[Any] | None = None
        self._wrapped_model: nn.Module = self.model
        # For each step since the last log entry: its losses, followed by `optimizer.found_inf`.
        self._pending_metrics: list[Tensor] = []

    @property
    def is_complete(self) -> bool:
        """Whether all SOLVER.MAX_ITER steps have been taken."""
        return self.next_iter == self.max_iter

    def train(self) -> None:
        if comm.get_world_size() > 1:
            device_ids = [self.device.index] if self.device.type == "cuda" else None
            self._wrapped_model = DistributedDataParallel(
                self.model, device_ids, broadcast_buffers=False
            )
        # A run that stopped in its final validation repeats only the hooks of the last step.
        self.start_iter = min(self.next_iter, self.max_iter - 1)
        try:
            super().train(self.start_iter, self.max_iter)
        finally:
            self._batches = None  # Stops the loader's workers, even if a traceback is kept.
            self._hooks.clear()  # Their reference cycles would keep the model in memory.

    def run_step(self) -> None:
        if self.iter < self.next_iter:
            return
        if self._batches is None:
            self._batches = iter(self.data_loader)
        start_time = time.perf_counter()
        batch = next(self._batches)
        self.storage.put_scalar("data_time", time.perf_counter() - start_time)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_autocast):
            loss_dict = self._wrapped_model(batch)
        losses = torch.stack(list(loss_dict.values()))
        self.optimizer.zero_grad()
        losses.sum().backward()
        self._set_learning_rates()
        self.optimizer.step()
        self.next_iter = self.iter + 1
        self._pending_metrics.append(torch.cat([losses.detach(), self.optimizer.found_inf[None]]))
        if self.next_iter % LOG_PERIOD == 0 or self.is_complete:
            self._log_losses(list(loss_dict))

    def state_dict(self) -> Checkpoint:
        """Return the state that resuming needs in addition to the model's weights."""
        return {"optimizer": self.optimizer.state_dict(), "iteration": self.next_iter - 1}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        """Restore the weights, the optimizer's state and the step count from model_last.pth."""
        load_weights_strictly(self.model, checkpoint, "The run's last checkpoint")
        stored_state = checkpoint["optimizer"]
        current_groups = self.optimizer.state_dict()["param_groups"]
        if _summarize_groups(stored_state["param_groups"]) != _summarize_groups(current_groups):
            raise UserError(
                "A resumed run must keep its SOLVER.OPTIMIZER, its frozen layers, and which layers "
                "have equal learning rates and weight decays."
            )
        # The hyperparameters come from the config, which may have changed.
        self.optimizer.load_state_dict(stored_state | {"param_groups": current_groups})
        self.next_iter = checkpoint["iteration"] + 1

    def _set_learning_rates(self) -> None:
        """Compute them from the step index alone, so that a resumed run may change MAX_ITER."""
        self.scheduler.last_epoch = self.iter
        learning_rates = self.scheduler.get_lr()
        for group, learning_rate in zip(self.optimizer.param_groups, learning_rates):
            group["lr"] = learning_rate
        self.storage.put_scalar("lr", max(learning_rates), smoothing_hint=False)

    def _log_losses(self, loss_names: list[str]) -> None:
        """Store each loss's mean over all processes and the applied steps since the last call."""
        metrics = torch.cat(comm.all_gather(torch.stack(self._pending_metrics).cpu()))
        self._pending_metrics.clear()
        losses = metrics[:, :-1]  # (steps x processes, losses)
        is_skipped = metrics[:, -1] != 0
        is_applied = losses.isfinite().all(1) & ~is_skipped
        if not is_applied.any():
            raise UserError(
                f"The loss is not finite at step {self.next_iter}. The non-finite steps did not "
                "change the weights. Train again with a lower SOLVER.BASE_LR."
            )
        if skipped_count := int(is_skipped.sum()) // comm.get_world_size():
            logger.warning(
                "Steps skipped before step %d, as their gradients were not finite: %d.",
                self.next_iter,
                skipped_count,
            )
            self.storage.put_scalar("skipped_steps", skipped_count, smoothing_hint=False)
        mean_losses = losses[is_applied].mean(0).tolist()
        self.storage.put_scalars(
            total_loss=sum(mean_losses), **dict(zip(loss_names, mean_losses)), smoothing_hint=False
        )


def _summarize_groups(parameter_groups: list[dict[str, Any]]) -> list[tuple[bool, int]]:
    """Return, for each parameter group, whether it is AdamW's, and its parameter count."""
    return [("betas" in group, len(group["params"])) for group in parameter_groups]
