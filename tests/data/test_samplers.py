from itertools import islice

import numpy as np
import pytest
from PIL import Image

from mp_polarmask import get_config
from mp_polarmask.data.build import build_train_loader
from mp_polarmask.data.dataset_dicts import SerializedDataset
from mp_polarmask.data.samplers import ShapeSortedSampler


@pytest.mark.parametrize("records", [[], [{"height": 3, "width": 4}, {"file_name": "a.png"}]])
def test_serialized_records_round_trip_with_image_sizes(records):
    serialized = SerializedDataset(records)
    assert list(serialized) == records
    assert serialized.image_sizes.tolist() == ([[3, 4], [0, 0]] if records else [])


@pytest.mark.parametrize("image_count", [1, 5, 300])
def test_shape_sorted_sampler_is_stable_permutation(image_count):
    rng = np.random.default_rng(0)
    heights = rng.choice([100, 400], image_count)
    indices = rng.permutation(image_count).tolist()
    records = SerializedDataset([{"width": 400, "height": height} for height in heights])
    sampler = ShapeSortedSampler(indices, records.image_sizes, batch_size=4, max_size=256)
    for height in (100, 400):
        expected = [index for index in indices if heights[index] == height]
        assert [index for index in sampler if heights[index] == height] == expected


@pytest.mark.parametrize(("is_grouped", "min_count", "max_count"), [(True, 0, 8), (False, 24, 40)])
def test_aspect_ratio_grouping_reduces_mixed_batches(tmp_path, is_grouped, min_count, max_count):
    records = []
    for height in (32, 90):
        path = tmp_path / f"{height}.png"
        Image.new("RGB", (96, height)).save(path)
        records += [{"file_name": str(path), "width": 96, "height": height}] * 64
    overrides = ["INPUT.MIN_SIZE_TRAIN", (96,), "INPUT.MAX_SIZE_TRAIN", 96]
    overrides += ["SOLVER.IMS_PER_BATCH", 4, "DATALOADER.NUM_WORKERS", 0]
    overrides += ["DATALOADER.ASPECT_RATIO_GROUPING", is_grouped]
    np.random.seed(0)
    cfg = get_config("polarmask_R_50_FPN_1x", overrides)
    batches = islice(build_train_loader(cfg, SerializedDataset(records)), 40)
    mixed_count = sum(len(set(batch.image_sizes)) > 1 for batch in batches)
    assert min_count <= mixed_count <= max_count
