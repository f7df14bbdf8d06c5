"""Reads the frames of a video file, a network stream or a camera, with their timestamps."""

import errno
import itertools
import logging
import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..errors import UserError
from .image_channels import Page, build_page
from .image_io import orient_page
from .image_types import TRANSPOSED_ORIENTATIONS, StoredImage, check_pixel_count

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv"),
    *(".mpeg", ".mpg", ".ts", ".mts", ".m2ts", ".mxf"),
    *(".h264", ".h265", ".hevc", ".mjpeg", ".mjpg"),
}
_STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "tcp", "udp")
# Without "file", so that a server's playlist cannot name a local file.
_STREAM_PROTOCOLS = ",".join([*_STREAM_SCHEMES, "tls", "rtp", "srtp", "crypto", "httpproxy"])
_STREAM_TIMEOUT = 15.0  # seconds, for the connection and for each packet
_DEFAULT_FRAME_RATE = 30
# For other containers, FFmpeg estimates the duration from the remaining data.
_FORMATS_WITH_DURATION = ("mov", "matroska", "avi", "asf", "flv", "mxf")
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
# EXIF orientation by (transposed, then flipped horizontally, and flipped vertically).
_ORIENTATIONS = {
    (False, False, False): 1,
    (False, True, False): 2,
    (False, True, True): 3,
    (False, False, True): 4,
    (True, False, False): 5,
    (True, True, False): 6,
    (True, True, True): 7,
    (True, False, True): 8,
}

logger = logging.getLogger(__name__)


@dataclass
class Frame:
    page: Page  # in its display orientation
    index: int  # from 0, counting the frames that a stride skips
    time: float  # seconds since the first frame
    duration: float  # seconds, including those of the frames that a stride skips


@dataclass(frozen=True)
class StreamUrl:
    """Any part of a URL can be a credential, so no message, file name or table contains it."""

    url: str = field(repr=False)

    @classmethod
    def from_text(cls, text: object) -> "StreamUrl | None":
        """Return None unless `text` is a URL. Raise `UserError` for an unsupported scheme."""
        match = re.match(r"([a-zA-Z][a-zA-Z0-9]+)://", text) if isinstance(text, str) else None
        if not match:
            return None
        if (scheme := match[1].lower()) not in _STREAM_SCHEMES:
            raise UserError(f"A stream's scheme must be one of {_STREAM_SCHEMES}, not {scheme!r}.")
        return cls(scheme + match.string[len(scheme) :])


class VideoFile:
    """Iteration yields all decodable frames, then raises `UserError` if the file is incomplete.

    Args:
        stride: only the frames whose index is a multiple of it are yielded.
    """

    def __init__(self, source: Any, stride: int = 1) -> None:
        self.source = source
        self.stride = stride
        self.name = str(source)
        self.container = self._open_container()
        stream: Any = self.container.streams.best("video")
        if not stream or not stream.codec_context:
            self.container.close()
            raise UserError(f"{self.name} has no video stream that can be decoded.")
        self.stream: Any = stream
        frame_rate = self.stream.average_rate or self.stream.guessed_rate or _DEFAULT_FRAME_RATE
        self.frame_interval = float(1 / frame_rate)
        self.pixel_aspect_ratio: Fraction | None = self.stream.sample_aspect_ratio
        self.expected_frame_count: int | None = -(-self.stream.frames // stride) or None
        self._end_times: dict[int, float] = {}  # by stream index, of the packets read so far
        self._start_times: list[float] = []
        self._error_count = 0  # of corrupt packets
        self._read_errno: int | None = None  # of the error that ended the reading

    def __iter__(self) -> Iterator[Frame]:
        first_time = None
        timestamp = -self.frame_interval
        orientation = 1
        with self.container:
            for index, frame in enumerate(self._decode_frames()):
                check_pixel_count(frame.width, frame.height)
                if first_time is None:
                    first_time = frame.time or 0
                    orientation = _get_orientation(frame)
                    if orientation in TRANSPOSED_ORIENTATIONS and self.pixel_aspect_ratio:
                        self.pixel_aspect_ratio = 1 / self.pixel_aspect_ratio
                # Some containers have no timestamps, or have them in decoding order.
                stored_time = -1 if frame.time is None else frame.time - first_time
                is_increasing = stored_time > timestamp
                timestamp = stored_time if is_increasing else timestamp + self.frame_interval
                if index % self.stride == 0:
                    duration = float(frame.duration * self.stream.time_base) or self.frame_interval
                    page = orient_page(_convert_frame(frame), orientation)
                    yield Frame(page, index, timestamp, self.stride * duration)
            if first_time is None:
                raise UserError(f"{self.name} has no frame that can be decoded.")
            self._check_duration()
            self._check_errors()

    def _open_container(self) -> Any:
        import av

        try:
            # A playlist with a video's suffix must not cause network access.
            return av.open(str(self.source.absolute()), "r", options={"protocol_whitelist": "file"})
        except av.FFmpegError as error:
            raise UserError(f"Cannot read the video {self.name}: {error.strerror}") from error

    def _decode_frames(self) -> Iterator[Any]:
        import av

        try:
            for packet in self.container.demux():
                self._record_packet(packet)
                if packet.stream is self.stream:
                    try:
                        yield from packet.decode()
                    except av.InvalidDataError:
                        self._error_count += 1
        except av.FFmpegError as error:
            self._read_errno = error.errno
            with suppress(av.FFmpegError):
                for frame in self.stream.decode(None):  # those that the decoder has buffered
                    frame.time_base = self.stream.time_base
                    yield frame

    def _record_packet(self, packet: Any) -> None:
        start = packet.dts if packet.pts is None else packet.pts
        stream_index = packet.stream.index
        if start is not None and packet.stream.type != "data":
            if stream_index not in self._end_times and packet.dts is not None:
                self._start_times.append(float(packet.dts * packet.time_base))
            end = float((start + (packet.duration or 0)) * packet.time_base)
            self._end_times[stream_index] = max(end, self._end_times.get(stream_index, end))
        self._error_count += packet.is_corrupt and packet.stream is self.stream

    def _check_duration(self) -> None:
        import av

        format_name = self.container.format.name.split(",")[0]
        stream = self.stream
        end_time = self._end_times.get(stream.index, 0)
        declared_end = 0.0
        if format_name == "avi":
            declared_end = float(stream.frames * stream.time_base)
        elif format_name == "mov":
            end_ticks = (stream.duration or 0) + (stream.start_time or 0)
            declared_end = float(end_ticks * stream.time_base)
        elif format_name in _FORMATS_WITH_DURATION:  # The duration is that of the longest stream.
            end_time = max(self._end_times.values(), default=0)
            declared_end = (self.container.duration or 0) / av.time_base
            if format_name in ("flv", "mxf"):  # These count from the first packet, others from 0.
                declared_end += min(self._start_times, default=0)
        if end_time < declared_end - max(1.5 * self.frame_interval, 0.05):
            raise UserError(
                f"{self.name} is cut short: it ends at {end_time:.2f} of {declared_end:.2f} s."
            )

    def _check_errors(self) -> None:
        is_truncated = self.container.format.name == "asf" and _is_truncated_asf(self.source)
        if self._error_count or self._read_errno or is_truncated:
            raise UserError(f"{self.name} is corrupt or cut short: some frames are missing.")


class VideoStream(VideoFile):
    """Yields a network stream's frames in order, until the server ends it."""

    def _open_container(self) -> Any:
        import av

        self.name = "The stream"
        # RTSP over UDP loses packets whenever inference is slower than the stream.
        options = {"protocol_whitelist": _STREAM_PROTOCOLS, "rtsp_flags": "prefer_tcp"}
        try:
            return av.open(self.source.url, "r", options=options, timeout=_STREAM_TIMEOUT)
        except av.ExitError:
            reason = f"no data within {_STREAM_TIMEOUT:g} s"
        except av.FFmpegError as error:
            reason = str(error.strerror)
        raise UserError(f"Cannot read the stream: {reason}")  # FFmpeg's exception has the URL.

    def _check_errors(self) -> None:
        if self._read_errno == errno.EIO:  # An HTTP response without a length has no other end.
            logger.warning("The server closed the stream's connection.")
        elif self._read_errno:
            raise UserError(f"The stream failed, or sent no data for {_STREAM_TIMEOUT:g} s.")
        if self._error_count:  # These are normal before a live stream's first keyframe.
            logger.warning("Skipped corrupt packets of the stream: %d.", self._error_count)


class Camera:
    """Reads through OpenCV, which opens a camera by index on every operating system."""

    pixel_aspect_ratio = None
    expected_frame_count = None

    def __init__(self, camera_index: int, stride: int = 1) -> None:
        self.stride = stride
        self.camera_index = camera_index

    def __iter__(self) -> Iterator[Frame]:
        capture = cv2.VideoCapture(self.camera_index)
        frame_rate = capture.get(cv2.CAP_PROP_FPS)
        duration = self.stride / (frame_rate if frame_rate > 0 else _DEFAULT_FRAME_RATE)
        first_time = None
        previous_time = math.inf
        try:
            for index in itertools.count():
                if (bgr := capture.read()[1]) is None:
                    break
                if index % self.stride:
                    continue
                # Frames are dropped during inference, so the frame count does not give the time.
                now = time.monotonic()
                first_time = now if first_time is None else first_time
                rgb = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
                yield Frame(
                    Page(rgb, rgb), index, now - first_time, max(duration, now - previous_time)
                )
                previous_time = now
        finally:
            capture.release()
        if first_time is None:
            raise UserError(f"Cannot read video from camera {self.camera_index}.")


def _is_truncated_asf(path: Path) -> bool:
    """FFmpeg discards an ASF file's duration if the file is shorter than its header declares."""
    with path.open("rb") as file:
        file_properties = file.read(4096).partition(_ASF_FILE_PROPERTIES_GUID)[2]
    return path.stat().st_size < int.from_bytes(file_properties[24:32], "little")


def _get_orientation(frame: Any) -> int:
    """Return the EXIF orientation that is nearest to the frame's display matrix."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return 1
    # The displayed position of (x, y) is (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
    is_transposed = abs(b) > abs(a)
    return _ORIENTATIONS[(True, c < 0, b < 0) if is_transposed else (False, a < 0, d < 0)]


def _convert_frame(frame: Any) -> Page:
    """Grayscale or RGB of over 8 bits is sensor data, and keeps its values. YUV becomes 8-bit."""
    components = frame.format.components
    bit_count = components[0].bits
    has_alpha = any(component.is_alpha for component in components)
    is_gray = len(components) == 1
    if bit_count <= 8 or not (is_gray or frame.format.is_rgb):
        values = frame.to_ndarray(format="rgba" if has_alpha else "rgb24")
    else:
        pixel_format = "gray16le" if is_gray else "rgba64le" if has_alpha else "rgb48le"
        values = frame.to_ndarray(format=pixel_format) >> max(16 - bit_count, 0)
    if has_alpha:
        return build_page(StoredImage(values[..., :3], values[..., 3]))
    return build_page(StoredImage(np.atleast_3d(values)))
