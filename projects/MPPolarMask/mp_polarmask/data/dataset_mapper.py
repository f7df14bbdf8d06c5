from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T

from ..config import clone_mutable_config, get_option
from ..config.auto_values import FLIP, require_resolved, set_auto_value, set_fallback_values
from ..errors import UserError
from .annotations import EdgeAnnotations
from .bit_depth import IntensityNormalizer
from .copy_paste import paste_copies
from .crop_pool import DEFAULT_POOL_BYTES, CropPool
from .dataset_dicts import DatasetDict, load_training_records
from .image_cache import DecodedImage, ImageCache
from .input_images import read_image
from .resizing import get_crop_size
from .transforms import ScaleTranslateTransform, build_augmentations, compose_mosaic


class PolarDatasetMapper(DatasetMapper):
    """`DatasetMapper` for any bit depth, with mosaics, and with polygons and RLE kept exact.

    In addition to `image` and `instances`, it returns the image's `crowds`. Boxes are computed from
    the masks. The mask format "polygon" gives `EdgeMasks`, which can also have holes.
    """

    @configurable
    def __init__(
        self,
        is_train: bool,
        *,
        use_instance_mask: bool = True,
        normalizer: IntensityNormalizer | None = None,
        cache: ImageCache | None = None,
        crops: CropPool | None = None,
        paste_probability: float = 0.0,
        mosaic_probability: float = 0.0,
        mosaic_records: Any = (),
        **arguments: Any,
    ) -> None:
        """
        Args:
            normalizer: converts images of more than 8 bits to uint8.
            cache: holds full images, no larger than augmentation needs them.
            crops: crops a square from each image, before any augmentation.
            paste_probability: the probability of pasting copies of a sample's objects into it.
            mosaic_probability: the probability of a mosaic with three of `mosaic_records`.
            arguments: the other arguments of `DatasetMapper`, such as `augmentations`.
        """
        super().__init__(is_train, use_instance_mask=use_instance_mask, **arguments)
        if self.use_keypoint or self.proposal_topk is not None:
            raise UserError("PolarDatasetMapper supports neither keypoints nor proposals.")
        self.reverses_channels = get_option(
            "INPUT.FORMAT", self.image_format, {"RGB": False, "BGR": True}
        )
        formats = {"polygon": False, "bitmask": True}
        self.gives_bitmasks = get_option("INPUT.MASK_FORMAT", self.instance_mask_format, formats)
        self.normalizer = normalizer or IntensityNormalizer()
        self.cache = cache
        self.crops = crops
        self.paste_probability = paste_probability
        self.mosaic_probability = mosaic_probability
        self.mosaic_records = mosaic_records

    @classmethod
    def from_config(
        cls,
        cfg: CfgNode,
        is_train: bool = True,
        augmentations: Sequence[Any] | None = None,
        mosaic_records: Any = None,
    ) -> dict[str, Any]:
        cfg = clone_mutable_config(cfg)
        set_fallback_values(cfg)
        set_auto_value(cfg, FLIP, "none")  # for `DatasetMapper`, whose augmentations are replaced
        input_cfg = cfg.INPUT
        augmentation_list = (
            build_augmentations(cfg, is_train) if augmentations is None else augmentations
        )
        arguments = super().from_config(cfg, is_train) | {
            "augmentations": augmentation_list,
            "normalizer": IntensityNormalizer.from_config(cfg),
        }
        if not is_train:
            return arguments
        max_bytes = DEFAULT_POOL_BYTES // max(cfg.DATALOADER.NUM_WORKERS, 1)
        if input_cfg.CROP_ZOOM > 0:
            size = max(round(get_crop_size(cfg) / input_cfg.CROP_ZOOM), 1)
            arguments["crops"] = CropPool(size, max_bytes)
        elif augmentations is None and not input_cfg.CROP.ENABLED:
            size = max(int(input_cfg.MAX_SIZE_TRAIN * max(input_cfg.SCALE_JITTER)), 1)
            arguments["cache"] = ImageCache(size, max_bytes // 2)
        require_resolved(cfg, ["INPUT.MOSAIC"])
        if input_cfg.MOSAIC and mosaic_records is None and cfg.DATASETS.TRAIN:
            mosaic_records = load_training_records(cfg)
        return arguments | {
            "paste_probability": input_cfg.COPY_PASTE,
            "mosaic_probability": input_cfg.MOSAIC,
            "mosaic_records": mosaic_records or (),
        }

    def __call__(self, record: DatasetDict) -> DatasetDict:
        source_record = record if self.is_train else record | {"annotations": []}
        record, image, objects = self.load_sample(source_record)
        if np.random.rand() < self.mosaic_probability:
            candidates = self.mosaic_records or [record]
            indices = np.random.randint(len(candidates), size=3).tolist()
            tiles = [self.load_sample(candidates[index])[1:] for index in indices]
            image, objects = compose_mosaic([(image, objects), *tiles])
        if self.paste_probability and np.random.rand() < self.paste_probability:
            image, objects = paste_copies(image, objects)
        item = {key: value for key, value in record.items() if key != "annotations"}
        item["image"] = torch.from_numpy(image.copy()).permute(2, 0, 1)
        if self.is_train:
            item |= objects.to_model_input(*image.shape[:2])
            instances = item["instances"]
            if not self.use_instance_mask:
                instances.remove("gt_masks")
            elif self.gives_bitmasks:
                instances.gt_masks = instances.gt_masks.to_bitmasks()
        return item

    def load_sample(self, record: DatasetDict) -> tuple[DatasetDict, np.ndarray, EdgeAnnotations]:
        """Return a record, its augmented image in `image_format`, and its objects."""
        if self.crops:
            record, image, objects = self.crops.sample_crop(record, self._load_image_and_objects)
        else:
            image, objects = self._load_image_and_objects(record)
        inputs = T.AugInput(image[:, :, ::-1] if self.reverses_channels else image)
        # Clip after each step, or a cropped part of an object would reappear in later padding.
        for augment in self.augmentations.augs:
            transform = augment(inputs)
            if not isinstance(transform, (T.NoOpTransform, T.ColorTransform)):
                objects = objects.apply_transform(transform).clip_to_image(
                    *inputs.image.shape[1::-1]
                )
            if isinstance(transform, T.HFlipTransform):
                # It returns a reversed view, which NumPy copies ten times as slowly as OpenCV.
                inputs.image = cv2.flip(inputs.image[:, ::-1], 1)
        return record, inputs.image, objects

    def _load_image_and_objects(self, record: DatasetDict) -> tuple[np.ndarray, EdgeAnnotations]:
        image, annotated_size = (
            self.cache.read_image(record, self._read_image)
            if self.cache
            else self._read_image(record)
        )
        decoded_size = np.array(image.shape[1::-1])
        objects = EdgeAnnotations.from_annotations(record.get("annotations", [])).clip_to_image(
            *annotated_size
        )
        return image, objects.apply_transform(
            ScaleTranslateTransform(annotated_size, decoded_size, (0, 0), decoded_size)
        )

    def _read_image(self, record: DatasetDict) -> DecodedImage:
        min_size = self.cache.max_size if self.cache else 0
        image = read_image(
            record["file_name"], self.normalizer, not record.get("ignore_exif"), min_size
        )
        decoded_size = np.array(image.shape[1::-1])
        annotated_size = np.array(
            [record.get("width", decoded_size[0]), record.get("height", decoded_size[1])]
        )
        reductions = (1, 2, 4, 8) if min_size else (1,)
        if not any(
            (np.ceil(annotated_size / factor) == decoded_size).all() for factor in reductions
        ):
            width, height = annotated_size
            raise UserError(f"{record['file_name']} is not {width} x {height}, as its labels say.")
        return image, annotated_size
