"""Video decoding, and the videos that `predict` writes."""

from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from helpers import read_json
from PIL import Image

from mp_polarmask import UserError
from mp_polarmask.data.video_io import VideoFile

CONSTANT_RATE_TIMES = [i / 25 for i in range(40)]
VARIABLE_RATE_TIMES = [0, 0.04, 0.08, 0.5, 0.54, 1.5, 1.54]


def write_clip(
    path,
    rgb,
    times,
    codec="libx264",
    rate=25,
    audio_seconds=0,
    rotation=0,
    pixel_format="yuv420p",
    is_mirrored=False,
):
    options = {"movflags": "+faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", container_options=options) as container:
        stream = container.add_stream(codec, rate, {"bf": "0", "g": "1"})
        context = stream.codec_context
        context.height, context.width = rgb.shape[:2]
        context.pix_fmt = pixel_format
        if path.suffix != ".avi":
            context.time_base = Fraction(1, 60000)
        if rotation or is_mirrored:
            stream.set_display_rotation(rotation, hflip=is_mirrored)
        if audio_seconds:
            audio = container.add_stream("pcm_s16le", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(
                np.zeros((1, 8000 * audio_seconds), np.int16), layout="mono"
            )
            silence.sample_rate = 8000
            container.mux(audio.encode(silence))
        for time in times:
            frame = av.VideoFrame.from_ndarray(
                rgb, "rgb24" if rgb.shape[2:] == (3,) else pixel_format
            )
            frame.pts, frame.time_base = round(time * 60000), Fraction(1, 60000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.fixture
def rgb(sample_image_path):
    return np.array(Image.open(sample_image_path))


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_display_matrix_rotates_and_mirrors_frames(tmp_path, rotation, is_mirrored):
    pixels = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
    options = {"rotation": rotation, "is_mirrored": is_mirrored, "pixel_format": "rgb24"}
    clip = write_clip(tmp_path / "a.mov", pixels, CONSTANT_RATE_TIMES[:2], "png", **options)
    expected = np.rot90(pixels, rotation // 90)
    for frame in VideoFile(clip):
        assert np.array_equal(frame.page.pixels, expected[:, ::-1] if is_mirrored else expected)


def test_video_alpha_marks_transparent_pixels(tmp_path):
    rgba = np.full((6, 10, 4), 255, np.uint8)
    rgba[:2, :, 3] = 0
    clip = write_clip(tmp_path / "a.mov", rgba, CONSTANT_RATE_TIMES[:2], "png", pixel_format="rgba")
    assert np.array_equal(next(iter(VideoFile(clip))).page.is_transparent, rgba[..., 3] == 0)


@pytest.mark.parametrize(
    ("name", "times", "options"),
    [
        ("uneven.mkv", VARIABLE_RATE_TIMES, {}),
        ("uneven.mp4", VARIABLE_RATE_TIMES, {}),
        ("trimmed.mp4", [i / 25 for i in range(-20, 6)], {}),
        ("longer_sound.mkv", CONSTANT_RATE_TIMES[:6], {"audio_seconds": 2}),
        ("fast.mp4", [i / 120.037 for i in range(6)], {"rate": Fraction(120037, 1000)}),
        ("plain.avi", CONSTANT_RATE_TIMES[:6], {"codec": "mpeg4"}),
    ],
)
def test_h264_output_keeps_frame_timestamps(run_predict, rgb, tmp_path, name, times, options):
    clip = write_clip(tmp_path / name, rgb, times, **options)
    expected_times = [time for time in times if time >= 0]
    outputs = ["--output", tmp_path / "out", "--results", tmp_path / "r.json", "--threshold", 0.2]
    assert run_predict("--input", clip, *outputs) == 0
    with av.open(str(tmp_path / "out" / f"{clip.stem}.mp4")) as output:
        frames = list(output.decode(video=0))
        codec = output.streams.video[0].codec_context.codec
        assert (codec.name, frames[0].format.name) == ("h264", "yuv420p")
        assert [frame.time for frame in frames] == pytest.approx(expected_times, abs=1e-3)
        assert output.duration / 1e6 == pytest.approx(
            expected_times[-1] + expected_times[1], abs=0.045
        )
    times_by_frame = {result["frame"]: result["time"] for result in read_json(tmp_path / "r.json")}
    assert times_by_frame == pytest.approx(dict(enumerate(expected_times)), abs=1e-3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.wmv", "a.flv"])
def test_video_file_rejects_clip_truncated_by_a_tenth(rgb, tmp_path, name):
    clip = write_clip(
        tmp_path / name, rgb, CONSTANT_RATE_TIMES, "flv" if name == "a.flv" else "mpeg4"
    )
    assert len(list(VideoFile(clip))) == 40
    with av.open(str(clip)) as container:
        truncation_offset = [packet.pos for packet in container.demux()][36]
    clip.write_bytes(clip.read_bytes()[:truncation_offset])
    with pytest.raises(UserError, match="cut short"):
        list(VideoFile(clip))


def test_output_of_truncated_clip_has_partial_suffix(run_predict, rgb, tmp_path):
    clip = write_clip(tmp_path / "a.mkv", rgb, CONSTANT_RATE_TIMES[:12])
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    assert run_predict("--input", clip, "--output", tmp_path / "out") == 1
    assert [path.name for path in (tmp_path / "out").glob("*.mp4")] == ["a.partial.mp4"]


def test_rotated_video_of_odd_size_is_written_in_display_orientation(run_predict, rgb, tmp_path):
    clip = write_clip(
        tmp_path / "a.mov",
        rgb[:61],
        CONSTANT_RATE_TIMES[:2],
        "png",
        rotation=-90,
        pixel_format="rgb24",
    )
    assert np.array_equal(next(iter(VideoFile(clip))).page.pixels, np.rot90(rgb[:61], -1))
    assert run_predict("--input", clip, "--output", tmp_path / "out") == 0
    assert next(iter(VideoFile(tmp_path / "out/a.mp4"))).page.pixels.shape == (96, 62, 3)


@pytest.mark.parametrize("pixel_format", ["gray12le", "gray16le"])
def test_high_bit_depth_video_keeps_pixel_values(rgb, tmp_path, pixel_format):
    values = 1000 + 7 * rgb[..., 0].astype(np.uint16)
    clip = write_clip(
        tmp_path / "a.mkv", values, CONSTANT_RATE_TIMES[:2], "ffv1", pixel_format=pixel_format
    )
    assert np.array_equal(next(iter(VideoFile(clip))).page.pixels[..., 0], values)


def test_webcam_recording_does_not_overwrite_previous_recording(
    run_predict, rgb, tmp_path, monkeypatch
):
    clip = write_clip(tmp_path / "a.avi", rgb, CONSTANT_RATE_TIMES[:5], "mpeg4")
    capture = cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda _: capture(str(clip)))
    for name in ("webcam.mp4", "webcam_2.mp4"):
        assert run_predict("--webcam", "--output", tmp_path / "out") == 0
        assert len(list(VideoFile(tmp_path / "out" / name))) == 5
