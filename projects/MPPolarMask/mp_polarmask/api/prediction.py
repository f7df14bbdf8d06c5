"""`predict_files`, the function behind `mp-polarmask predict`."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ..atomic_write import reserve_temporary_path
from ..errors import ResultError, UserError
from ..formatting import format_count
from ..inference.inputs import Source, find_inputs
from ..inference.pipeline import PredictionJob, Task
from ..inference.predictor import Predictor
from ..inference.regions import RegionLayout, Regions
from ..inference.scale_selection import TileOption, parse_tile_option
from ..inference.tracking import DEFAULT_MIN_DURATION, InstanceTracker
from ..inference.video import VideoOptions
from ..logger import collapse_repeated_warnings
from ..manifest import DATASET_KIND, LABEL_IMAGE_KIND
from ..outputs.dataset_writers import DatasetDirectoryWriter, open_coco_writer
from ..outputs.output_directory import OutputDirectory
from ..outputs.output_files import OutputFiles
from ..outputs.result_writers import (
    RegionCount,
    open_count_writer,
    open_region_writer,
    parse_column_groups,
    select_result_writer,
    validate_pixels_per_unit,
)
from ..progress import ProgressBar
from .options import Overrides, PathLike, Paths, list_paths, load_model
from .process_state import isolate_process_state

logger = logging.getLogger(__name__)


@dataclass
class PredictionSummary:
    """The result of `predict_files`. `print` shows it as one line, plus any region counts.

    Attributes:
        image_count: the number of images, pages and frames that were segmented.
        object_counts: by class name, in descending order. With tracking, the number of tracks.
        short_track_count: the tracks that `object_counts` omits. None without tracking.
        region_counts: for each video, line or zone, and class, with the fields of that table.
        output_paths: the files and directories that were written.
        errors: the error message of each unreadable input, by its name.
    """

    image_count: int = 0
    object_counts: dict[str, int] = field(default_factory=dict)
    short_track_count: int | None = None
    region_counts: list[RegionCount] = field(default_factory=list)
    output_paths: list[Path] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        objects = str(sum(self.object_counts.values()))
        if self.short_track_count is not None:
            objects += " distinct"
        if self.object_counts:
            objects += f" ({', '.join(f'{n} {name}' for name, n in self.object_counts.items())})"
        if self.short_track_count:
            objects += f", and {self.short_track_count} too brief to count"
        paths = ", ".join(map(str, self.output_paths)) or "nothing"
        has_several_videos = len({count.file_name for count in self.region_counts}) > 1
        region_lines = [
            f"{count.file_name}, {count}" if has_several_videos else str(count)
            for count in self.region_counts
            if count.in_count or count.out_count or count.max_occupancy
        ]
        if self.region_counts and not region_lines:
            region_lines = ["No object crossed a line or was in a zone."]
        totals = f"Images: {self.image_count}. Objects: {objects}. Wrote {paths}."
        return "\n".join([totals, *region_lines])


@isolate_process_state()
def predict_files(
    model: PathLike | None = None,
    inputs: Paths | None = None,
    *,
    webcam: int | None = None,
    output_directory: PathLike | None = None,
    results: Paths | None = None,
    columns: str | Sequence[str] | None = None,
    counts: PathLike | None = None,
    region_counts: PathLike | None = None,
    labels: PathLike | None = None,
    dataset: PathLike | None = None,
    threshold: float | None = None,
    classes: str | Sequence[str] | None = None,
    image_size: int | None = None,
    device: str | None = None,
    tile: TileOption = "auto",
    precision: str | None = None,
    stride: int = 1,
    track: bool = False,
    min_track_duration: float = DEFAULT_MIN_DURATION,
    lines: Regions = (),
    zones: Regions = (),
    anchor: str = "center",
    min_area: float = 0,
    exclusive: bool = False,
    pixels_per_unit: float | None = None,
    captions: bool = True,
    rays: bool = False,
    embedding: bool = False,
    overrides: Overrides = (),
    overwrite: bool = False,
) -> PredictionSummary:
    """Segment images and videos and write the results, as `mp-polarmask predict` does.

    Example:
        >>> summary = predict_files("output/mine", "new_images", results="objects.csv")
        >>> summary.object_counts

    Args:
        model: a run directory, a checkpoint in one, an ONNX file, or a config file with
            MODEL.WEIGHTS. None loads the bundled pretrained model.
        inputs: images, videos, globs, or directories, which are searched recursively. Or the URL
            of one stream, which is recorded until its end or an interrupt.
        webcam: the number of a camera to record until an interrupt, instead of `inputs`.
        output_directory: for visualizations. Without any output, it is output/predictions.
        results: one or several files with an entry for each object: .json (COCO results) or .csv.
        columns: the column groups of `results`, as for `Prediction.to_dataframe`.
        counts: a .csv file for the number of objects by image and class.
        region_counts: a .csv file for the totals of each line and zone, by class.
        labels: a directory for label images, whose values are `object_id`.
        dataset: labels to correct and train on: .json (COCO), .yaml (YOLO) or a directory
            (labelme).
        threshold, device, tile, precision: as for `Predictor`.
        classes: the name or names of the classes to keep.
        image_size: the longest edge of the network's input, in pixels. The default is the run's.
        stride, track, min_track_duration, lines, zones, anchor: as for `Predictor.predict_video`.
        min_area: drop objects of fewer pixels.
        exclusive: assign overlapping pixels to the object with the highest score.
        pixels_per_unit: also give lengths and areas in units of this many pixels.
        captions: draw class names and scores.
        rays: draw the centres and their rays.
        embedding: draw the embedding mask head's pixel embedding beside the image.
        overrides: config keys and their values.
        overwrite: also replace files that MP-PolarMask did not write, but never an input.

    Raises:
        UserError: if the model or an argument is invalid.
        ResultError: after the other inputs, if one was unreadable. A result file such as x.csv is
            then written as x.partial.csv, as it is after a `KeyboardInterrupt`.
    """
    validate_pixels_per_unit(pixels_per_unit)
    column_groups = parse_column_groups(columns)
    regions = RegionLayout.from_arguments(lines, zones, anchor)
    if region_counts and not regions:
        raise UserError("--region-counts needs a --line or a --zone.")
    options = VideoOptions(None, classes, min_area, exclusive, stride, regions)
    tile = parse_tile_option(tile)
    output_directory, counts, region_counts, labels, dataset = (
        Path(path) if path else None
        for path in (output_directory, counts, region_counts, labels, dataset)
    )
    sources = _find_sources(list_paths(inputs), webcam)
    if dataset and any(source.is_video for source in sources):
        raise UserError("--dataset takes images. For video, use --results.")
    result_writers = _select_result_writers(
        list_paths(results), counts, region_counts, dataset, sources
    )
    if not (output_directory or result_writers or labels or dataset):
        output_directory = Path("output/predictions")
    input_paths = [source.origin for source in sources if isinstance(source.origin, Path)]
    kinds = {dataset: DATASET_KIND, counts: "counts", region_counts: "regions"}
    files = {
        path: OutputFiles(kinds.get(path, "results"), overwrite, input_paths)
        for path in result_writers
    }
    for path in result_writers:
        files[path].check_writable(path)
    visualizations = (
        OutputDirectory(output_directory, overwrite, input_paths) if output_directory else None
    )
    label_images = (
        OutputDirectory(labels, overwrite, input_paths, LABEL_IMAGE_KIND) if labels else None
    )
    dataset_writer = _build_dataset_writer(dataset, sources, overwrite)
    stems = Counter(source.stem.casefold() for source in sources)
    tasks = [_build_task(source, visualizations, label_images, stems) for source in sources]

    if track or regions or stride > 1:
        _check_has_frames(sources)
    tracking = InstanceTracker(min_track_duration) if track or regions else None
    artifact = load_model(model, threshold, image_size, device, overrides)
    if embedding and not artifact.cfg.MODEL.MP_POLARMASK.CARVING.ENABLED:
        raise UserError(
            "--embedding needs a model with an embedding mask head, such as finetune_R_18_semiconv."
        )
    if rays and artifact.is_version_1_export:
        raise UserError("A file of format version 1 has no rays for --rays. Export its run again.")
    predictor = Predictor(artifact, masks="rle", tile=tile, precision=precision)
    _, formatter = predictor.resolve_options(None, classes)
    formatter = formatter.select_measurements(column_groups, pixels_per_unit)
    summary = PredictionSummary()
    with ExitStack() as cleanup:
        temporary_paths = {
            path: cleanup.enter_context(reserve_temporary_path(path)) for path in result_writers
        }
        with ExitStack() as writers:
            job = PredictionJob(
                predictor,
                writers=[
                    writers.enter_context(result_writers[p](temporary_paths[p], formatter))
                    for p in result_writers
                ],
                visualization_directory=visualizations,
                label_image_directory=label_images,
                options=options,
                draws_captions=captions,
                draws_rays=rays,
                draws_embedding=embedding,
                accepts_multiple_pages=not dataset,
                tracking=tracking,
            )
            if dataset_writer:
                dataset_writer.register_classes(artifact.class_names)
                job.writers.append(dataset_writer.write_annotations)
            is_interrupted = _process_tasks(job, tasks, summary.errors)
        if job.image_count:
            directories = (
                output_directory,
                labels,
                dataset_writer.path if dataset_writer else None,
            )
            summary.output_paths += filter(None, directories)
            is_complete = not (summary.errors or is_interrupted)
            summary.output_paths += [
                files[path].commit_result(temporary_path, path, is_complete)
                for path, temporary_path in temporary_paths.items()
            ]
    _count_objects(job, summary)
    if is_interrupted:
        logger.warning("Interrupted. %s", summary)
        raise KeyboardInterrupt
    if summary.errors:
        raise ResultError(_format_errors(summary.errors), summary)
    return summary


def _count_objects(job: PredictionJob, summary: PredictionSummary) -> None:
    class_names = job.predictor.class_names
    counts = job.tracking.count_tracks_by_class() if job.tracking else job.class_counts
    summary.image_count = job.image_count
    summary.region_counts = job.region_counts
    summary.object_counts = {class_names[index]: count for index, count in counts.most_common()}
    if job.tracking:
        summary.short_track_count = job.tracking.short_track_count


def _format_errors(errors: dict[str, str]) -> str:
    lines = [
        message if Path(name).name in message else f"{name}: {message}"
        for name, message in errors.items()
    ]
    return "\n  ".join([f"{format_count(len(errors), 'input')} failed:", *lines])


def _select_result_writers(
    results: list[str],
    counts: Path | None,
    region_counts: Path | None,
    dataset: Path | None,
    sources: list[Source],
) -> dict[Path, Callable[..., Any]]:
    """Return the writer of each result file, by path."""
    result_writers: list[tuple[Path, Callable[..., Any]]] = [
        (path, select_result_writer(path)) for path in map(Path, results)
    ]
    if dataset and dataset.suffix.lower() == ".json":
        root = Path(str(sources[0].origin)).parents[len(Path(sources[0].name).parts) - 1]
        result_writers.append((dataset, partial(open_coco_writer, image_directory=root)))
    for table_path, open_writer in [
        (counts, open_count_writer),
        (region_counts, open_region_writer),
    ]:
        if not table_path:
            continue
        if table_path.suffix.lower() != ".csv":
            raise UserError(f"A table of counts must be a .csv file, not {table_path}.")
        result_writers.append((table_path, open_writer))
    if len({path.resolve() for path, _ in result_writers}) < len(result_writers):
        raise UserError(
            "Give each --results, --counts, --region-counts and --dataset a different file."
        )
    return dict(result_writers)


def _build_dataset_writer(
    path: Path | None, sources: list[Source], overwrite: bool
) -> DatasetDirectoryWriter | None:
    if not path or path.suffix.lower() == ".json":
        return None
    image_paths = {source.name: Path(str(source.origin)) for source in sources}
    dataset = DatasetDirectoryWriter(
        path, image_paths, OutputFiles(DATASET_KIND, overwrite, image_paths.values())
    )
    dataset.check_writable()
    return dataset


def _find_sources(patterns: list[str], webcam: int | None) -> list[Source]:
    if bool(patterns) == (webcam is not None):
        raise UserError("Give either inputs or webcam: predict_files(model, inputs).")
    return find_inputs(patterns) if webcam is None else [Source.from_argument(webcam)]


def _check_has_frames(sources: list[Source]) -> None:
    if not any(
        source.is_video or source.name.lower().endswith((".tif", ".tiff", ".gif"))
        for source in sources
    ):
        raise UserError(
            "--track, --line, --zone and --stride take videos, or TIFF stacks of frames."
        )


def _build_task(
    source: Source,
    visualizations: OutputDirectory | None,
    labels: OutputDirectory | None,
    stems: Counter[str],
) -> Task:
    is_new = source.is_live  # A recording cannot be made again.
    input_suffix = Path(str(source.origin)).suffix
    image_suffix = input_suffix if input_suffix.lower() in (".jpg", ".jpeg") else ".png"
    suffix = ".mp4" if source.is_video else image_suffix
    # The input's name in a table must identify its label image.
    is_stem_shared = stems[source.stem.casefold()] > 1
    label_stem = source.stem + input_suffix if is_stem_shared else source.stem
    return Task(
        source,
        visualizations.reserve_path(source.stem, suffix, is_new) if visualizations else None,
        labels.reserve_path(label_stem, ".tif", is_new) if labels else None,
    )


@collapse_repeated_warnings()
def _process_tasks(job: PredictionJob, tasks: list[Task], errors: dict[str, str]) -> bool:
    """Add the message of each failed task to `errors`. Return whether the job was interrupted."""
    try:
        for task in ProgressBar(tasks, "Predicting", unit="file", disable=len(tasks) == 1):
            try:
                job.process_task(task)
            except (UserError, OSError) as error:
                errors[task.source.name] = str(error)
    except KeyboardInterrupt:  # A recording ends with Ctrl-C.
        return not tasks[0].source.is_live
    return False
