"""A pretrained ViT for semantic features, with a ResNet's first stages for precise boundaries."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor

from ...config import clone_mutable_config
from ...config.auto_values import TOKEN_STRIDE, get_resolved_value
from ...errors import UserError
from .resnet import build_resnet
from .timm_backbone import STAGE_STRIDES

_RESNET_STAGES = ["res2", "res3"]
_DEFAULT_TOKEN_STRIDE = 16
# In tokens per dimension. Windowed attention keeps the cost linear in the pixel count.
_MAX_WINDOW_SIZE = 32


class VitBackbone(Backbone):
    """Any plain timm ViT beside a convolutional backbone, with outputs "res2" to "res5".

    "res2" is convolutional, "res3" concatenates both kinds of features, and "res4" and "res5" are
    resampled from the ViT's tokens.

    Args:
        name: the timm model's name, with or without the prefix "timm/".
        fine: the convolutional backbone, which outputs "res2" and "res3".
        pixel_mean: the RGB mean that the detector has subtracted from its input.
        pixel_std: the RGB standard deviation that the detector has divided its input by.
        token_stride: input pixels per token. The image is resized to match the ViT's patch size.
        trained_blocks: how many of the ViT's last blocks are trainable. The rest is frozen.
    """

    pixel_scale: Tensor
    pixel_offset: Tensor

    @configurable
    def __init__(
        self,
        *,
        name: str,
        fine: Backbone,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        token_stride: int = _DEFAULT_TOKEN_STRIDE,
        trained_blocks: int = 0,
    ) -> None:
        import timm  # Its import takes a second, and other backbones do not need it.

        super().__init__()
        name = name.removeprefix("timm/")
        self.name = name
        self.fine = fine
        self.token_stride = token_stride
        self.vit = cast(
            Any,
            timm.create_model(name, num_classes=0, global_pool="") if timm.is_model(name) else None,
        )
        if type(self.vit) is not timm.models.VisionTransformer or self.vit.pos_embed is None:
            raise UserError(
                f"{name!r} is not a plain ViT: a timm VisionTransformer with absolute position "
                "embeddings. See timm.list_models('vit_*')."
            )
        depth = len(self.vit.blocks)
        self.vit.requires_grad_(False)
        self.vit.blocks[max(depth - trained_blocks, 0) :].requires_grad_()

        # Converts the detector's input normalization to the one that the ViT was trained with.
        pretrained_cfg: Any = self.vit.pretrained_cfg
        vit_mean, vit_std = (255 * torch.tensor(pretrained_cfg[key]) for key in ("mean", "std"))
        pixel_scale = torch.tensor(pixel_std) / vit_std
        pixel_offset = (torch.tensor(pixel_mean) - vit_mean) / vit_std
        self.register_buffer("pixel_scale", pixel_scale.view(3, 1, 1), persistent=False)
        self.register_buffer("pixel_offset", pixel_offset.view(3, 1, 1), persistent=False)

        # The blocks at one half, three quarters and all of the depth.
        self._output_block_indices = [max(depth * quarters // 4 - 1, 0) for quarters in (2, 3, 4)]
        channels = {stage: shape.channels for stage, shape in fine.output_shape().items()}
        self._out_features = list(STAGE_STRIDES)
        self._out_feature_strides = STAGE_STRIDES
        self._out_feature_channels = channels | {
            "res3": channels["res3"] + self.vit.embed_dim,
            "res4": len(self._output_block_indices) * self.vit.embed_dim,
            "res5": self.vit.embed_dim,
        }

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        cfg = clone_mutable_config(cfg)
        cfg.MODEL.RESNETS.OUT_FEATURES = _RESNET_STAGES
        return {
            "name": cfg.MODEL.VIT.NAME,
            "fine": build_resnet(cfg, input_shape),
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "token_stride": get_resolved_value(cfg, TOKEN_STRIDE, _DEFAULT_TOKEN_STRIDE),
            "trained_blocks": cfg.MODEL.VIT.TRAINED_BLOCKS,
        }

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        stages = self.fine(images)
        token_maps = self._compute_token_maps(images)
        height, width = images.shape[2:]

        def resize_to_stride(token_map: Tensor, stride: int) -> Tensor:
            return F.interpolate(token_map, (height // stride, width // stride), mode="bilinear")

        res3_tokens = resize_to_stride(token_maps[-1], 8).to(stages["res3"].dtype) / 3
        return stages | {
            "res3": torch.cat([stages["res3"], res3_tokens], 1),
            "res4": resize_to_stride(torch.cat(token_maps, 1), 16) / len(token_maps),
            "res5": resize_to_stride(token_maps[-1], 32),
        }

    def _compute_token_maps(self, images: Tensor) -> list[Tensor]:
        """Run the ViT on equal, non-overlapping windows of `(B, 3, H, W)` images.

        Returns:
            The normalized patch tokens of each output block, as a `(B, C, H', W')` map of the full
            image. H' is `H // token_stride`, rounded up to a multiple of the number of window rows,
            and W' likewise.
        """
        vit = self.vit
        batch_size = images.shape[0]
        window_rows, window_height = _split_into_windows(images.shape[2] // self.token_stride)
        window_columns, window_width = _split_into_windows(images.shape[3] // self.token_stride)
        patch_height, patch_width = vit.patch_embed.patch_size
        input_size = (
            window_rows * window_height * patch_height,
            window_columns * window_width * patch_width,
        )
        pixels = F.interpolate(images, input_size, mode="bilinear")
        patches = vit.patch_embed.proj(pixels * self.pixel_scale + self.pixel_offset)
        patches = patches.permute(0, 2, 3, 1).reshape(
            batch_size, window_rows, window_height, window_columns, window_width, -1
        )
        # (B * windows, tokens per window, C)
        tokens = vit.patch_embed.norm(patches.transpose(2, 3).flatten(3, 4).flatten(0, 2))
        tokens = vit.norm_pre(self._add_position_embeddings(tokens, window_height, window_width))
        # On a CPU, bfloat16 doubles the speed of unfused attention; fused attention gains nothing.
        use_fused_attention = not (patches.is_cpu and patches.dtype == torch.bfloat16)
        token_maps = {}
        for index, block in enumerate(vit.blocks):
            block.attn.fused_attn = use_fused_attention
            tokens = block(tokens)
            if index in self._output_block_indices:
                windows = vit.norm(tokens)[:, vit.num_prefix_tokens :].reshape(
                    batch_size, window_rows, window_columns, window_height, window_width, -1
                )
                token_map = windows.transpose(2, 3).flatten(3, 4).flatten(1, 2)
                token_maps[index] = token_map.permute(0, 3, 1, 2)
        return [token_maps[index] for index in self._output_block_indices]

    def _add_position_embeddings(self, tokens: Tensor, height: int, width: int) -> Tensor:
        """Add position embeddings to `(N, height * width, C)` patch tokens, and prepend the class
        and register tokens.

        This is timm's `_pos_embed` without antialiasing, which some ONNX runtimes do not support.
        """
        vit = self.vit
        prefix_count = 0 if vit.no_embed_class else vit.num_prefix_tokens
        grid = vit.pos_embed[:, prefix_count:].unflatten(1, vit.patch_embed.grid_size)
        grid = F.interpolate(grid.permute(0, 3, 1, 2).float(), (height, width), mode="bicubic")
        special_tokens = [token for token in (vit.cls_token, vit.reg_token) if token is not None]
        prefix_tokens = torch.cat([vit.pos_embed[:, :0], *special_tokens], 1)
        if prefix_count:
            prefix_tokens = prefix_tokens + vit.pos_embed[:, :prefix_count]
        parts = prefix_tokens.expand(tokens.shape[0], -1, -1), tokens + grid.flatten(2).mT
        return torch.cat([part.to(vit.pos_embed.dtype) for part in parts], 1)


def _split_into_windows(token_count: int) -> tuple[int, int]:
    """Return the count and size of the fewest equal windows that cover `token_count` tokens."""
    window_count = (token_count + _MAX_WINDOW_SIZE - 1) // _MAX_WINDOW_SIZE
    return window_count, (token_count + window_count - 1) // window_count
