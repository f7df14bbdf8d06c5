"""Tracks, lines, zones, strides and streams, with a mock network that detects white squares."""

import socket
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import av
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from blob_detector import segment_tile
from helpers import copy_stored_run, run_cli

from mp_polarmask import Predictor, UserError, predict_files
from mp_polarmask.data import video_io
from mp_polarmask.inference import predictor as predictor_module
from mp_polarmask.modeling.postprocessing import Placement

HEIGHT, WIDTH = 80, 160
FRAME_COUNT = 20  # at 10 frames per second


def draw_frame(index):
    """Class 0 moves right, class 1 moves left, and a square in frame 5 is a false positive."""
    rgb = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    if index != 8:  # a frame without detections
        rgb[4:20, 6 * index + 4 :][:, :16] = 255
        rgb[60:76, 138 - 6 * index :][:, :16] = 255
    if index == 5:
        rgb[34:46, :12] = 255
    return rgb


def write_clip(path, frame_count=FRAME_COUNT, codec="ffv1"):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 10, width=WIDTH, height=HEIGHT)
        for index in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(draw_frame(index), "rgb24")))
        container.mux(stream.encode(None))
    return path


def detect_squares(batch, *_):
    (model_input,) = batch
    size = model_input["height"], model_input["width"]
    instances = segment_tile(model_input["image"], Placement(size, size))
    instances.pred_classes = (instances.pred_boxes.tensor[:, 1] > 50).long()
    return [{"instances": instances}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A stored run, whose network is mocked and takes images at their size."""
    network = SimpleNamespace(predict=detect_squares, device=torch.device("cpu"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(predictor_module, "_build_backend", lambda *_: network)
        monkeypatch.setattr(predictor_module.TrainingScale, "compute_input_size", lambda _, s: s)
        monkeypatch.setattr(predictor_module, "parse_tile_option", lambda _: "off")
        yield copy_stored_run(2, "plain", tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def predictor(model):
    return Predictor(model)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "clip.mkv")


@pytest.fixture
def serve_stream(tmp_path):
    """A function that serves MPEG-TS once on the loopback interface, and returns host:port."""
    content = write_clip(tmp_path / "served.ts", codec="libx264").read_bytes()
    is_finished = threading.Event()
    servers = []

    def start_server(status=200, stalls=False):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(content)
                is_finished.wait(30 if stalls else 0)

            def log_message(self, *_):
                pass

        servers.append(server := HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.handle_request, daemon=True).start()
        return f"127.0.0.1:{server.server_port}"

    yield start_server
    is_finished.set()
    for server in servers:
        server.server_close()


def list_track_ids(predictions):
    return [prediction["instances"].track_ids.tolist() for prediction in predictions]


def test_tracks_have_ids_from_their_first_frame_and_short_tracks_are_dropped(predictor, clip):
    video = predictor.predict_video(clip, track=True)
    predictions = list(video)
    assert list_track_ids(predictions) == [[1, 2]] * 8 + [[]] + [[1, 2]] * 11
    assert video.count_tracks() == dict.fromkeys(predictor.class_names[:2], 1)
    assert predictions[3].to_supervision().tracker_id.tolist() == [1, 2]
    colors = {
        predictions[index].plot_instances(captions=False).getpixel((6 * index + 12, 12))
        for index in (0, 5, 12)
    }
    assert len(colors) == 1 and colors != {(255, 255, 255)}
    all_tracks = predictor.predict_video(clip, track=True, min_track_duration=0)
    assert list_track_ids(all_tracks)[5] == [1, 3, 2]


def test_command_and_iterator_give_one_table(model, predictor, clip, tmp_path, capsys):
    options = ["--track", "--stride", 2, "--columns", "area", "--results", tmp_path / "a.csv"]
    assert (
        run_cli("predict", "--model", model, "--input", clip, *options, "--output", tmp_path) == 0
    )
    assert "Images: 10. Objects: 2 distinct" in capsys.readouterr().out
    video = predictor.predict_video(clip, track=True, stride=2)
    tables = [prediction.to_dataframe(columns="area") for prediction in video]
    table = pd.read_csv(tmp_path / "a.csv")
    pd.testing.assert_frame_equal(table, pd.concat(filter(len, tables), ignore_index=True))
    assert list(table)[:5] == ["file_name", "frame", "time", "object_id", "track_id"]
    assert table.frame.unique().tolist() == [0, 2, 4, 6, 10, 12, 14, 16, 18]
    assert np.allclose(table.time, table.frame / 10)
    with av.open(str(tmp_path / "clip.mp4")) as output:
        assert (output.streams.video[0].frames, output.duration) == (10, 2_000_000)


def test_ids_are_unique_across_inputs_and_a_short_stack_is_counted(model, clip, tmp_path):
    stack = np.stack([draw_frame(0), draw_frame(1)])
    tifffile.imwrite(tmp_path / "stack.tif", stack, metadata={"axes": "TYXS"})
    inputs = [clip, tmp_path / "stack.tif"]
    summary = predict_files(model, inputs, track=True, results=tmp_path / "a.csv")
    assert (sum(summary.object_counts.values()), summary.short_track_count) == (4, 1)
    assert pd.read_csv(tmp_path / "a.csv").track_id.unique().tolist() == [1, 2, 3, 4]


def test_lines_and_zones_are_counted_by_class_and_drawn(model, predictor, clip, tmp_path, capsys):
    # Both squares cross the line around the frame without detections.
    regions = ["--line", "gate=60,0,60,80", "--zone", "100,0,160,40"]
    outputs = ["--region-counts", tmp_path / "totals.csv", "--counts", tmp_path / "frames.csv"]
    outputs += ["--output", tmp_path]
    assert run_cli("predict", "--model", model, "--input", clip, *regions, *outputs) == 0
    first_name, second_name = predictor.class_names[:2]
    assert f"gate, {second_name}: 0 in, 1 out" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "totals.csv")
    totals = table.set_index(["region", "category_name"]).loc[:, "in_count":]
    assert totals.loc["gate", first_name].tolist()[:2] == [1, 0]
    assert totals.loc["zone_1", first_name].tolist() == [1, 0, 1, 1, 0.25]
    assert totals.loc["zone_1", second_name].tolist() == [0] * 5
    frames = pd.read_csv(tmp_path / "frames.csv").query("category_name == @first_name")
    assert frames.zone_1_occupancy.tolist() == [0] * 15 + [1] * 5
    assert frames.gate_in.tolist() == [0] * 10 + [1] * 10
    drawn = next(iter(video_io.VideoFile(tmp_path / "clip.mp4"))).page.pixels
    assert drawn[70, 60].min() > 100 and drawn[40, 130].min() > 100
    video = predictor.predict_video(
        clip, lines={"gate": [(60, 0), (60, 80)]}, zones=[np.array([100, 0, 160, 40])]
    )
    assert len(list(video)) == FRAME_COUNT
    pd.testing.assert_frame_equal(video.tabulate_regions(), table)


@pytest.mark.parametrize(("anchor", "expected_count"), [("center", 0), ("bottom", 1)])
def test_anchor_selects_the_counted_point(predictor, clip, anchor, expected_count):
    video = predictor.predict_video(clip, zones=[[0, 16, 160, 30]], anchor=anchor)
    next(video)
    assert video.tabulate_regions().occupancy.sum() == expected_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--line", "0,0.5,1,0.5"], "integers in pixels"),
        (["--line", "0,0,5,5,9,9"], "two points"),
        (["--line", "5,5,5,5"], "is empty"),
        (["--line", "0,40,1920,40"], "leaves the frame of 160 x 80"),
        (["--zone", "0,0,9,9,9,0,0,9"], "intersects itself"),
        (["--zone", "a=0,0,9,9", "--line", "a=0,0,9,9"], "both named"),
        (["--region-counts", "a.csv"], "needs a --line"),
        (["--stride", 0], "positive integer"),
        (["--columns", "colour"], "intensity"),
        (["--input", "ftp://127.0.0.1/a"], "scheme"),
    ],
)
def test_invalid_option_is_reported(model, clip, tmp_path, capsys, options, message):
    assert (
        run_cli("predict", "--model", model, "--input", clip, "--output", tmp_path, *options) == 1
    )
    assert message in capsys.readouterr().err


def test_tracking_rejects_still_images(model):
    with pytest.raises(UserError, match="take videos"):
        predict_files(model, model / "photo.png", track=True)


def test_truncated_video_yields_its_pending_frames(predictor, tmp_path):
    clip = write_clip(tmp_path / "a.mkv")
    with av.open(str(clip)) as container:
        offset = [packet.pos for packet in container.demux()][7]
    clip.write_bytes(clip.read_bytes()[:offset])
    frame_indices = []
    with pytest.raises(UserError, match="cut short"):
        frame_indices.extend(
            item.origin.frame for item in predictor.predict_video(clip, track=True)
        )
    assert frame_indices == list(range(7))  # The false positive of frame 5 is still tentative.


def test_stream_is_recorded_without_its_credentials(model, serve_stream, tmp_path, capsys):
    output_directory = tmp_path / "output"
    outputs = ["--output", output_directory, "--results", output_directory / "a.csv", "--track"]
    for name in ("stream.mp4", "stream_2.mp4"):
        url = f"http://admin:secret@{serve_stream()}/secret?token=secret"
        assert run_cli("predict", "--model", model, "--input", url, *outputs) == 0
        assert len(list(video_io.VideoFile(output_directory / name))) == FRAME_COUNT
    printed = "".join(capsys.readouterr())
    assert "2 distinct" in printed and "secret" not in printed
    assert not any(b"secret" in path.read_bytes() for path in output_directory.iterdir())


def test_stream_errors_omit_the_url(predictor, serve_stream):
    with socket.socket() as closed_socket:  # bound, but not listening
        closed_socket.bind(("127.0.0.1", 0))
        addresses = {
            "Unauthorized": serve_stream(status=401),
            "refused": f"127.0.0.1:{closed_socket.getsockname()[1]}",
        }
        for message, address in addresses.items():
            url = f"http://{address}/?token=secret"
            with pytest.raises(UserError, match=message) as caught:
                predictor.predict_video(url)
            assert "secret" not in "".join(traceback.format_exception(caught.value))


def test_stalled_stream_times_out(predictor, serve_stream, monkeypatch):
    monkeypatch.setattr(video_io, "_STREAM_TIMEOUT", 0.3)
    with pytest.raises(UserError, match=r"no data \w+ 0\.3 s"):
        list(predictor.predict_video(f"http://{serve_stream(stalls=True)}/"))
