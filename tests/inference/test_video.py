"""The clips are made with PyAV's own calls, and what is written is read back by OpenCV."""

import struct
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from guided_atss import UserError
from guided_atss.inference.video import VideoReader, VideoWriter

SCENE = np.full((32, 48, 3), 40, np.uint8)
SCENE[:16, :16] = 220, 30, 30  # marks the top left corner
TENTHS = [number / 10 for number in range(20)]


def clip(path, times=TENTHS, codec="h264", aspect=1, **container_options):
    with av.open(str(path), "w", container_options=container_options) as container:
        stream = container.add_stream(codec, 10, width=48, height=32)
        stream.codec_context.time_base = Fraction(1, 10)
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        for number, time in enumerate(times):
            grain = np.random.default_rng(number).integers(20, size=SCENE.shape, dtype=np.uint8)
            frame = av.VideoFrame.from_ndarray(SCENE + grain, "rgb24")
            frame.pts = round(time * 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.mts", "a.flv"])
def test_frames_have_their_times_in_every_container(tmp_path, name):
    assert [frame.time for frame in VideoReader(clip(tmp_path / name))] == pytest.approx(TENTHS)


def test_a_clip_cut_without_encoding_is_whole(tmp_path):
    """As ``ffmpeg -ss 1.2 -c copy`` cuts: the frames from the key frame on stay, and an edit list hides them."""
    with av.open(str(clip(tmp_path / "a.mp4"))) as whole, av.open(str(tmp_path / "b.mp4"), "w") as cut:
        stream = cut.add_stream_from_template(whole.streams[0])
        for packet in whole.demux():
            if packet.size:
                shift = round(1.2 / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                cut.mux(packet)
    assert [frame.time for frame in VideoReader(tmp_path / "b.mp4")] == pytest.approx(TENTHS[:8])


def test_a_title_that_is_not_utf8_does_no_harm(tmp_path):
    with av.open(str(clip(tmp_path / "a.mkv"))) as plain, av.open(str(tmp_path / "b.mkv"), "w") as titled:
        stream, titled.metadata["title"] = titled.add_stream_from_template(plain.streams[0]), "cafe?"
        stream.metadata["title"] = "cafe?"
        for packet in plain.demux():
            if packet.size:
                packet.stream = stream
                titled.mux(packet)
    content = (tmp_path / "b.mkv").read_bytes()
    assert content.count(b"cafe?") == 2
    (tmp_path / "b.mkv").write_bytes(content.replace(b"cafe?", "café!".encode("latin-1")))
    assert [frame.time for frame in VideoReader(tmp_path / "b.mkv")] == pytest.approx(TENTHS)


def test_time_goes_on_in_joined_clips(tmp_path):
    (joined := tmp_path / "joined.mts").write_bytes(2 * clip(tmp_path / "a.mts", TENTHS[:10]).read_bytes())
    assert [frame.time for frame in VideoReader(joined)] == pytest.approx(TENTHS)


def test_a_copy_is_h264_and_keeps_uneven_times_odd_sides_and_colours(tmp_path):
    times, source = [0, 0.1, 0.2, 1.5, 1.6, 3.0], tmp_path / "a.mkv"
    writer = VideoWriter(copy := tmp_path / "copy.mp4", 10)
    for frame in VideoReader(clip(source, times)):
        writer.write(frame.rgb()[:31, :47], frame.time, frame.duration)
    writer.close()
    with av.open(str(copy)) as container:
        assert container.streams[0].codec_context.name == "h264" and container.streams[0].cctx.pix_fmt == "yuv420p"
        assert container.duration == pytest.approx(3.1e6, abs=1000)
    capture = cv2.VideoCapture(str(copy))
    for time in times:
        bgr = capture.read()[1]
        assert capture.get(cv2.CAP_PROP_POS_MSEC) == pytest.approx(1000 * time) and bgr.shape == (32, 48, 3)
        assert bgr[2:14, 2:14].mean((0, 1)) == pytest.approx([40, 40, 230], abs=6)


@pytest.mark.parametrize(
    "a, b, c, d, shown",
    [
        (0, 1, -1, 0, np.rot90(SCENE, -1)),  # a phone held upright
        (0, -1, 1, 0, np.rot90(SCENE, 1)),
        (-1, 0, 0, -1, np.rot90(SCENE, 2)),
        (-1, 0, 0, 1, SCENE[:, ::-1]),
    ],
)
def test_a_turned_clip_is_upright(tmp_path, a, b, c, d, shown):
    def matrix(a, b, c, d):
        return struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)

    head, mark, track = clip(path := tmp_path / "a.mp4", TENTHS[:2]).read_bytes().partition(b"tkhd")
    path.write_bytes(head + mark + track.replace(matrix(1, 0, 0, 1), matrix(a, b, c, d), 1))
    for frame in VideoReader(path):
        np.testing.assert_array_equal(frame.rgb()[..., 0] > 130, shown[..., 0] > 130)


def test_wide_pixels_become_square(tmp_path):
    (frame,) = VideoReader(clip(tmp_path / "a.mp4", [0], aspect="4/3"))
    assert frame.rgb().shape == (32, 64, 3)


@pytest.mark.parametrize("name, options", [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})])
def test_a_file_that_is_cut_short_gives_its_frames_and_then_says_so(tmp_path, name, options):
    whole = clip(path := tmp_path / name, [number / 10 for number in range(80)], "mpeg4", **options).read_bytes()
    path.write_bytes(whole[: len(whole) * 3 // 4])
    frames = []
    with pytest.raises(UserError, match=r"ends after \d\.\d of 8\.0 seconds"):
        frames.extend(VideoReader(path))
    assert 10 < len(frames) < 80


def test_a_playlist_is_not_followed(tmp_path):
    clip(tmp_path / "other.mp4")
    (path := tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(UserError, match="not a video"):
        VideoReader(path)
