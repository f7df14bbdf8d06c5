"""`VideoPredictions`, the loop over the frames of a video, stream, camera or multi-page file."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..data.image_channels import Page
from ..data.image_io import read_header, read_oriented_pages
from ..data.video_io import Camera, StreamUrl, VideoFile, VideoStream
from ..errors import UserError
from ..outputs.result_writers import RegionCount, ResultFormatter
from .inputs import Source
from .prediction import ImageOrigin, Prediction, validate_min_area
from .regions import RegionCounter, RegionLayout
from .tracking import InstanceTracker, compute_max_missed_frames

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class VideoOptions:
    """The arguments of `Predictor.predict_video` that are the same for all inputs of a job."""

    threshold: float | None = None
    classes: str | Sequence[str] | None = None
    min_area: float = 0
    exclusive: bool = False
    stride: int = 1
    regions: RegionLayout | None = None

    def __post_init__(self) -> None:
        validate_min_area(self.min_area)
        if not isinstance(self.stride, Integral) or self.stride < 1:
            raise UserError(f"The stride must be a positive integer, not {self.stride!r}.")


class VideoPredictions(Iterator[Prediction]):
    """The iterator of `Predictor.predict_video`. Its counts cover the frames yielded so far."""

    def __init__(
        self,
        predict_page: Callable[[Page], Prediction],
        formatter: ResultFormatter,
        source: Source,
        options: VideoOptions,
        tracker: InstanceTracker | None,
    ) -> None:
        self._source = source
        self._options = options
        self._predict_page = predict_page
        self._tracker = tracker
        self._counter: RegionCounter | None = None
        class_indices = formatter.class_indices or range(len(formatter.class_names))
        self._class_names = {index: formatter.class_names[index] for index in class_indices}
        self.video = _open_video(source, options.stride)
        self.header = None if self.video else read_header(Path(str(source.origin)))
        predictions = self._predict_frames()
        self._predictions = tracker.track_video(predictions) if tracker else predictions

    def __next__(self) -> Prediction:
        prediction = next(self._predictions)
        if self._options.regions and self._tracker:
            image_size = prediction["instances"].image_size
            max_absent_frames = compute_max_missed_frames(prediction.origin.duration) + 1
            self._counter = self._counter or RegionCounter(
                self._options.regions, image_size, max_absent_frames
            )
            detections = prediction.to_supervision(masks=False)
            track_ids = prediction["instances"].track_ids.tolist()
            detections.class_id = np.array(list(map(self._tracker.get_class, track_ids)), int)
            self._counter.update_counts(detections, image_size)
        return prediction

    def close(self) -> None:
        """Release the file, stream or camera before its last frame."""
        self._predictions.close()

    def count_tracks(self) -> dict[str, int]:
        """Return the number of distinct objects by class name, in descending order."""
        if not self._tracker:
            raise UserError("count_tracks needs predict_video(..., track=True).")
        counts = self._tracker.count_tracks_by_class().most_common()
        return {self._class_names[index]: count for index, count in counts}

    def list_region_counts(self) -> list[RegionCount]:
        """Return the counts of each line and zone, for each class."""
        if not self._counter:
            return []
        return self._counter.list_counts(self._source.name, self._class_names)

    def tabulate_regions(self) -> "pd.DataFrame":
        """Return `list_region_counts` as a table, with the columns of `--region-counts`."""
        import pandas as pd

        columns = [field.name for field in fields(RegionCount)]
        return pd.DataFrame(list(map(asdict, self.list_region_counts())), columns=columns)

    def draw_regions(self, rgb: np.ndarray) -> np.ndarray:
        """Return an `(H, W, 3)` frame with the lines, the zones and their current counts."""
        return self._counter.draw_regions(np.array(rgb)) if self._counter else rgb

    def _predict_frames(self) -> Generator[Prediction]:
        options = self._options
        for page, origin in self._read_pages():
            prediction = self._predict_page(page)
            prediction.origin = origin
            if options.min_area or options.exclusive:
                prediction = prediction.filter_instances(
                    min_area=options.min_area, exclusive=options.exclusive
                )
            yield prediction

    def _read_pages(self) -> Iterator[tuple[Page, ImageOrigin]]:
        source = self._source
        path = source.origin if isinstance(source.origin, Path) else None
        origin = ImageOrigin(path, source.name)
        for frame in self.video or ():
            time = round(frame.time, 6)
            yield frame.page, replace(origin, frame=frame.index, time=time, duration=frame.duration)
        if path and self.header:
            pages = enumerate(read_oriented_pages(path))
            for index, page in islice(pages, 0, None, self._options.stride):
                yield page, replace(origin, frame=index if self.header.page_count > 1 else None)


def _open_video(source: Source, stride: int) -> VideoFile | Camera | None:
    if isinstance(source.origin, int):
        return Camera(source.origin, stride)
    if isinstance(source.origin, StreamUrl):
        return VideoStream(source.origin, stride)
    return VideoFile(source.origin, stride) if source.is_video else None
