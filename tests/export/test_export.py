"""Exported ONNX files, in other programs and in `Predictor`.

An export takes many seconds, so the tests share one file wherever the architecture is the same.
"""

import json
import logging
import re
import subprocess
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from bfloat16_emulation import compile_in_bfloat16
from detectron2.modeling import build_model
from graph_checks import assert_tensorrt_types
from helpers import MASK_NMS_OVERRIDES, MODEL, ROOT, read_json, run_cli

from mp_polarmask import Predictor, UserError, get_config
from mp_polarmask.api import export as export_module
from mp_polarmask.checkpoint.model_loading import load_model_artifact
from mp_polarmask.export.onnx_export import check_exportable, export_onnx_model
from mp_polarmask.export.quantization import quantize_model
from mp_polarmask.inference.onnx_runtimes import create_runtime

RUNTIMES = ["onnxruntime", "openvino"]
STORED_RUN = ROOT / "tests/runs/version_2/plain"
CLASS_NAMES = ["crescent", "horseshoe", "elbow"]
THRESHOLD = 0.5
# A row of 144 training images keeps its size.
SIZE_OVERRIDES = ["INPUT.MIN_SIZE_TEST", 96, "INPUT.MAX_SIZE_TEST", 144 * 96]
OVERRIDES = [*MASK_NMS_OVERRIDES, *SIZE_OVERRIDES]


def build_reference(threshold=THRESHOLD, overrides=OVERRIDES, **options):
    """Return the PyTorch predictor that `onnx_path` was exported from."""
    artifact = load_model_artifact(STORED_RUN, threshold, overrides)
    return Predictor(artifact, device="cpu", precision="float32", **options)


def compile_file(path, runtime="onnxruntime"):
    return create_runtime(runtime).compile_model(path.read_bytes(), "float32")


def flip_channels(image):
    return image[:, :, ::-1].copy()


def compute_foreground(predictor, image):
    return predictor(image)["instances"].pred_masks.any(0)


def assert_top_detections_match(run_graph, predictor, bgr_image, top_count=3):
    """Return the number of the graph's detections."""
    outputs = run_graph({"image": flip_channels(bgr_image)})
    expected = predictor(bgr_image)["instances"][:top_count]
    # The graph rounds the resized pixels once, and PyTorch twice.
    assert np.allclose(outputs["scores"][:top_count], expected.scores, atol=0.01)
    for polygons, class_index, score in zip(
        expected.pred_polygons, expected.pred_classes.tolist(), expected.scores.tolist()
    ):
        # Copies of an object have equal scores, so their order is arbitrary.
        is_candidate = (outputs["classes"] == class_index) & (abs(outputs["scores"] - score) < 0.01)
        distances = abs(outputs["polygons"] - polygons.numpy()).max((1, 2, 3))
        assert distances[is_candidate].min() < 0.005 * max(bgr_image.shape)
    assert len(outputs["boxes"]) == len(outputs["scores"])
    return len(outputs["scores"])


def assert_all_detections_match(outputs, expected):
    assert len(expected) > 0
    assert outputs["classes"].tolist() == expected.pred_classes.tolist()
    assert np.allclose(outputs["scores"], expected.scores, atol=0.01)
    # 3 pixels of `wide_image` are one pixel of the network's input.
    assert np.abs(outputs["polygons"] - expected.pred_polygons.numpy()).max() < 3


def assert_example_draws_masks(onnx_path, predictor, image_path, directory):
    output_path = directory / "visualization.png"
    script = ROOT / "examples/run_onnx.py"
    subprocess.run([sys.executable, script, onnx_path, image_path, output_path], check=True)
    image = cv2.imread(str(image_path))
    is_drawn = (cv2.imread(str(output_path)) != image).any(2)
    expected = compute_foreground(predictor, image).numpy()
    assert (is_drawn & expected).sum() > 0.99 * (is_drawn | expected).sum()


def assert_no_local_paths(onnx_path, directory):
    """Neither a stack trace nor a path in `directory` is in the file."""
    pattern = rb"\.py\b.{0,3}line|" + re.escape(bytes(directory))
    assert not re.search(pattern, onnx_path.read_bytes())


@pytest.fixture(scope="module")
def onnx_path(shapes_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    paths = ["--model", STORED_RUN, "--output", path, "--images", shapes_directory / "images/val_*"]
    assert run_cli("export", *paths, "--threshold", THRESHOLD, "--opts", *OVERRIDES) == 0
    return path


@pytest.fixture(scope="module", params=RUNTIMES)
def run_graph(request, onnx_path):
    return compile_file(onnx_path, request.param)


@pytest.fixture(scope="module")
def wide_image():
    """RGB, with its objects beyond x = 1024, where bfloat16 values are 8 or more apart."""
    pixels = flip_channels(cv2.imread(str(STORED_RUN / "photo.png")))
    padded = cv2.copyMakeBorder(pixels, 0, 0, 1088, 0, cv2.BORDER_CONSTANT, value=(60, 60, 60))
    return cv2.resize(padded, None, fx=3, fy=3)


@pytest.fixture(scope="module")
def wide_image_instances(wide_image):
    return build_reference(tile="off")(flip_channels(wide_image))["instances"]


def test_graph_matches_pytorch_at_any_size(run_graph, sample_image_path, dense_image_directory):
    predictor = build_reference(masks="rle", tile="off")
    image_row = np.hstack(np.split(cv2.imread(str(dense_image_directory / "crowd.png")), 12))
    expected_count = len(predictor(image_row)["instances"])
    count = assert_top_detections_match(run_graph, predictor, image_row, top_count=1)
    assert 100 < expected_count == pytest.approx(count, rel=0.05)
    for size in [(96, 96), (333, 250), (70, 100)]:
        image = cv2.resize(cv2.imread(str(sample_image_path)), size)
        assert assert_top_detections_match(run_graph, predictor, image, top_count=1) > 0
    for shape in [(80, 120, 3), (1, 900, 3)]:
        assert assert_top_detections_match(run_graph, predictor, np.full(shape, 60, np.uint8)) == 0


def test_graph_suppresses_same_duplicates_as_predictor(run_graph, wide_image, wide_image_instances):
    assert_all_detections_match(run_graph({"image": wide_image}), wide_image_instances)
    without_mask_nms = build_reference(overrides=SIZE_OVERRIDES, tile="off")
    assert len(without_mask_nms(flip_channels(wide_image))["instances"]) > len(wide_image_instances)


def test_graph_is_correct_in_emulated_bfloat16(onnx_path, wide_image, wide_image_instances):
    outputs = compile_in_bfloat16(onnx.load(onnx_path))(wide_image)
    assert_all_detections_match(outputs, wide_image_instances)


def test_graph_is_correct_in_openvino_bfloat16(onnx_path, wide_image, wide_image_instances):
    core = create_runtime("openvino").core
    openvino_model = core.read_model(onnx_path.read_bytes())
    # The first is OpenVINO's default. AVX-512 without bfloat16 instructions accepts the second.
    for properties in [{}, {"INFERENCE_PRECISION_HINT": "bf16"}]:
        compiled = core.compile_model(openvino_model, "CPU", properties)
        if compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() == "bf16":
            assert_all_detections_match(compiled({"image": wide_image}), wide_image_instances)
            return
    pytest.skip("OpenVINO has no bfloat16 on this processor")


def test_file_has_standard_operators_and_class_names(onnx_path):
    model = onnx.load(onnx_path)
    onnx.checker.check_model(model)
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["class_names"] == CLASS_NAMES
    output_names = [output.name for output in model.graph.output]
    assert output_names == ["scores", "classes", "boxes", "polygons"]
    assert {node.domain for node in model.graph.node} == {""}
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    assert not any(attribute.name == "antialias" and attribute.i for attribute in attributes)
    assert_tensorrt_types(model)
    assert_no_local_paths(onnx_path, ROOT)


def test_onnx_example_draws_predicted_masks(onnx_path, sample_image_path, tmp_path):
    assert_example_draws_masks(onnx_path, build_reference(), sample_image_path, tmp_path)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(("threshold", "tile"), [(0.2, "auto"), (THRESHOLD, 96)])
def test_onnx_backend_matches_pytorch_at_any_threshold_and_tiled(
    onnx_path, sample_image_path, dense_image_directory, runtime, threshold, tile
):
    image = (
        sample_image_path
        if tile == "auto"
        else cv2.imread(str(dense_image_directory / "crowd.png"))[:400, :300]
    )
    expected = build_reference(threshold, tile=tile)(image)["instances"]
    predictor = Predictor(
        onnx_path, threshold=threshold, tile=tile, runtime=runtime, precision="float32"
    )
    actual = predictor(image)["instances"]
    assert len(expected) > 1
    assert actual.get_fields().keys() == expected.get_fields().keys()
    assert torch.allclose(actual.scores, expected.scores, atol=1e-3)
    assert (actual.pred_masks.any(0) != expected.pred_masks.any(0)).sum() < 10


def test_predict_command_runs_onnx_file_without_openvino_telemetry(
    onnx_path, sample_image_path, tmp_path
):
    results_path = tmp_path / "results.json"
    arguments = ["--model", onnx_path, "--input", sample_image_path, "--results", results_path]
    assert run_cli("predict", *arguments) == 0
    assert read_json(results_path)[0]["category_name"] in CLASS_NAMES
    telemetry = sys.modules["openvino.tools.ovc.telemetry_utils"].tm
    assert telemetry.__name__.endswith("telemetry_stub")


def test_quantization_keeps_masks_and_restores_logging_level(
    onnx_path, shapes_directory, sample_image_path, tmp_path
):
    image_paths = sorted(shapes_directory.glob("images/train_000*"))
    images = [flip_channels(cv2.imread(str(path))) for path in image_paths]
    logging.disable(logging.INFO)
    try:
        int8_model = quantize_model(onnx.load(onnx_path), images)
        assert logging.root.manager.disable == logging.INFO
    finally:
        logging.disable(logging.NOTSET)
    assert any(node.op_type == "QuantizeLinear" for node in int8_model.graph.node)
    onnx.save(int8_model, tmp_path / "int8.onnx")
    actual = compute_foreground(Predictor(tmp_path / "int8.onnx"), sample_image_path)
    expected = compute_foreground(Predictor(onnx_path), sample_image_path)
    assert (actual & expected).sum() > 0.9 * (actual | expected).sum()


def test_export_command_fails_if_graph_disagrees(
    onnx_path, shapes_directory, tmp_path, monkeypatch, capsys
):
    model = onnx.load(onnx_path)
    threshold = model.graph.node[0].attribute[0].t
    threshold.CopyFrom(onnx.numpy_helper.from_array(np.array(0.999, np.float32)))
    monkeypatch.setattr(export_module, export_onnx_model.__name__, lambda _: model)
    images = shapes_directory / "images/val_*"
    paths = ["--model", STORED_RUN, "--output", tmp_path / "model.onnx", "--images", images]
    assert run_cli("export", *paths, "--threshold", THRESHOLD) == 1
    assert re.search(r"\b0 of [1-9]\d* objects match", capsys.readouterr().out)


def test_predictor_rejects_invalid_onnx_files(onnx_path, tmp_path):
    (tmp_path / "text.onnx").write_text("no model")
    with pytest.raises(UserError, match="damaged"):
        Predictor(tmp_path / "text.onnx")

    onnx.save(onnx.ModelProto(ir_version=8), tmp_path / "no_metadata.onnx")
    with pytest.raises(UserError, match="Export its run again"):
        Predictor(tmp_path / "no_metadata.onnx")

    model = onnx.load(onnx_path)
    next(entry for entry in model.metadata_props if entry.key == "outliner").value = '"AAAA"'
    onnx.save(model, tmp_path / "edited.onnx")
    with pytest.raises(UserError, match="damaged metadata"):
        Predictor(tmp_path / "edited.onnx")


def test_onnx_file_rejects_override_of_fixed_key(onnx_path):
    with pytest.raises(UserError, match="fixed in an exported file"):
        load_model_artifact(onnx_path, overrides=[f"{MODEL}.NMS_THRESH", 0.1])


def test_export_of_embedding_mask_head_at_fixed_size(worms_directory, tmp_path, capsys):
    path = tmp_path / "model.onnx"
    run = worms_directory / "run"
    image_path = worms_directory / "images/val_0001.png"
    assert run_cli("export", "--model", run, "--output", path, "--size", "96x96") == 0
    assert re.search(r"(\d+) of \1 objects match .* IoU of (1.000|0.99)", capsys.readouterr().out)
    assert_tensorrt_types(onnx.load(path))
    assert_no_local_paths(path, worms_directory.parent)
    assert onnxruntime.InferenceSession(path).get_inputs()[0].shape == [96, 96, 3]
    assert_example_draws_masks(path, Predictor(run, device="cpu"), image_path, tmp_path)

    reference = Predictor(run, tile=96, precision="float32", device="cpu")
    predictor = Predictor(path, tile=96, precision="float32", device="cpu")
    large_image = np.tile(cv2.imread(str(image_path)), (3, 2, 1))
    expected = compute_foreground(reference, large_image)
    assert (compute_foreground(predictor, large_image) != expected).sum() < 0.01 * expected.sum()
    expected_embedding = reference.compute_embedding(image_path)
    assert torch.allclose(expected_embedding, predictor.compute_embedding(image_path), atol=1e-3)


@pytest.mark.parametrize(("assembly", "is_balanced"), [("star", True), ("sequence", False)])
def test_export_of_paper_architectures(
    shapes_directory, sample_image_path, tmp_path, assembly, is_balanced
):
    settings = {
        f"{MODEL}.ASSEMBLY": assembly,
        f"{MODEL}.QUALITY": "polar",
        f"{MODEL}.LOSS.MASK_WEIGHT": 0,
        f"{MODEL}.REFINER.STEPS": [],
        f"{MODEL}.REFINER.RESCORE": False,
        "MODEL.FPN.BALANCED": is_balanced,
        "MODEL.WEIGHTS": tmp_path / "model.pth",
        "MODEL.DEVICE": "cpu",
    }
    cfg = get_config(
        shapes_directory / "tiny.yaml", [item for pair in settings.items() for item in pair]
    )
    torch.manual_seed(0)
    model = build_model(cfg)
    for conv in (model.head.classify, model.head.regress):
        torch.nn.init.normal_(conv.weight, std=0.3)
    torch.save(model.state_dict(), cfg.MODEL.WEIGHTS)
    path = tmp_path / "model.onnx"
    onnx.save(export_onnx_model(load_model_artifact(cfg)), path)
    assert_tensorrt_types(onnx.load(path))
    image = cv2.imread(str(sample_image_path))
    assert assert_top_detections_match(compile_file(path), Predictor(cfg), image) >= 3


def test_check_exportable_rejects_deformable_convolution():
    with pytest.raises(UserError, match="DCN"):
        check_exportable(get_config("mp_polarmask_R_50_DCN_1x"))
