"""Fine-tunes a model with Detectron2's DefaultTrainer and COCOEvaluator.

Usage: python default_trainer.py train.json val.json IMAGES [KEY VALUE ...]
"""

import sys
from typing import Any

from detectron2.data import build_detection_train_loader
from detectron2.data import transforms as T
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer, default_setup
from detectron2.evaluation import COCOEvaluator

from mp_polarmask import build_optimizer, fit_config, get_config
from mp_polarmask.data import PolarDatasetMapper, build_augmentations


class Trainer(DefaultTrainer):
    build_optimizer = staticmethod(build_optimizer)

    @classmethod
    def build_train_loader(cls, cfg: Any) -> Any:
        # Append any Detectron2 augmentation to the default ones.
        augmentations = [*build_augmentations(cfg), T.RandomBrightness(0.9, 1.1)]
        mapper = PolarDatasetMapper(cfg, True, augmentations=augmentations)
        return build_detection_train_loader(cfg, mapper=mapper)

    @classmethod
    def build_evaluator(cls, cfg: Any, dataset_name: str) -> COCOEvaluator:
        # COCOEvaluator's default is 100. `fit_config` derives this limit from the dataset.
        max_detections = cfg.TEST.DETECTIONS_PER_IMAGE
        return COCOEvaluator(
            dataset_name, output_dir=cfg.OUTPUT_DIR, max_dets_per_image=max_detections
        )


if __name__ == "__main__":
    train_json, val_json, image_directory, *overrides = sys.argv[1:]
    register_coco_instances("my_train", {}, train_json, image_directory)
    register_coco_instances("my_val", {}, val_json, image_directory)
    datasets = ["DATASETS.TRAIN", ("my_train",), "DATASETS.TEST", ("my_val",)]
    # `fit_config` sets the input sizes, the schedule and the classes from the dataset.
    cfg = fit_config(get_config("finetune_R_18", [*datasets, *overrides]))
    default_setup(cfg, None)
    trainer = Trainer(cfg)
    trainer.resume_or_load()
    trainer.train()
