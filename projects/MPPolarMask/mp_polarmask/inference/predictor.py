"""`Predictor`, the Python API for inference."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor

from ..checkpoint.model_loading import ModelArtifact, load_model_artifact, validate_threshold
from ..config import get_option
from ..data.bit_depth import IntensityNormalizer
from ..data.input_images import (
    ImageLike,
    ImageReference,
    InputImage,
    convert_page,
    load_input_image,
)
from ..errors import UserError
from ..modeling.candidate_selection import TopKLimits
from ..modeling.mask_head import compute_dense_embeddings, get_mask_stride
from ..modeling.meta_arch import MPPolarMask
from ..modeling.postprocessing import MASK_FORMATS, ImageSize, ModelInput
from ..modeling.ray_refiner import FINE_STRIDE
from ..ops import copy_to_device
from ..outputs.result_writers import ResultFormatter
from .backend import InferenceBackend, ModelOutput
from .class_filter import filter_classes, find_class_indices
from .full_graph_backend import FullGraphBackend
from .inputs import Source
from .prediction import ImageOrigin, Prediction
from .regions import RegionLayout, Regions
from .scale_selection import ScaleDecision, ScaleSelector, TileOption, parse_tile_option
from .tiling import ScaledImage, Tiler
from .torch_backend import TorchBackend
from .tracking import DEFAULT_MIN_DURATION, InstanceTracker
from .training_scale import TrainingScale
from .transparency import remove_transparent_instances
from .video import VideoOptions, VideoPredictions

ClassNames = str | Iterable[str] | None

_MAX_GPU_BATCH_SIZE = 16
_MAX_PENDING_INPUTS = 64  # resized images in incomplete batches
_SCALE_SELECTION_PERIOD = 30  # frames, until scale selection detects an object


class Predictor:
    """Segments images with a trained model, like Detectron2's `DefaultPredictor`.

    It also decodes files, batches lists of images on a GPU, and tiles large images.

    Example:
        >>> predictor = Predictor("output/mine")
        >>> prediction = predictor("image.jpg", threshold=0.5)
        >>> masks = prediction["instances"].pred_masks
        >>> table = prediction.to_dataframe()

    Args:
        model: a run directory, a checkpoint in one, an exported ONNX file, or a config (a YAML
            file or a `CfgNode`) with MODEL.WEIGHTS. None loads the bundled pretrained model, which
            detects only people.
        threshold: the minimum score of a detection, from 0 to 1. The default is the threshold
            with the best F1 score in validation. For a `CfgNode`, it is SCORE_THRESH_TEST, and
            for an ONNX file, the threshold of its export.
        masks: the mask format. "bitmask" returns `pred_masks`, and "rle" returns `pred_rles`.
            "polygon" skips rasterization and returns neither, except for a tiled image or a model
            with CARVING.ENABLED: their polygons do not define the masks, so they get `pred_rles`.
        tile: "auto" tiles an image whose field of view is larger than in training. "off" never
            tiles. With an integer, every image is tiled, and a square of that many pixels per edge
            is scaled to the size of a training image.
        device: a PyTorch device, such as "cpu" or "cuda:1". The default is CUDA if it is
            available. An ONNX file runs only on the CPU.
        precision: the dtype of the network's layers: "float32", "float16" or "bfloat16". The
            default is "float16" on a GPU, "bfloat16" on a CPU that is faster in it, and otherwise
            "float32". After an overflow, a PyTorch model switches to float32 and predicts again.
        runtime: "openvino" or "onnxruntime", for an ONNX file only. The default is the first of
            these that is installed.
        cuda_graphs: whether to replay the dense network as a CUDA graph, for each of the 16 most
            recent input shapes. It needs a GPU.

    Attributes:
        class_names: the name of each class index in `pred_classes`.
        cfg: the model's config, with every key that inference reads resolved.
        network: the backend that runs the model. It has the `device` and `precision` in use.

    Raises:
        UserError: if the model cannot be loaded, or an argument is invalid.
    """

    def __init__(
        self,
        model: str | Path | CfgNode | ModelArtifact | None = None,
        *,
        threshold: float | None = None,
        masks: str = "bitmask",
        tile: TileOption = "auto",
        device: str | None = None,
        precision: str | None = None,
        runtime: str | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        get_option("masks", masks, dict.fromkeys(MASK_FORMATS))
        artifact = (
            model if isinstance(model, ModelArtifact) else load_model_artifact(model, threshold)
        )
        self.class_names = artifact.class_names
        self.cfg = artifact.cfg
        self.cfg.MODEL.DEVICE = str(device or self.cfg.MODEL.DEVICE)
        self.normalizer = IntensityNormalizer.from_config(self.cfg)
        self.network: InferenceBackend = _build_backend(artifact, precision, runtime, cuda_graphs)
        self._mask_format = masks
        self._formatter = ResultFormatter(artifact.class_names, artifact.category_ids)
        self._limits = TopKLimits.from_config(self.cfg)
        training_scale = TrainingScale.from_config(self.cfg)
        tiler = Tiler(training_scale, self.network.predict, self.network.device)
        self.scale_selector = ScaleSelector(tiler, parse_tile_option(tile))

    @property
    def model(self) -> MPPolarMask | None:
        """The PyTorch module, with fused batch norms, or None for an ONNX file."""
        return self.network.model if isinstance(self.network, TorchBackend) else None

    @overload
    def __call__(
        self, images: ImageLike, *, threshold: float | None = None, classes: ClassNames = None
    ) -> Prediction: ...
    @overload
    def __call__(
        self,
        images: list[Any] | tuple[Any, ...] | Iterator[Any],
        *,
        threshold: float | None = None,
        classes: ClassNames = None,
    ) -> list[Prediction]: ...
    @torch.no_grad()
    def __call__(
        self, images: Any, *, threshold: float | None = None, classes: ClassNames = None
    ) -> Any:
        """Segment one image, or several.

        Args:
            images: a file path, a PIL image, or a grayscale, BGR or BGRA NumPy array of any bit
                depth. Or a list, tuple or iterator of these, of any sizes: each file is decoded
                when it is needed. A prediction refers to its array without copying it. It decodes
                the file of a list again when it needs the pixels.
            threshold: the minimum score in this call. The default is the predictor's.
            classes: the name or names of the classes to return. None returns all classes.

        Returns:
            A `Prediction` for one image, and a list of those for several. Its N `["instances"]`
            are sorted by descending score, and are in the pixels of the original image:

            - `scores`, `pred_classes`: `(N,)`.
            - `pred_boxes`: `Boxes`, the bounding box of each mask.
            - `pred_masks`: `(N, H, W)` bool, or `pred_rles`: N COCO RLEs, depending on `masks`.
              The bitmasks of a large tiled image are decoded on demand.
            - `pred_polygons`: `(N, P, V, 2)`, P polygons whose union is the mask, padded by
              repeating a vertex. With CARVING.ENABLED, they only enclose the mask.
            - `pred_centers`, `pred_ray_ends`: `(N, S, 2)` and `(N, S, num_rays, 2)`, for the S
              polar contours of an instance. The main contour is first.

        Raises:
            UserError: if an image cannot be read, a class name is unknown, or the network's output
                is not finite in float32.
        """
        is_single = not isinstance(images, (list, tuple, Iterator))
        limits, formatter = self.resolve_options(threshold, classes)
        predictions: list[Prediction] = []
        transparent_masks: dict[int, np.ndarray | None] = {}  # of the pending images, by index
        unreviewed_images: dict[int, tuple[ScaledImage, str]] = {}  # likewise, with their names

        def store_instances(index: int, instances: Instances) -> None:
            instances = filter_classes(instances, formatter.class_indices)
            is_transparent = transparent_masks.pop(index)
            predictions[index]["instances"] = remove_transparent_instances(
                instances, is_transparent
            )

        def iterate_untiled_inputs() -> Iterator[tuple[int, ModelInput]]:
            for index, source in enumerate([images] if is_single else images):
                input_image = load_input_image(source, self.normalizer)
                origin = ImageOrigin.from_source(source)
                retained_image: InputImage | ImageReference = input_image
                if origin.path and not is_single:
                    retained_image = ImageReference(origin.path, self.normalizer)
                placeholder = Instances(input_image.pixels.shape[:2])
                predictions.append(Prediction(placeholder, retained_image, formatter, origin))
                transparent_masks[index] = input_image.is_transparent
                image = self._read_image(input_image)
                name = str(source) if origin.path else ""
                decision = self.scale_selector.select_scale(image, name)
                if decision.needs_review:
                    unreviewed_images[index] = image, name
                if decision.scale_factor:
                    store_instances(index, self._predict_image(image, decision, limits))
                else:
                    yield index, self._build_input(image)

        for batch in self._group_inputs(iterate_untiled_inputs()):
            outputs = self.network.predict(list(batch.values()), limits, self._mask_format)
            for index, output in zip(batch, outputs):
                instances = output["instances"]
                if index in unreviewed_images:
                    _, instances = self._review_scale(
                        instances, limits, *unreviewed_images.pop(index)
                    )
                store_instances(index, instances)
        return predictions[0] if is_single else predictions

    def predict_video(
        self,
        source: str | Path | int,
        *,
        threshold: float | None = None,
        classes: ClassNames = None,
        stride: int = 1,
        track: bool = False,
        min_track_duration: float = DEFAULT_MIN_DURATION,
        lines: Regions = (),
        zones: Regions = (),
        anchor: str = "center",
        min_area: float = 0,
        exclusive: bool = False,
    ) -> VideoPredictions:
        """Return an iterator over the `Prediction` of each frame, which it decodes on demand.

        Example:
            >>> video = predictor.predict_video("door.mp4", lines={"door": [0, 300, 640, 300]})
            >>> for prediction in video:
            ...     print(prediction.origin.time, prediction["instances"].track_ids)
            >>> video.count_tracks(), video.tabulate_regions()

        Args:
            source: a video file, a multi-page image file, a stream's URL, or a camera's number.
            threshold, classes: as in `__call__`.
            stride: predict only the frames whose index is a multiple of it.
            track: whether to add `track_ids` to the instances. Lines and zones imply it.
            min_track_duration: with tracking, an object that is detected for fewer seconds is
                dropped. To find out, the iterator reads up to twice that far ahead.
            lines: a list, or a dict by name, of `[x1, y1, x2, y2]` in pixels, whose crossings are
                counted. Looking from the first point to the second, "in" is towards the left.
            zones: the same for polygons, whose occupancy is counted. Two points are a rectangle.
            anchor: the position on an object's box that is counted: "center" or "bottom".
            min_area, exclusive: as in `Prediction.filter_instances`.

        Raises:
            UserError: if an argument is invalid or `source` cannot be opened. The iterator raises
                it after the last decodable frame of an incomplete video.
        """
        regions = RegionLayout.from_arguments(lines, zones, anchor)
        classes = classes if classes is None or isinstance(classes, str) else list(classes)
        options = VideoOptions(threshold, classes, min_area, exclusive, stride, regions)
        tracker = InstanceTracker(min_track_duration) if track or regions else None
        return self.open_source(Source.from_argument(source), options, tracker)

    def open_source(
        self, source: Source, options: VideoOptions, tracker: InstanceTracker | None
    ) -> VideoPredictions:
        """Return the iterator of `predict_video` for parsed arguments, or for a still image."""
        _, formatter = self.resolve_options(options.threshold, options.classes)
        predict_frame = self.sequence(
            source.name, threshold=options.threshold, classes=options.classes
        )
        return VideoPredictions(
            lambda page: predict_frame(convert_page(page, self.normalizer)),
            formatter,
            source,
            options,
            tracker,
        )

    def sequence(
        self, name: str = "", *, threshold: float | None = None, classes: ClassNames = None
    ) -> Callable[[ImageLike], Prediction]:
        """Return a function that segments the frames of one video or image stack, at one scale.

        Calling the predictor chooses between tiling and resizing for each image. The returned
        function keeps the choice of the first frame that shows an object, for each frame size.

        Args:
            name: the name of the video or stack, for log messages.
            threshold, classes: as in `__call__`.
        """
        limits, formatter = self.resolve_options(threshold, classes)
        decisions: dict[tuple[int, ...], ScaleDecision] = {}
        frame_numbers = itertools.count(1)
        min_score = self.scale_selector.tiler.training_scale.score_threshold

        @torch.no_grad()
        def predict_frame(frame: InputImage) -> Instances:
            image = self._read_image(frame)
            shape = image.pixels.shape
            if (decision := decisions.get(shape)) and not decision.needs_review:
                instances = self._predict_image(image, decision, limits)
                is_due = next(frame_numbers) % _SCALE_SELECTION_PERIOD == 0
                needs_selection = decision.is_provisional and (
                    is_due or (instances.scores > min_score).any()
                )
                if not needs_selection:
                    return instances
            decisions[shape], instances = self._select_and_predict(image, limits, name)
            return instances

        def predict_visible_instances(frame: ImageLike) -> Prediction:
            image = load_input_image(frame, self.normalizer)
            instances = filter_classes(predict_frame(image), formatter.class_indices)
            instances = remove_transparent_instances(instances, image.is_transparent)
            return Prediction(instances, image, formatter, ImageOrigin.from_source(frame))

        return predict_visible_instances

    @torch.no_grad()
    def predict_labelled_image(
        self, source: ImageLike, object_sizes: list[float] | None
    ) -> ModelOutput:
        """Segment an image at a scale that depends on its annotations, and not on the weights.

        Args:
            source: one image, in any form that `__call__` takes.
            object_sizes: the longest edge of each annotation's box, in pixels. With None, the
                scale is selected from the model's detections, as in `__call__`.
        """
        input_image = load_input_image(source, self.normalizer)
        image = self._read_image(input_image)
        _, instances = self._select_and_predict(image, self._limits, object_sizes=object_sizes)
        return {"instances": remove_transparent_instances(instances, input_image.is_transparent)}

    @torch.no_grad()
    def compute_embedding(self, image: ImageLike) -> Tensor:
        """Compute the semi-convolutional pixel embedding Ψ of an image, without tiling.

        Args:
            image: one image, in any form that `__call__` takes.

        Returns:
            Shape `(h, w, CARVING.DIMENSIONS)`, at stride 4 of the resized input.

        Raises:
            UserError: if the model has no embedding mask head (CARVING.ENABLED).
        """
        mask_head_cfg = self.cfg.MODEL.MP_POLARMASK.CARVING
        if not mask_head_cfg.ENABLED:
            raise UserError("This model has no embedding. Train with finetune_R_18_semiconv.")
        model_input = self._build_input(self._read_image(image))
        stride = get_mask_stride(mask_head_cfg.DETAIL)
        embedding = compute_dense_embeddings(
            self.network.compute_embedding_map(model_input), stride
        ).psi[0]
        step = FINE_STRIDE // stride
        input_size = model_input["image"].shape[1:]
        height, width = (math.ceil(length / FINE_STRIDE) for length in input_size)
        return embedding[::step, ::step][:height, :width]

    def resolve_options(
        self, threshold: float | None, classes: ClassNames
    ) -> tuple[TopKLimits, ResultFormatter]:
        """Validate the `threshold` and `classes` of a call, and return their effect."""
        validate_threshold(threshold)
        class_indices = None if classes is None else find_class_indices(classes, self.class_names)
        limits = replace(self._limits, score_threshold=threshold)
        return limits, replace(self._formatter, class_indices=class_indices)

    def _select_and_predict(
        self,
        image: ScaledImage,
        limits: TopKLimits,
        name: str = "",
        object_sizes: list[float] | None = None,
    ) -> tuple[ScaleDecision, Instances]:
        decision = self.scale_selector.select_scale(image, name, object_sizes)
        instances = self._predict_image(image, decision, limits)
        if decision.needs_review:
            return self._review_scale(instances, limits, image, name)
        return decision, instances

    def _review_scale(
        self, instances: Instances, limits: TopKLimits, image: ScaledImage, name: str
    ) -> tuple[ScaleDecision, Instances]:
        """Replace the `instances` of a single pass with those of tiles, if they show a field."""
        decision = self.scale_selector.review_scale(instances, name)
        if decision.scale_factor:
            instances = self._predict_image(image, decision, limits)
        return decision, instances

    def _predict_image(
        self, image: ScaledImage, decision: ScaleDecision, limits: TopKLimits
    ) -> Instances:
        if not decision.scale_factor:
            (output,) = self.network.predict([self._build_input(image)], limits, self._mask_format)
            return output["instances"]
        image = replace(image, scale_factor=decision.scale_factor)
        return self.scale_selector.tiler(image, limits, self._mask_format)

    def _read_image(self, source: ImageLike) -> ScaledImage:
        image = load_input_image(source, self.normalizer)
        return ScaledImage(image.pixels, image.channel_order != self.cfg.INPUT.FORMAT)

    def _build_input(self, image: ScaledImage) -> ModelInput:
        """Copy `image` to the device, and resize it there to the test size."""
        height, width = image.pixels.shape[:2]
        pixels = copy_to_device(torch.from_numpy(image.pixels), self.network.device)
        pixels = pixels.permute(2, 0, 1)
        size = self.scale_selector.tiler.training_scale.compute_input_size((height, width))
        if size != (height, width):
            # Antialiased resizing has a fast uint8 kernel on the CPU, and no uint8 kernel in CUDA.
            pixels = pixels if pixels.is_cpu else pixels.float()
            pixels = F.interpolate(pixels[None], size, mode="bilinear", antialias=True)[0]
        pixels = _flip_channels(pixels) if image.reverses_channels else pixels
        return {"image": pixels, "height": height, "width": width}

    def _group_inputs(
        self, inputs: Iterable[tuple[int, ModelInput]]
    ) -> Iterator[dict[int, ModelInput]]:
        """Yield batches of inputs by index.

        A batch has one padded size, because additional padding would change an image's results.
        """
        max_batch_size = 1 if self.network.device.type == "cpu" else _MAX_GPU_BATCH_SIZE
        batches: dict[ImageSize, dict[int, ModelInput]] = defaultdict(dict)
        for index, model_input in inputs:
            batches[self.network.get_padded_size(model_input)][index] = model_input
            fullest_size = max(batches, key=lambda size: len(batches[size]))
            pending_count = sum(map(len, batches.values()))
            if len(batches[fullest_size]) == max_batch_size or pending_count > _MAX_PENDING_INPUTS:
                yield batches.pop(fullest_size)
        yield from batches.values()


def _flip_channels(pixels: Tensor) -> Tensor:
    """Convert `(3, H, W)` between BGR and RGB. On a CPU, OpenCV is ten times as fast as `flip`."""
    if not pixels.is_cpu:
        return pixels.flip(0)
    array = pixels.permute(1, 2, 0).contiguous().numpy()
    return torch.from_numpy(cv2.cvtColor(array, cv2.COLOR_BGR2RGB)).permute(2, 0, 1)


def _build_backend(
    artifact: ModelArtifact, precision: str | None, runtime: str | None, cuda_graphs: bool
) -> InferenceBackend:
    if not artifact.is_exported:
        if runtime:
            raise UserError(f"runtime {runtime!r} is only for an exported ONNX file.")
        return TorchBackend(artifact, precision, cuda_graphs)
    if cuda_graphs or artifact.cfg.MODEL.DEVICE != "cpu":
        raise UserError("An exported file runs on the CPU here. On a GPU, use its run directory.")
    if artifact.is_version_1_export:
        return FullGraphBackend(artifact, runtime, precision)
    from .onnx_backend import OnnxBackend  # It imports ONNX, which takes time.

    return OnnxBackend(artifact, runtime, precision)
