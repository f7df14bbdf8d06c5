"""Runs SAM or SAM 2, through `transformers`, on batches of images and box prompts."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ..errors import UserError
from ..modeling.precision import should_use_bfloat16

INSTALL_COMMAND = "pip install transformers"
PIXEL_MEAN = (123.675, 116.28, 103.53)
_PIXEL_STD = (58.395, 57.12, 57.375)
# SAM 2 was trained at 1,024 pixels, which takes three times as long. At this size, its attention
# windows of 14 tokens need no padding.
_SAM2_INPUT_SIZE = 672
# (images, prompts)
_GPU_BATCH_SIZES = {"sam": (2, 32), "sam2": (16, 64)}
_CPU_BATCH_SIZES = (1, 4)


def is_sam_installed() -> bool:
    return find_spec("transformers") is not None


class Sam:
    """
    Attributes:
        input_size: the width and height of the model's input, in pixels.
        keeps_aspect_ratio: whether the model was trained on padded images, or on stretched ones.
    """

    def __init__(self, name: str, device: str) -> None:
        """`name` is a Hugging Face hub name, or a directory."""
        self.model = _load_model(name).eval().to(device)
        self.device = torch.device(device)
        self.input_size: int = self.model.config.prompt_encoder_config.image_size
        model_type = self.model.config.model_type
        self.keeps_aspect_ratio: bool = model_type == "sam"
        self.is_on_gpu = self.device.type == "cuda"
        self.image_batch_size, self.prompt_batch_size = (
            _GPU_BATCH_SIZES[model_type] if self.is_on_gpu else _CPU_BATCH_SIZES
        )
        self.autocast = partial(
            torch.autocast,
            self.device.type,
            torch.bfloat16,
            enabled=should_use_bfloat16(self.model),
        )
        # In bfloat16, the positional encoding would round coordinates to 1/256 of the input.
        for module in (self.model.prompt_encoder, self.model.shared_image_embedding):
            module.forward = self.autocast(enabled=False)(module.forward)

    @torch.no_grad()
    def predict_logits(
        self, pixels: np.ndarray, boxes: np.ndarray, batch_indices: np.ndarray
    ) -> Iterator[tuple[np.ndarray, float]]:
        """Encode each image once, and yield each box's mask logits and predicted IoU.

        Args:
            pixels: uint8 RGB, `(B, input_size, input_size, 3)`.
            boxes: `(N, 4)`, XYXY in input pixels.
            batch_indices: `(N,)`, each box's image.

        Yields:
            Square logits that cover the entire input, and an IoU from 0 to 1.
        """
        prompts = torch.from_numpy(boxes).float().to(self.device)
        image_indices = torch.from_numpy(batch_indices).to(self.device)
        images = torch.from_numpy(pixels).to(self.device)
        images = (images - prompts.new_tensor(PIXEL_MEAN)) / prompts.new_tensor(_PIXEL_STD)
        with self.autocast():
            features = self.model.get_image_embeddings(images.permute(0, 3, 1, 2))
        for indices in torch.arange(len(boxes), device=self.device).split(self.prompt_batch_size):
            # On a GPU, every call has the same shape, because each new shape selects kernels again.
            padding = self.prompt_batch_size - len(indices) if self.is_on_gpu else 0
            padded_indices = F.pad(indices, (0, padding))
            rows = image_indices[padded_indices]
            embeddings = (
                [x[rows] for x in features] if isinstance(features, list) else features[rows]
            )
            with self.autocast():
                output = self.model(
                    image_embeddings=embeddings,
                    input_boxes=prompts[padded_indices, None],
                    multimask_output=False,
                )
            logits = output.pred_masks[: len(indices), 0, 0].float().cpu().numpy()
            yield from zip(logits, output.iou_scores[: len(indices), 0, 0].clamp(0, 1).tolist())


def _load_model(name: str) -> Any:
    if not is_sam_installed():
        raise UserError(f"Making masks from boxes needs `{INSTALL_COMMAND}`.")
    from transformers import PreTrainedConfig, Sam2Config, Sam2Model, SamModel

    model: Any
    try:
        settings, _ = PreTrainedConfig.get_config_dict(name)
        model_type = settings.pop("model_type", None)
        if model_type == "sam":
            model = SamModel.from_pretrained(name, dtype=torch.float32)
        elif model_type in ("sam2", "sam2_video"):
            config: Any = Sam2Config.from_dict(settings)
            sizes = [[_SAM2_INPUT_SIZE // stride] * 2 for stride in (4, 8, 16)]
            config.vision_config.backbone_feature_sizes = sizes
            config.prompt_encoder_config.image_size = _SAM2_INPUT_SIZE
            config.mask_decoder_config.dynamic_multimask_via_stability = False
            model = Sam2Model.from_pretrained(name, config=config, dtype=torch.float32)
        else:
            raise ValueError(f"its model_type is {model_type!r}, not sam, sam2 or sam2_video.")
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load the SAM {name}: {error}\nWithout a connection, name a directory with the "
            "model as DATASETS.SAM_MODEL, or as --model of `annotate`. `--boxes ignore` trains "
            "without the objects that have only a box."
        ) from error
    return model
