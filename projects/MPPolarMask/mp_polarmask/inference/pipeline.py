"""Runs prediction on one input file after another, and writes the requested outputs."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..atomic_write import reserve_temporary_path
from ..data.image_types import ImageHeader
from ..errors import UserError
from ..outputs.label_images import LabelImageWriter
from ..outputs.output_directory import OutputDirectory
from ..outputs.result_writers import RegionCount, Writer
from ..outputs.video_writer import VideoWriter
from ..outputs.visualizer import draw_embedding
from ..progress import ProgressBar
from ..structures.mask_crop import render_label_image
from .inputs import Source
from .prediction import Prediction
from .predictor import Predictor
from .tracking import InstanceTracker
from .video import VideoOptions, VideoPredictions

logger = logging.getLogger(__name__)


@dataclass
class Task:
    source: Source
    visualization_path: Path | None
    label_image_path: Path | None


@dataclass
class PredictionJob:
    predictor: Predictor
    writers: list[Writer]
    visualization_directory: OutputDirectory | None
    label_image_directory: OutputDirectory | None
    options: VideoOptions
    draws_rays: bool
    draws_captions: bool
    draws_embedding: bool
    accepts_multiple_pages: bool
    tracking: InstanceTracker | None = None
    image_count: int = 0
    class_counts: Counter[int] = field(default_factory=Counter)  # objects, by class index
    region_counts: list[RegionCount] = field(default_factory=list)

    def process_task(self, task: Task) -> None:
        frames = self.predictor.open_source(task.source, self.options, self.tracking)
        with closing(frames), ExitStack() as stack:
            stack.callback(lambda: self.region_counts.extend(frames.list_region_counts()))
            label_writer = None
            if self.label_image_directory and task.label_image_path:
                output = _open_incremental_file(
                    self.label_image_directory, task.label_image_path, task.source
                )
                temporary_path = stack.enter_context(output)
                label_writer = stack.enter_context(closing(LabelImageWriter(temporary_path)))
            predictions = self._write_results(frames, label_writer)
            if frames.header:
                self._process_pages(frames, frames.header, predictions, task)
            else:
                self._process_video(frames, predictions, task)

    def _write_results(
        self, frames: VideoPredictions, label_writer: LabelImageWriter | None
    ) -> Iterator[Prediction]:
        """Yield each prediction after its results and its label image are written."""
        for prediction in frames:
            self.image_count += 1
            record, instances, values = prediction.get_writer_arguments(self.image_count)
            self.class_counts.update(instances.pred_classes.tolist())
            if region_counts := frames.list_region_counts():
                record["region_counts"] = region_counts
            for write_results in self.writers:
                write_results(record, instances, values)
            if label_writer:
                label_writer.write_page(render_label_image(instances))
            yield prediction

    def _process_pages(
        self,
        frames: VideoPredictions,
        header: ImageHeader,
        predictions: Iterator[Prediction],
        task: Task,
    ) -> None:
        path = Path(str(task.source.origin))
        page_count = header.page_count
        if page_count > 1 and not self.accepts_multiple_pages:
            raise UserError(
                f"{path} has {page_count} pages, which --dataset cannot name. Use --results."
            )
        if page_count > 1 and header.has_unnamed_axis:
            logger.warning(
                "%s does not name its axes, so its %d pages are read as frames. If they are "
                "channels, save it as an ImageJ composite or OME-TIFF, or with the channels last.",
                path,
                page_count,
            )
        directory = self.visualization_directory
        for prediction in predictions:
            if directory and (output_path := task.visualization_path):
                if page_count > 1:
                    page_number = f"{prediction.origin.frame:0{len(str(page_count - 1))}}"
                    stem = f"{task.source.stem}_frame{page_number}"
                    output_path = directory.reserve_path(stem, output_path.suffix)
                directory.save_image(self._draw_visualization(frames, prediction), output_path)

    def _process_video(
        self, frames: VideoPredictions, predictions: Iterator[Prediction], task: Task
    ) -> None:
        video = frames.video
        assert video
        with ExitStack() as stack:
            writer = None
            if self.visualization_directory and task.visualization_path:
                output = _open_incremental_file(
                    self.visualization_directory, task.visualization_path, task.source
                )
                writer = stack.enter_context(closing(VideoWriter(stack.enter_context(output))))
            for prediction in ProgressBar(
                predictions, task.source.name, video.expected_frame_count, leave=False, unit="frame"
            ):
                if writer:
                    rgb = self._draw_visualization(frames, prediction)
                    origin = prediction.origin
                    writer.write_frame(rgb, origin.time, origin.duration, video.pixel_aspect_ratio)

    def _draw_visualization(self, frames: VideoPredictions, prediction: Prediction) -> np.ndarray:
        rgb = prediction.draw_visualization(self.draws_captions, self.draws_rays)
        rgb = frames.draw_regions(rgb)
        if not self.draws_embedding:
            return rgb
        embedding = self.predictor.compute_embedding(prediction.load_image())
        return np.hstack([rgb, draw_embedding(embedding, *rgb.shape[:2])])


@contextmanager
def _open_incremental_file(
    directory: OutputDirectory, path: Path, source: Source
) -> Iterator[Path]:
    """Yield a temporary path to append frames to. After an error it is kept as a partial file."""
    is_complete = source.is_live  # A recording ends with Ctrl-C.
    with reserve_temporary_path(path) as temporary_path:
        try:
            yield temporary_path
            is_complete = True
        finally:
            if temporary_path.exists():
                directory.files.commit_result(temporary_path, path, is_complete)
