"""Writes H.264 in MP4, which browsers play, and keeps each frame's timestamp."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

_TIME_BASE = Fraction(1, 90_000)
# Reordered frames would make the container misstate the length of a variable-rate clip.
_ENCODER_OPTIONS = {"preset": "veryfast", "crf": "21", "bf": "0", "colorspace": "bt709"}


class VideoWriter:
    def __init__(self, path: Path) -> None:
        import av

        options = {"movflags": "+faststart"}
        self.container = av.open(str(path.absolute()), "w", "mp4", container_options=options)
        self.stream: Any = None
        self.durations: dict[int, int] = {}  # by timestamp, of the frames buffered in the encoder
        self.last_timestamp = -1

    def write_frame(
        self, rgb: np.ndarray, time: float, duration: float, pixel_aspect_ratio: Fraction | None
    ) -> None:
        """`time` and `duration` are in seconds."""
        import av
        from av.video.reformatter import Colorspace

        # yuv420p needs an even width and height.
        rgb = np.pad(rgb, [(0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)], "edge")
        if self.stream is None:
            self._add_stream(len(rgb), rgb.shape[1], duration, pixel_aspect_ratio)
        context = self.stream.codec_context
        frame = av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(
            context.width, context.height, "yuv420p", dst_colorspace=Colorspace.ITU709
        )
        frame.time_base = _TIME_BASE
        frame.pts = self.last_timestamp = max(round(time / _TIME_BASE), self.last_timestamp + 1)
        self.durations[self.last_timestamp] = max(round(duration / _TIME_BASE), 1)
        self._mux_packets(self.stream.encode(frame))

    def close(self) -> None:
        with self.container:
            if self.stream is not None:
                self._mux_packets(self.stream.encode(None))

    def _add_stream(
        self, height: int, width: int, interval: float, pixel_aspect_ratio: Fraction | None
    ) -> None:
        rate = Fraction(1 / interval).limit_denominator(1001) or Fraction(1)
        self.stream = self.container.add_stream("libx264", rate, _ENCODER_OPTIONS)
        context = self.stream.codec_context
        context.width, context.height, context.pix_fmt = width, height, "yuv420p"
        self.stream.time_base = context.time_base = _TIME_BASE
        if pixel_aspect_ratio:
            context.sample_aspect_ratio = pixel_aspect_ratio

    def _mux_packets(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self.durations.pop(packet.pts)
            self.container.mux(packet)
