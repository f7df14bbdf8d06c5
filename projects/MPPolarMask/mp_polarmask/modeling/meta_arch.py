"""The MPPolarMask meta-architecture: preprocessing, the forward pass and the losses."""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.structures import Instances
from torch import Tensor, nn

from ..config import clone_mutable_config, get_option, reject_unsupported_keys
from ..config.auto_values import (
    BACKBONE,
    COARSE_LEVELS,
    MASK_KEYS,
    VIT_NAME,
    require_resolved,
    set_auto_value,
    set_fallback_values,
)
from ..config.unsupported import reject_rcnn_keys
from ..errors import UserError
from ..ops import WinogradMode, copy_to_device
from .backbone.fpn import PolarFPN
from .candidate_selection import Decoder, TopKLimits
from .criterion import Criterion
from .ground_truth import GroundTruth
from .instance_decoder import Features, InstanceDecoder
from .label_assignment import ASSIGNERS
from .mask_head import EmbeddingMaskHead
from .polar_head import MPHead
from .postprocessing import ImageSize, ModelInput
from .ray_refiner import FineMap, Refiner
from .state_dict_migration import migrate_keys_before_load
from .trainer_validator import TrainerValidator
from .training_batch import TrainingBatch
from .weight_validator import WeightValidator


@META_ARCH_REGISTRY.register()
class MPPolarMask(nn.Module):
    """Instance segmentation by polar contours.

    Its components make it PolarMask, MP-PolarMask, `plus` (with a refiner), or a model that
    predicts masks from embeddings (with a mask head).
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        in_features: Sequence[str],
        head: MPHead,
        criterion: Criterion,
        decoder: Decoder,
        assembly: str,
        assigner: str,
        positives_per_image: int,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        fine_map: FineMap | None = None,
        refiner: Refiner | None = None,
        mask_head: EmbeddingMaskHead | None = None,
        pretrained: str = "",
        expects_checkpoint: bool = False,
        trainer_validator: TrainerValidator | None = None,
        compiles_training: bool = False,
        supervises_boxes: bool = False,
    ) -> None:
        """
        Args:
            in_features: the names of the pyramid levels that `head` reads, finest first.
            assembly: "star", "sequence", "union" or "envelope", as for the config key ASSEMBLY.
            assigner: "static", "dynamic" or "covering", as for the config key ASSIGNER.
            positives_per_image: the maximum number of positive locations per image, averaged over
                a batch, for all losses except the classification loss.
            fine_map: required by the refiner and the mask head.
            pretrained: the Hugging Face hub name of ImageNet weights for the backbone.
            expects_checkpoint: training raises an error until a checkpoint with the backbone's
                weights is loaded.
            trainer_validator: checks that the training loop applies the config.
            compiles_training: in training, run `extract_features` through `torch.compile`.
            supervises_boxes: instances with `gt_is_box` supervise only their class and extent.
        """
        super().__init__()
        self.backbone = backbone
        self.in_features = list(in_features)
        self.head = head
        self.criterion = criterion
        self.decoder = decoder
        self.assign_labels = get_option("ASSIGNER", assigner, ASSIGNERS)
        self.positives_per_image = positives_per_image
        self.fine_map = fine_map
        self.refiner = refiner
        self.mask_head = mask_head
        self.instance_decoder = InstanceDecoder(head, decoder, assembly, refiner, mask_head)
        self.register_buffer("pixel_mean", torch.tensor(list(pixel_mean)).view(3, 1, 1), False)
        self.register_buffer("pixel_std", torch.tensor(list(pixel_std)).view(3, 1, 1), False)
        # Hooks run in order, and the validator's must see the current keys.
        self.register_load_state_dict_pre_hook(migrate_keys_before_load)
        self.weight_validator = WeightValidator(self, pretrained, expects_checkpoint)
        self.trainer_validator = trainer_validator
        self.compiles_training = compiles_training
        self.supervises_boxes = supervises_boxes
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        reject_unsupported_keys(cfg, "model")
        reject_rcnn_keys(cfg)
        mask_keys = [key for key in MASK_KEYS if key.startswith("MODEL.")]
        require_resolved(cfg, [BACKBONE, VIT_NAME, *mask_keys])
        cfg = clone_mutable_config(cfg)
        set_fallback_values(cfg)
        model_cfg = cfg.MODEL.MP_POLARMASK
        if cfg.DATASETS.BOX_SUPERVISION and model_cfg.CARVING.ENABLED:
            raise UserError("DATASETS.BOX_SUPERVISION needs CARVING.ENABLED False.")
        set_auto_value(cfg, COARSE_LEVELS, _count_coarse_levels(model_cfg.IN_FEATURES))
        backbone = build_backbone(cfg)
        shapes = backbone.output_shape()
        levels = [get_option("IN_FEATURES", name, shapes) for name in model_cfg.IN_FEATURES]
        instance_decoder = InstanceDecoder.from_config(cfg, levels)
        if (
            model_cfg.ASSEMBLY == "envelope"
            and model_cfg.IN_FEATURES == ["p3"]
            and isinstance(backbone, PolarFPN)
            and "p2" not in shapes
        ):
            backbone.disable_coarse_outputs()
        needs_fine_map = instance_decoder.refiner or instance_decoder.mask_head
        return vars(instance_decoder) | {
            "backbone": backbone,
            "in_features": model_cfg.IN_FEATURES,
            "criterion": Criterion(cfg, instance_decoder.head.first_aux_contour),
            "assigner": model_cfg.ASSIGNER,
            "positives_per_image": model_cfg.POSITIVES_PER_IMAGE,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "fine_map": FineMap(cfg, shapes) if needs_fine_map else None,
            "pretrained": "" if cfg.MODEL.WEIGHTS else cfg.MODEL.BACKBONE.PRETRAINED,
            "expects_checkpoint": bool(cfg.MODEL.WEIGHTS),
            "trainer_validator": TrainerValidator(cfg),
            "compiles_training": cfg.SOLVER.COMPILE,
            "supervises_boxes": cfg.DATASETS.BOX_SUPERVISION,
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def forward(self, batched_inputs: Any) -> Any:
        """Run Detectron2's model interface.

        Args:
            batched_inputs: a list in Detectron2's input format or, in training, a `TrainingBatch`.

        Returns:
            In training, the losses by name. Otherwise one `{"instances": Instances}` per image.
        """
        if not self.training:
            return self.predict(batched_inputs, self.decoder.limits)
        self.weight_validator.validate_for_training()
        if isinstance(batched_inputs, TrainingBatch):
            images = self._normalize_batch(batched_inputs)
            ground_truth = batched_inputs.targets
            is_polar_mapper = True
        else:
            images = self.batch_images(batched_inputs)
            ground_truth = GroundTruth.from_inputs(batched_inputs)
            is_polar_mapper = "crowds" in batched_inputs[0]
        if self.supervises_boxes and not is_polar_mapper:
            raise UserError(
                "DATASETS.BOX_SUPERVISION needs PolarDatasetMapper. Other mappers drop `is_box`, "
                "so the boxes would train rectangular masks."
            )
        if self.trainer_validator is not None:
            self.trainer_validator.validate_batch(ground_truth.classes, is_polar_mapper)
        extract_features: Callable[..., Features] = type(self).extract_features
        if self.compiles_training:
            extract_features = _compile_once(extract_features)
        uses_winograd = images.is_cpu and not self.compiles_training
        with WinogradMode() if uses_winograd else nullcontext():
            features = extract_features(self, images)
        with torch.autocast(self.device.type, enabled=False):
            return self.losses(features, ground_truth.to(self.device))

    def predict(
        self,
        batched_inputs: Sequence[ModelInput],
        limits: TopKLimits,
        mask_format: str = "bitmask",
        features: Features | None = None,
    ) -> list[dict[str, Instances]]:
        """Run inference with explicit limits, and return one `{"instances": Instances}` per image.

        Args:
            mask_format: one of `MASK_FORMATS`.
            features: the result of `extract_features` for these inputs, if already computed.
        """
        self.weight_validator.validate_for_inference()
        features = features or self.extract_features(self.batch_images(batched_inputs))
        return self.instance_decoder.predict_instances(
            features, batched_inputs, limits, mask_format
        )

    def get_half_precision_modules(self) -> list[nn.Module]:
        """Return the submodules that may run in half precision. Geometry needs float32."""
        modules = [module for module in (self.backbone, self.head, self.fine_map) if module]
        for component in (self.refiner, self.mask_head):
            if component is not None:
                modules += component.get_half_precision_modules()
        return modules

    @property
    def size_multiple(self) -> int:
        """The number of pixels of which a batch's height and width are a multiple."""
        return max(self.backbone.size_divisibility, 1)

    def compute_padded_size(self, images: Sequence[Tensor]) -> ImageSize:
        """Return the height and width of the batch that holds `(3, H, W)` images."""
        multiple = self.size_multiple
        height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
        return height + -height % multiple, width + -width % multiple

    def batch_images(self, batched_inputs: Sequence[ModelInput]) -> Tensor:
        """Normalize the inputs' `(3, H, W)` images into one padded, channels-last batch."""
        images = [inputs["image"] for inputs in batched_inputs]
        height, width = self.compute_padded_size(images)
        batch = self.pixel_mean.new_zeros(len(images), height, width, 3).permute(0, 3, 1, 2)
        for destination, image in zip(batch, images):
            self._write_normalized(destination, image)
        return batch

    def _normalize_batch(self, batch: TrainingBatch) -> Tensor:
        """Return what `batch_images` gives for the inputs that `batch` was collated from."""
        images = batch.images.permute(0, 3, 1, 2)
        max_height, max_width = images.shape[2:]
        height, width = self.compute_padded_size([images[0]])
        normalized = self.pixel_mean.new_zeros(len(images), height, width, 3).permute(0, 3, 1, 2)
        self._write_normalized(normalized, images)
        for index, (height, width) in enumerate(batch.image_sizes):
            if (height, width) != (max_height, max_width):
                normalized[index, :, height:].zero_()
                normalized[index, :, :, width:].zero_()
        return normalized

    def _write_normalized(self, destination: Tensor, images: Tensor) -> None:
        """Normalize `(..., 3, H, W)` images into the top left of a channels-last `destination`."""
        height, width = images.shape[-2:]
        pixels = destination[..., :height, :width].copy_(copy_to_device(images, self.device))
        # Complete rows are vectorized on a CPU. A broadcast over three channels is not.
        rows = pixels.movedim(-3, -1).view(*images.shape[:-3], height, 3 * width)
        rows.sub_(self.pixel_mean.flatten().repeat(width))
        rows.div_(self.pixel_std.flatten().repeat(width))

    def extract_features(self, batch: Tensor) -> Features:
        """Run the dense network on a normalized `(B, 3, H, W)` batch."""
        batch = batch.to(next(self.head.parameters()).dtype)
        pyramid = self.backbone(batch)
        levels = [pyramid[name] for name in self.in_features]
        maps = self.head(levels)
        fine_map = phi_map = None
        if self.fine_map is not None:
            fine_map = self.fine_map(pyramid[self.fine_map.in_feature], levels[0])
        if self.mask_head is not None:
            phi_map = self.mask_head(fine_map, batch, maps.get_finest_features())
        return Features(maps, None if fine_map is None else fine_map.float(), phi_map)

    def losses(self, features: Features, ground_truth: GroundTruth) -> dict[str, Tensor]:
        """Assign labels, decode the positive locations and return the weighted losses by name."""
        maps = features.maps
        criterion = self.criterion
        with torch.no_grad():
            positives = self.assign_labels(maps, ground_truth)
        losses = {"loss_cls": criterion.compute_class_loss(maps, ground_truth, positives)}
        if self.supervises_boxes:
            is_box = ground_truth.is_box
            if is_box is None:
                is_box = torch.zeros_like(ground_truth.classes, dtype=torch.bool)
            box_positives = positives.select_instances(is_box)
            losses["loss_extent"] = criterion.compute_extent_loss(maps, ground_truth, box_positives)
            positives = positives.select_instances(~is_box)

        positives = positives.sample_subset(self.positives_per_image * len(maps.class_logits))
        proposals = self.instance_decoder.predict_proposals(
            features, positives.batch_indices, positives.location_indices
        )
        targets = criterion.compute_ray_targets(ground_truth, positives, proposals)
        mask_ious = None
        if criterion.mask_criterion is not None:
            polygons = self.instance_decoder.assemble_polygons(proposals.contours)
            mask_ious, mask_losses = criterion.mask_criterion(
                ground_truth,
                positives,
                proposals,
                targets,
                polygons,
                self.mask_head,
                features.phi_map,
            )
            losses |= mask_losses
        return losses | criterion.compute_polar_losses(
            maps, ground_truth, positives, proposals, targets, mask_ious
        )


@cache
def _compile_once(function: Callable[..., Features]) -> Callable[..., Features]:
    """Cache the compiled function outside the model, which then stays copyable and picklable."""
    return torch.compile(function)


def _count_coarse_levels(in_features: Sequence[str]) -> int:
    """Return the number of levels above P5 that a pyramid needs to provide `in_features`."""
    levels = [int(name[1:]) for name in in_features if re.fullmatch(r"p\d+", name)]
    return max([5, *levels]) - 5
