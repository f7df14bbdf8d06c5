#!/usr/bin/env python
"""Pretrains `finetune_dino` on a large set of COCO files, with the settings of a recipe."""

import argparse
from itertools import chain
from pathlib import Path

from train_starter import pack_model

from mp_polarmask import get_config
from mp_polarmask.engine.training import train
from mp_polarmask.logger import log_to_console

GPU_SETTINGS = {
    "MODEL.VIT.TRAINED_BLOCKS": 6,  # More would exceed the package's size limit.
    "MODEL.VIT.TOKEN_STRIDE": 16,
    "MODEL.MP_POLARMASK.CARVING.ENABLED": False,
    "MODEL.MP_POLARMASK.LOSS.CLASS_WEIGHT": 2.0,
    "MODEL.MP_POLARMASK.LOSS.MASK_GRID": 32,
    "DATASETS.CROWD_MASKS": "crowds",
    "DATASETS.BOX_SUPERVISION": True,
    "DATALOADER.SAMPLER_TRAIN": "RepeatFactorTrainingSampler",
    "DATALOADER.REPEAT_THRESHOLD": 0.04,
    "INPUT.MAX_SIZE_TRAIN": 416,
    "INPUT.FIXED_SIZE": (416, 416),
    "INPUT.SCALE_JITTER": (0.8, 1.45),
    "INPUT.CROP_ZOOM": 0,
    "INPUT.RANDOM_FLIP": "horizontal",
    "INPUT.MOSAIC": 0.2,
    "INPUT.COPY_PASTE": 0,
    "INPUT.MIN_SIZE_TEST": 512,
    "INPUT.MAX_SIZE_TEST": 512,
    "SOLVER.IMS_PER_BATCH": 96,
    "SOLVER.REFERENCE_BATCH": 96,
    "SOLVER.BASE_LR": 0.003,
    "SOLVER.BACKBONE_LR_FACTOR": 0.05,
    "SOLVER.MAX_ITER": 12000,
    "SOLVER.WARMUP_ITERS": 200,
    "SOLVER.CHECKPOINT_PERIOD": 1000,
    "SOLVER.COMPILE": True,
    "TEST.EVAL_PERIOD": 0,
    "SEED": 1,
}
# About one pass over the data: no mosaics, and crops that waste no computation on padding.
CPU_SETTINGS = GPU_SETTINGS | {
    "MODEL.BACKBONE.FREEZE_AT": 3,
    "MODEL.VIT.TRAINED_BLOCKS": 0,
    "MODEL.MP_POLARMASK.POSITIVES_PER_IMAGE": 12,
    "MODEL.MP_POLARMASK.LOSS.MASK_GRID": 28,
    "DATALOADER.SAMPLER_TRAIN": "TrainingSampler",
    "INPUT.MAX_SIZE_TRAIN": 352,
    "INPUT.FIXED_SIZE": (288, 224),
    "INPUT.SCALE_JITTER": (0.85, 1.2),
    "INPUT.COLOR_JITTER": 0.1,
    "INPUT.MOSAIC": 0,
    "SOLVER.IMS_PER_BATCH": 8,
    "SOLVER.REFERENCE_BATCH": 8,
    "SOLVER.BASE_LR": 0.002,
    "SOLVER.MAX_ITER": 2500,
    "SOLVER.WARMUP_ITERS": 60,
    "SOLVER.CHECKPOINT_PERIOD": 50,
    "SOLVER.COMPILE": False,
}
RECIPES = {"gpu": GPU_SETTINGS, "cpu": CPU_SETTINGS}


def pretrain_model(arguments: argparse.Namespace) -> None:
    """Train into `arguments.output`, or resume the run that is there."""
    first_path, *other_paths = map(str, arguments.data)
    settings = RECIPES[arguments.recipe] | {
        "DATASETS.TRAIN_JSON": first_path,
        "DATASETS.TRAIN_IMAGES": arguments.images,
        "DATASETS.MORE_TRAIN": [[path, str(arguments.images)] for path in other_paths],
        "DATASETS.VAL_JSON": arguments.val_data,
        "DATASETS.VAL_IMAGES": arguments.images,
        "OUTPUT_DIR": arguments.output,
    }
    overrides = [*chain.from_iterable(settings.items()), *arguments.opts]
    train(get_config("finetune_dino", overrides), resume=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, nargs="+", required=True, help="COCO files")
    parser.add_argument("--val-data", type=Path, required=True, help="used to select the threshold")
    parser.add_argument("--images", type=Path, required=True, help="the directory of all images")
    parser.add_argument("--recipe", choices=RECIPES, default="gpu")
    parser.add_argument("--output", type=Path, default=Path("output/pretrained"))
    parser.add_argument("--pack", type=Path, metavar="D", help="write the packed model to D")
    parser.add_argument("--opts", nargs="+", default=[], metavar="KEY VALUE")
    arguments = parser.parse_args()
    log_to_console()
    pretrain_model(arguments)
    if arguments.pack:
        pack_model(arguments.output, arguments.pack)


if __name__ == "__main__":
    main()
