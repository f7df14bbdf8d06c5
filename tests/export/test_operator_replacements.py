"""The replacements for ONNX operators that some runtimes lack give the same results."""

import numpy as np
import onnx
import pytest
import torch
from graph_checks import assert_tensorrt_types
from PIL import Image

from mp_polarmask import get_config
from mp_polarmask.export.operator_types import replace_unsupported_types
from mp_polarmask.export.traceable_modules import ResizeStage
from mp_polarmask.inference.onnx_runtimes import create_runtime


@pytest.mark.parametrize("size", [(37, 53), (96, 96), (160, 100), (700, 333)])
def test_resize_stage_matches_pillow(size):
    image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    cfg = get_config("finetune_R_18", ["INPUT.MIN_SIZE_TEST", 96, "INPUT.MAX_SIZE_TEST", 160])
    cfg.INPUT.CROP_ZOOM = 0.0
    pixels = ResizeStage(cfg)(torch.from_numpy(image))["pixels"].numpy()
    expected = Image.fromarray(image).resize(pixels.shape[1::-1], Image.Resampling.BILINEAR)
    assert abs(pixels - np.array(expected, int)).max() <= 1


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("values", [[[7]], [[2**24, 1, 1, 3, 2**23 + 1], [0, 1, 0, 1, 1]]])
def test_integer_cumsum_stays_exact(runtime, values):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        graph (int64[N, M] values) => (int64[N, M] sums) {
            axis = Constant<value = int64 {1}>()
            sums = CumSum(values, axis)
        }""")
    replace_unsupported_types(model)
    assert_tensorrt_types(model)
    run_graph = create_runtime(runtime).compile_model(model.SerializeToString(), "float32")
    actual = run_graph({"values": np.array(values)})["sums"]
    assert actual.tolist() == np.cumsum(values, 1).tolist()
