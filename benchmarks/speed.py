#!/usr/bin/env python
"""Times `plus` R-50 against Detectron2's Mask R-CNN R-50, from decoded pixels to full-size masks.

Both have ImageNet backbones and untrained heads, and return exactly 100 detections.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import build_detection_train_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import AMPTrainer, DefaultPredictor, SimpleTrainer
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer
from detectron2.utils.comm import shared_random_seed
from detectron2.utils.events import EventStorage
from model_configs import MASK_RCNN_OVERRIDES, flatten_overrides
from timing import (
    Job,
    describe_machine,
    format_speedup,
    format_target_status,
    make_prediction_job,
    time_jobs,
)
from untrained_models import TEST_SIZE_640_OVERRIDES, save_untrained_model

from mp_polarmask import Predictor, get_config
from mp_polarmask.data.build import build_train_loader
from mp_polarmask.data.dataset_dicts import load_training_records
from mp_polarmask.engine.initial_weights import load_initial_weights
from mp_polarmask.engine.trainer import Trainer
from mp_polarmask.ops import convert_polygons_to_rle
from mp_polarmask.outputs.result_writers import convert_to_coco_results
from mp_polarmask.structures import RleList

PLUS_CONFIG = "mp_polarmask_plus_R_50_FPN_1x"
HAS_GPU = torch.cuda.is_available()
BATCH_IMAGE_COUNT = 8


def wrap_in_float16(job: Job) -> Job:
    return torch.autocast("cuda", torch.float16)(job)


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, temporary_directory: Path) -> None:
        self.temporary_directory = temporary_directory
        self.overrides = arguments.opts
        self.round_count = arguments.rounds or (30 if HAS_GPU else 4)
        paths = sorted(Path(arguments.images).glob("*.[jp][pn]g"))
        paths = paths[: max(self.round_count, BATCH_IMAGE_COUNT)]
        self.images: list[Any] = [cv2.imread(str(path)) for path in paths]
        register_coco_instances("speed", {}, arguments.annotations, arguments.images)

    def time_prediction(self) -> None:
        cfg = self._build_config(PLUS_CONFIG)
        predictor = Predictor(cfg)
        baseline = DefaultPredictor(self._build_config(PLUS_CONFIG, *MASK_RCNN_OVERRIDES))
        jobs = {
            "Predictor": self._make_job(predictor),
            "DefaultPredictor": self._make_job(DefaultPredictor(cfg)),
            "Mask R-CNN": self._make_job(baseline),
        }
        if HAS_GPU:
            jobs["Predictor, CUDA graphs"] = self._make_job(Predictor(cfg, cuda_graphs=True))
            jobs["Mask R-CNN, float16"] = wrap_in_float16(self._make_job(baseline))
            target_speedups = {"Predictor": 5, "DefaultPredictor": 1.7}
        else:
            jobs["Predictor, float32"] = self._make_job(Predictor(cfg, precision="float32"))
            target_speedups = {
                "Predictor": 7 if predictor.network.precision == "bfloat16" else 4.5,
                "Predictor, float32": 4.5,
                "DefaultPredictor": 2.5,
            }
        times = self._time_jobs(jobs)
        baseline_ms = min(time_ms for name, time_ms in times.items() if name.startswith("Mask"))
        for name, target in target_speedups.items():
            print(f"{name}:", format_speedup(baseline_ms / times[name], target))
        self._time_coco_results(predictor, baseline)
        if HAS_GPU:
            self._time_batches(predictor, baseline)

    def time_training(self) -> None:
        settings = {
            "DATASETS.TRAIN": ("speed",),
            "SOLVER.IMS_PER_BATCH": 16 if HAS_GPU else 2,
            "SEED": 0,
            "DATALOADER.NUM_WORKERS": 12 if HAS_GPU else 0,
            "INPUT.MIN_SIZE_TRAIN": (800,),
        }
        overrides = [*flatten_overrides(settings), *self.overrides]
        cfg = get_config(PLUS_CONFIG, overrides)
        np.random.seed(0)  # Both loaders sample the images in the same order.
        trainer = Trainer(
            cfg, build_model(cfg), build_train_loader(cfg, load_training_records(cfg))
        )

        baseline_cfg = get_config(PLUS_CONFIG, [*overrides, *MASK_RCNN_OVERRIDES])
        baseline_model = build_model(baseline_cfg)
        load_initial_weights(baseline_model, baseline_cfg, None)
        np.random.seed(0)
        baseline_cfg.SEED = int(shared_random_seed())
        baseline_trainer = (AMPTrainer if HAS_GPU else SimpleTrainer)(
            baseline_model,
            build_detection_train_loader(baseline_cfg),
            build_optimizer(baseline_cfg, baseline_model),
        )

        def run_next_step() -> None:
            trainer.iter = trainer.next_iter  # `run_step` skips an iteration that it has run.
            trainer.run_step()

        with EventStorage() as trainer.storage:
            times = self._time_jobs(
                {"plus": run_next_step, "Mask R-CNN": baseline_trainer.run_step}
            )
        print("Training step:", format_speedup(times["Mask R-CNN"] / times["plus"], 2))

    def time_presets(self) -> None:
        config_names = ["polarmask_R_50_FPN_1x", "mp_polarmask_R_50_FPN_1x"]
        polarmask_ms, mp_ms = self._time_configs(config_names, 2 * self.round_count).values()
        ratio = mp_ms / polarmask_ms
        print(f"mp / polarmask: {ratio:.3f} (target 1.05: {format_target_status(ratio <= 1.05)})")

    def time_backbone_variants(self) -> None:
        config_names = [f"mp_polarmask_R_50_{variant}_1x" for variant in ("FPN", "BFP", "DCN")]
        self._time_configs(config_names, self.round_count)

    def time_finetuning_configs(self) -> None:
        config_names = ["finetune_mobile", "finetune_R_18", "finetune_dino"]
        jobs: dict[str, Job] = {}
        for config_name, detection_count in itertools.product(config_names, [5, 100]):
            cfg = self._build_config(
                config_name, *TEST_SIZE_640_OVERRIDES, "TEST.DETECTIONS_PER_IMAGE", detection_count
            )
            predictor = Predictor(cfg, tile="off")
            for image_size in [(320, 240), (640, 480), (3840, 2160)]:
                name = f"{config_name}, {detection_count} detections, {image_size}"
                jobs[name] = partial(predictor, cv2.resize(self.images[0], image_size))
        self._time_jobs(jobs, 2 * self.round_count)

    def _time_coco_results(self, predictor: Predictor, baseline: DefaultPredictor) -> None:
        """Time the conversion of one image's detections to COCO results with RLE masks."""
        instances = predictor(self.images[0])["instances"]
        baseline_instances = baseline(self.images[0])["instances"]
        print(f"Detections: {len(instances)} and {len(baseline_instances)}")
        instances.remove("pred_masks")

        def encode_results() -> None:
            rles = convert_polygons_to_rle(instances.pred_polygons, *instances.image_size)
            instances.pred_rles = RleList(rles)
            convert_to_coco_results(instances, 0)

        def encode_baseline_results() -> None:
            instances_to_coco_json(baseline_instances.to("cpu"), 0)

        jobs: dict[str, Job] = {"plus": encode_results, "Mask R-CNN": encode_baseline_results}
        times = self._time_jobs(jobs, round_count=15)
        print("To COCO results:", format_speedup(times["Mask R-CNN"] / times["plus"], 10))

    def _time_batches(self, predictor: Predictor, baseline: DefaultPredictor) -> None:
        """Time a list of images, against Mask R-CNN at its fastest batch size."""
        images = [cv2.resize(image, (640, 427)) for image in self.images[:BATCH_IMAGE_COUNT]]

        @torch.no_grad()
        def run_baseline(batch_size: int) -> None:
            resized_images = [
                baseline.aug.get_transform(image).apply_image(image[:, :, ::-1]) for image in images
            ]
            inputs = [
                {"image": torch.tensor(image).permute(2, 0, 1), "height": 427, "width": 640}
                for image in resized_images
            ]
            for batch in itertools.batched(inputs, batch_size):
                baseline.model(list(batch))

        jobs = {
            f"Mask R-CNN, float16, batches of {size}": wrap_in_float16(partial(run_baseline, size))
            for size in (2, 4, 8)
        }
        times = self._time_jobs(jobs | {"plus": partial(predictor, images)})
        plus_ms = times.pop("plus")
        print(f"{len(images)} images:", format_speedup(min(times.values()) / plus_ms, 3))

    def _time_configs(self, config_names: list[str], round_count: int) -> dict[str, float]:
        jobs = {name: self._make_job(Predictor(self._build_config(name))) for name in config_names}
        return self._time_jobs(jobs, round_count)

    def _time_jobs(self, jobs: dict[str, Job], round_count: int | None = None) -> dict[str, float]:
        """Print and return each job's median time in milliseconds."""
        warmup_count = self.round_count if HAS_GPU else 1
        times = time_jobs(jobs, round_count or self.round_count, warmup_count)
        for name, time_ms in times.items():
            print(f"  {name}: {time_ms:.1f} ms", flush=True)
        return times

    def _build_config(self, config_name: str, *overrides: Any) -> CfgNode:
        all_overrides = [*overrides, *self.overrides]
        return save_untrained_model(config_name, all_overrides, self.temporary_directory)

    def _make_job(self, predictor: Callable[[np.ndarray], Any]) -> Job:
        return make_prediction_job(predictor, self.images[: self.round_count])


PARTS = {
    "prediction": Benchmark.time_prediction,
    "training": Benchmark.time_training,
    "presets": Benchmark.time_presets,
    "variants": Benchmark.time_backbone_variants,
    "recipes": Benchmark.time_finetuning_configs,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--annotations", required=True, help="a subset of COCO's annotation file")
    parser.add_argument("--images", required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, help="default: 30 on a GPU, 4 on a CPU")
    parser.add_argument("--opts", nargs="+", default=[], metavar="KEY VALUE")
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark = Benchmark(arguments, Path(temporary_directory))
        for part in arguments.parts:
            print(f"\n{part}", flush=True)
            PARTS[part](benchmark)


if __name__ == "__main__":
    main()
