"""Ultralytics's YOLO11 neck and mask head on the ImageNet ResNet-18, with Ultralytics's trainer.

It needs `pip install ultralytics`, which is AGPL: only the benchmarks import it.
"""

import math
import os
from pathlib import Path
from typing import Any

import timm
import yaml
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from mp_polarmask.data.annotations import EdgeAnnotations
from mp_polarmask.outputs.polygons import convert_mask_to_polygons
from mp_polarmask.structures import convert_mask_to_rle
from mp_polarmask.structures.bridging import bridge_polygon_holes
from mp_polarmask.structures.mask_crop import MaskCrop

# The index of each ResNet module in Ultralytics's `TorchVision` layer.
_RESNET_INDICES = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5, "layer3": 6, "layer4": 7}
_LEARNING_RATE = 0.001
_BACKBONE_LR_FACTOR = 0.1
_IMAGENET_PIXEL_STD = 0.226


def import_ultralytics_offline(config_directory: Path) -> Any:
    """Import and return `ultralytics`, with its downloads and telemetry disabled."""
    font_directory = config_directory / "Ultralytics"
    font_directory.mkdir(parents=True, exist_ok=True)
    os.environ.update(YOLO_OFFLINE="1", YOLO_CONFIG_DIR=str(config_directory), YOLO_AUTOINSTALL="0")
    for font_name in ("Arial.ttf", "Arial.Unicode.ttf"):
        (font_directory / font_name).touch()  # Nothing is plotted, so empty files suffice.
    import ultralytics

    ultralytics.settings.update(sync=False)
    return ultralytics


def train_and_predict(cfg: CfgNode, output_directory: Path) -> list[Any]:
    """Train with the datasets and schedule of `cfg`, which `fit_config` has resolved.

    Returns:
        COCO results for DATASETS.TEST, in which `category_id` is the contiguous class index.
    """
    output_directory = output_directory.absolute()
    ultralytics = import_ultralytics_offline(output_directory)
    records = DatasetCatalog.get(cfg.DATASETS.TRAIN[0])
    _write_dataset(records, cfg.MODEL.MP_POLARMASK.CLASS_NAMES, output_directory)
    model_path = output_directory / "resnet18-yolo11s-seg.yaml"
    model_path.write_text(yaml.safe_dump(_build_model_definition(ultralytics)))
    batch_size = cfg.SOLVER.IMS_PER_BATCH
    steps_per_epoch = math.ceil(len(records) / batch_size)
    model = ultralytics.YOLO(model_path, task="segment")
    model.train(
        trainer=_create_trainer_class(),
        data=output_directory / "data.yaml",
        project=output_directory,
        exist_ok=True,
        epochs=math.ceil(cfg.SOLVER.MAX_ITER / steps_per_epoch),
        warmup_epochs=cfg.SOLVER.WARMUP_ITERS / steps_per_epoch,
        imgsz=cfg.INPUT.MAX_SIZE_TRAIN,
        batch=batch_size,
        nbs=batch_size,
        mosaic=cfg.INPUT.MOSAIC,
        close_mosaic=0,
        mask_ratio=2,
        optimizer="AdamW",
        lr0=_LEARNING_RATE,
        warmup_bias_lr=0,
        cos_lr=True,
        seed=cfg.SEED,
        deterministic=False,
        workers=0,
        amp=False,
        val=False,
        plots=False,
        device=cfg.MODEL.DEVICE,
    )
    return _predict_test_set(model, cfg)


def _predict_test_set(model: Any, cfg: CfgNode) -> list[Any]:
    results = []
    for record in DatasetCatalog.get(cfg.DATASETS.TEST[0]):
        (prediction,) = model.predict(
            record["file_name"],
            imgsz=cfg.INPUT.MAX_SIZE_TRAIN,
            conf=0.001,
            max_det=cfg.TEST.DETECTIONS_PER_IMAGE,
            retina_masks=True,
            verbose=False,
        )
        masks = prediction.masks.data.cpu().numpy() if prediction.masks else ()
        results += [
            {
                "image_id": record["image_id"],
                "category_id": int(box.cls),
                "score": float(box.conf),
                "segmentation": convert_mask_to_rle(mask),
            }
            for box, mask in zip(prediction.boxes, masks)
        ]
    return results


def _write_dataset(records: Any, class_names: list[str], directory: Path) -> None:
    """Write the dataset dicts in YOLO's format, with symbolic links to the images."""
    for name in ("images", "labels"):
        (directory / name).mkdir(exist_ok=True)
    for index, record in enumerate(records):
        link = directory / "images" / f"{index}{Path(record['file_name']).suffix}"
        link.unlink(missing_ok=True)
        link.symlink_to(record["file_name"])
        annotations = [entry for entry in record["annotations"] if not entry["iscrowd"]]
        masks = EdgeAnnotations.from_annotations(annotations).to_masks(
            record["height"], record["width"]
        )
        lines = []
        for annotation, mask in zip(annotations, masks):
            if mask.any():
                polygon = bridge_polygon_holes(convert_mask_to_polygons(MaskCrop(0, 0, mask)))
                coordinates = (polygon / (record["width"], record["height"])).ravel().clip(0, 1)
                lines.append(" ".join(map(str, [annotation["category_id"], *coordinates])))
        (directory / "labels" / f"{index}.txt").write_text("\n".join(lines))
    # Ultralytics validates once even with val=False. Four images keep that short.
    val_paths = sorted((directory / "images").iterdir())[:4]
    (directory / "val.txt").write_text("\n".join(map(str, val_paths)))
    content = {
        "path": str(directory),
        "train": "images",
        "val": "val.txt",
        "names": list(class_names),
    }
    (directory / "data.yaml").write_text(yaml.safe_dump(content))


def _build_model_definition(ultralytics: Any) -> dict[str, Any]:
    """Return YOLO11s-seg's definition, with ResNet-18 replacing the layers before its SPPF."""
    source_path = Path(ultralytics.__file__).parent / "cfg/models/11/yolo11-seg.yaml"
    definition = yaml.safe_load(source_path.read_text())
    stages = [[0, 1, "Index", [width, index]] for width, index in [(128, 6), (256, 7), (512, 8)]]
    resnet_layers = [[-1, 1, "TorchVision", [512, "resnet18", None, True, 2, True]], *stages]
    removed_count = len(definition["backbone"]) - 2 - len(resnet_layers)
    definition["backbone"][:-2] = resnet_layers
    # A layer's first field lists its input layers. Layers 4 and 6 had the strides 8 and 16.
    new_indices = {-1: -1, 4: 1, 6: 2}
    for layer in definition["head"]:
        if isinstance(layer[0], list):
            layer[0] = [new_indices.get(index, index - removed_count) for index in layer[0]]
    return definition


def _create_trainer_class() -> type:
    from ultralytics.models.yolo.segment import SegmentationTrainer

    class ResNetTrainer(SegmentationTrainer):
        """Loads the ImageNet weights into the backbone, and lowers its learning rate."""

        def get_model(self, *args: Any, **kwargs: Any) -> Any:
            model = super().get_model(*args, **kwargs)
            resnet = timm.create_model("resnet18.tv_in1k", pretrained=True)
            # YOLO does not normalize its input. The first batch norm subtracts the mean.
            resnet.get_parameter("conv1.weight").data /= _IMAGENET_PIXEL_STD
            for name, index in _RESNET_INDICES.items():
                model.model[0].m[index].load_state_dict(resnet.get_submodule(name).state_dict())
            return model

        def build_optimizer(self, model: Any, *args: Any, **kwargs: Any) -> Any:
            optimizer = super().build_optimizer(model, *args, **kwargs)
            backbone = set(model.model[0].parameters())
            backbone_lr = _LEARNING_RATE * _BACKBONE_LR_FACTOR
            for group in list(optimizer.param_groups):
                backbone_weights = [weight for weight in group["params"] if weight in backbone]
                group["params"] = [weight for weight in group["params"] if weight not in backbone]
                optimizer.add_param_group(group | {"params": backbone_weights, "lr": backbone_lr})
            return optimizer

    return ResNetTrainer
