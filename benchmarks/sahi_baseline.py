"""SAHI's sliced inference around an MP-PolarMask model, through SAHI's Detectron2 adapter."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sahi.models.detectron2 import Detectron2DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.utils.cv import get_bool_mask_from_coco_segmentation

from mp_polarmask import Predictor
from mp_polarmask.structures.mask_crop import MaskCrop


class _BgrPredictor(Predictor):
    input_format = "BGR"  # SAHI reads this attribute of Detectron2's DefaultPredictor.


def build_sliced_predictor(
    run_directory: str, slice_size: int, postprocess_type: str
) -> Callable[[np.ndarray], Iterator[tuple[float, int, Any]]]:
    """Return a function from a BGR image to the score, class index and RLE of each detection.

    The RLEs are encoded lazily, so that the caller can exclude that from SAHI's time.
    """
    predictor = _BgrPredictor(run_directory, tile="off")
    class_names = {str(index): name for index, name in enumerate(predictor.class_names)}
    # With `image_size`, SAHI sets `aug`, which Predictor ignores. Without, it needs `load_model`.
    model = Detectron2DetectionModel(
        confidence_threshold=0.25,
        category_mapping=class_names,
        image_size=slice_size,
        load_at_init=False,
    )
    model.model = predictor

    def predict_slices(bgr: np.ndarray) -> Iterator[tuple[float, int, Any]]:
        height, width = bgr.shape[:2]
        rgb = np.ascontiguousarray(bgr[:, :, ::-1])
        result = get_sliced_prediction(
            rgb, model, slice_size, slice_size, postprocess_type=postprocess_type, verbose=0
        )
        return (
            (
                prediction.score.value,
                prediction.category.id,
                _encode_polygons(prediction.mask.segmentation, height, width),
            )
            for prediction in result.object_prediction_list
        )

    return predict_slices


def _encode_polygons(polygons: list[list[float]], height: int, width: int) -> Any:
    """Return an RLE from SAHI's rasterizer: its polygons pass through boundary pixel centers."""
    top_left = np.concatenate(polygons).reshape(-1, 2).min(0).astype(int)
    shifted = [(np.reshape(polygon, (-1, 2)) - top_left).ravel().tolist() for polygon in polygons]
    crop_size = np.concatenate(shifted).reshape(-1, 2).max(0).astype(int) + 1
    pixels = get_bool_mask_from_coco_segmentation(shifted, *crop_size.tolist())
    crop = MaskCrop(int(top_left[0]), int(top_left[1]), pixels > 0).clip_to_box(
        [0, 0, width, height]
    )
    return crop.to_rle(height, width)
