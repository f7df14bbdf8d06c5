"""The per-instance stages of the model, which follow the dense network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor, nn

from ..config import get_option
from ..errors import UserError
from ..ops import copy_to_device
from .assembly import ASSEMBLIES
from .candidate_selection import Decoder, TopKLimits
from .coarse_mask_nms import apply_coarse_mask_nms
from .mask_head import ContourMaskHead, EmbeddingMaskHead
from .mask_nms import apply_mask_nms
from .polar_contours import PolarContours
from .polar_head import POLAR_HEAD_REGISTRY, DenseMaps, MPHead, Proposals
from .postprocessing import Detections, ModelInput, Placement, build_instances
from .ray_refiner import Refiner

# Refinement takes about 0.2 MB per detection. A CPU is fastest on chunks that fit in its cache.
_REFINEMENT_CHUNK_SIZES = {"cpu": 128, "cuda": 4096}
_MIN_CONFIDENT_SCORE = 0.4  # Above it, an instance competes with others for mask locations.


@dataclass
class Features:
    """The outputs of the dense network. Exported graphs name their tensors after the fields."""

    maps: DenseMaps
    fine_map: Tensor | None  # (B, C, H / 4, W / 4), in float32
    phi_map: Tensor | None  # (B, D + 1, H / stride, W / stride), at the mask head's stride

    def compute_checksum(self) -> Tensor:
        """Return a scalar that is not finite if the network overflowed."""
        maps = self.maps
        outputs = [maps.class_logits, maps.quality_logits, maps.main_rays]
        outputs += [output for output in (self.fine_map, self.phi_map) if output is not None]
        return torch.stack([output.sum(dtype=torch.float32) for output in outputs]).sum()


@dataclass
class InstanceDecoder:
    """Decodes `Features` into instances. It has no backbone, so an ONNX runtime can supply them."""

    head: MPHead
    decoder: Decoder
    assembly: str  # a key of ASSEMBLIES
    refiner: Refiner | None
    mask_head: EmbeddingMaskHead | None

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shapes: Sequence[ShapeSpec]) -> Self:
        """Build the components, for pyramid levels with `input_shapes`."""
        model_cfg = cfg.MODEL.MP_POLARMASK
        head_class = get_option("HEAD.NAME", model_cfg.HEAD.NAME, dict(POLAR_HEAD_REGISTRY))
        head = head_class(cfg, input_shapes)
        uses_hulls = model_cfg.ASSEMBLY == "envelope"
        if uses_hulls and (model_cfg.REFINER.STEPS or not model_cfg.CARVING.ENABLED):
            raise UserError('ASSEMBLY "envelope" needs CARVING.ENABLED True and REFINER.STEPS [].')
        refiner = Refiner(cfg) if model_cfg.REFINER.STEPS else None
        mask_head_class = EmbeddingMaskHead if uses_hulls else ContourMaskHead
        mask_head = mask_head_class(cfg) if model_cfg.CARVING.ENABLED else None
        return cls(head, Decoder(cfg), model_cfg.ASSEMBLY, refiner, mask_head)

    def __post_init__(self) -> None:
        get_option("ASSEMBLY", self.assembly, ASSEMBLIES)

    @property
    def layers(self) -> nn.Module:
        """The modules whose weights decoding reads, under their names in `MPPolarMask`."""
        modules = {"refiner": self.refiner, "mask_head": self.mask_head}
        return nn.ModuleDict({name: module for name, module in modules.items() if module})

    def predict_instances(
        self,
        features: Features,
        batched_inputs: Sequence[ModelInput],
        limits: TopKLimits,
        mask_format: str,
    ) -> list[dict[str, Instances]]:
        """Decode and postprocess a batch into Detectron2's model output format.

        Args:
            batched_inputs: the inputs of `features`. A tile of a larger image has a "placement".
            mask_format: one of `MASK_FORMATS`.
        """
        device = features.maps.features.device
        sizes = torch.tensor([inputs["image"].shape[:0:-1] for inputs in batched_inputs])
        image_sizes = copy_to_device(sizes, device)
        placements = [Placement.from_input(inputs) for inputs in batched_inputs]
        threshold = self.decoder.get_score_threshold(limits)
        max_detections = limits.max_detections
        for attempt in limits.iterate_attempts():
            with torch.autocast(device.type, enabled=False):
                detections = self.decode_instances(features, image_sizes, attempt)
            results = build_instances(
                detections, placements, threshold, mask_format, max_detections
            )
            is_full = min(map(len, results)) == max_detections
            if attempt == limits or is_full or not detections.is_truncated:
                break
        return [{"instances": instances} for instances in results]

    def decode_instances(
        self, features: Features, image_sizes: Tensor, limits: TopKLimits
    ) -> Detections:
        """Select candidates, refine them, predict their masks and suppress duplicates.

        Args:
            image_sizes: `(B, 2)`, each image's width and height before padding.
        """
        candidates = self.decoder(features.maps, image_sizes, limits)
        shape = candidates.location_indices.shape  # (B, D)
        batch_indices = torch.arange(shape[0], device=image_sizes.device)
        batch_indices = batch_indices[:, None].expand(shape).flatten()
        location_indices = candidates.location_indices.flatten()
        contours, mean_radii, quality_logits = self._predict_contours(
            features, batch_indices, location_indices
        )
        squared_scores = candidates.probabilities.flatten() * quality_logits.sigmoid()
        classes = candidates.classes
        polygons = self.assemble_polygons(contours)

        mask_logits = None
        if (mask_head := self.mask_head) is not None and (phi_map := features.phi_map) is not None:
            max_overlap = self.decoder.nms_threshold
            instance_features = features.maps.features[batch_indices, location_indices].float()
            seeds = mask_head.compute_seeds(
                phi_map, batch_indices, contours, mean_radii, instance_features
            )
            is_confident = None
            if mask_head.uses_hulls:
                squared_scores, classes, seeds = apply_coarse_mask_nms(
                    mask_head,
                    phi_map,
                    features.maps,
                    seeds,
                    contours,
                    polygons,
                    squared_scores,
                    max_overlap,
                )
                polygons = polygons * (squared_scores > 0)[:, None, None, None]
                is_confident = squared_scores > _MIN_CONFIDENT_SCORE**2
            mask_logits, locations = mask_head.predict_mask_logits(
                phi_map, seeds, contours, mean_radii, polygons, is_confident
            )
            if mask_head.uses_hulls:
                # The first NMS compared coarse masks, from before it updated the seeds.
                is_in_mask = mask_logits.logits[locations.packed_indices] > 0
                location_count = phi_map[:, 0].numel()
                squared_scores = squared_scores * apply_mask_nms(
                    locations, is_in_mask, squared_scores, classes, location_count, max_overlap
                )
            mask_logits.rois = mask_logits.rois.unflatten(0, shape)

        scores = squared_scores.view(shape).sqrt()
        classes = classes.view(shape)
        polygons = polygons.unflatten(0, shape)
        if mask_logits is None:
            scores = self.decoder.polygon_nms.suppress_scores(
                polygons, scores, classes, image_sizes, self.decoder.get_score_threshold(limits)
            )
        return Detections(
            scores=scores,
            classes=classes,
            centers=contours.centers.unflatten(0, shape),
            ray_ends=contours.compute_vertices().unflatten(0, shape),
            polygons=polygons,
            mask_logits=mask_logits,
            is_truncated=candidates.is_truncated,
            checksum=features.compute_checksum() + contours.rays.sum() + quality_logits.sum(),
        )

    def assemble_polygons(self, contours: PolarContours) -> Tensor:
        """Return the `(M, P, V, 2)` polygons of the configured assembly."""
        return ASSEMBLIES[self.assembly](contours)

    def predict_proposals(
        self, features: Features, batch_indices: Tensor, location_indices: Tensor
    ) -> Proposals:
        """Decode the proposals at `(M,)` locations, and refine them if there is a refiner."""
        proposals = self.head.decode_proposals(features.maps, batch_indices, location_indices)
        if self.refiner is None:
            return proposals
        return self.refiner(features.fine_map, proposals, features.maps.features.dtype)

    def _predict_contours(
        self, features: Features, batch_indices: Tensor, location_indices: Tensor
    ) -> tuple[PolarContours, Tensor, Tensor]:
        """Return the final contours, mean radii and quality logits, computed in chunks."""
        chunks = [(batch_indices, location_indices)]
        if not torch.compiler.is_exporting():
            device_type = batch_indices.device.type
            chunk_size = _REFINEMENT_CHUNK_SIZES.get(device_type, _REFINEMENT_CHUNK_SIZES["cpu"])
            chunks = list(zip(batch_indices.split(chunk_size), location_indices.split(chunk_size)))
        results = []
        for chunk in chunks:
            proposals = self.predict_proposals(features, *chunk)
            logits = proposals.refined_quality_logits
            if logits is None:
                logits = features.maps.quality_logits[chunk]
            results.append(
                (proposals.centers, proposals.contours.rays, proposals.mean_radii, logits)
            )
        centers, rays, mean_radii, quality_logits = map(torch.cat, zip(*results))
        return PolarContours(centers, rays), mean_radii, quality_logits
