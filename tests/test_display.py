"""Pictures as a player shows them, and as the published layout must not."""

import threading
from fractions import Fraction

import av
import numpy as np
import pytest

from jaxstream.data.conversation import Clip
from jaxstream.data.frames import letterbox
from jaxstream.data.published import frames_differ
from jaxstream.data.video import probe, read_clip, read_frames

ONE = Fraction(1)
COLOURS = np.array([(0, 0, 0), (60, 60, 60), (190, 190, 190), (200, 70, 60), (70, 180, 90), (80, 90, 210)])
# From linear BT.709, as ITU-R BT.2087 and SMPTE EG 432-1 give them.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])


def hdr_signal(colours, transfer):
    """SDR colours in BT.2100's encoding, with white at 203 cd/m²."""
    nits = 203 * (colours / 255) ** 2.4 @ TO_BT2020.T
    if transfer == "pq":
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = (nits / 1000) ** (1 / 1.2)
    logarithm = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithm)


def patches(signals):
    return np.kron(np.asarray(signals)[None], np.ones((32, 32, 1)))


def patch_colours(rgb, count=None):
    step = rgb.shape[1] // (count or len(COLOURS))
    return rgb[len(rgb) // 2, step // 2 :: step].astype(int)


def square(width, height, aspect=ONE):
    """Black, with a white patch in the top left corner that a player shows as 32 by 32."""
    rgb = np.zeros((height, width, 3), np.uint8)
    rgb[:32, : int(32 / aspect)] = 255
    return rgb


def white_size(rgb):
    white = rgb[..., 1] > 127
    return white.any(0).sum(), white.any(1).sum()


def write_frames(path, rgb, aspect=None, turn=0, transfer=2, primaries=2, matrix=None, seconds=1):
    """A still picture, which is uint8, or else a signal from 0 to 1 that is stored with BT.2020's matrix."""
    if rgb.dtype == np.uint8:
        frame = av.VideoFrame.from_ndarray(rgb, format="rgb24").reformat(format="yuv420p")
    else:
        luma = rgb @ [0.2627, 0.6780, 0.0593]
        planes = [64 + 876 * luma, 512 + 896 * (rgb[..., 2] - luma) / 1.8814, 512 + 896 * (rgb[..., 0] - luma) / 1.4746]
        frame, matrix = av.VideoFrame(rgb.shape[1], rgb.shape[0], "yuv444p10le"), matrix or 9
        for plane, values in zip(frame.planes, planes, strict=True):
            np.frombuffer(plane, np.uint16).reshape(len(rgb), -1)[:, : rgb.shape[1]] = values.round()
    with av.open(path, "w") as output:
        stream = output.add_stream("libx264", rate=10, options={"qp": "1", "threads": "1"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = frame.width, frame.height, frame.format.name
        codec.color_trc, codec.color_primaries, codec.colorspace = transfer, primaries, matrix or 2
        if aspect:
            codec.sample_aspect_ratio = aspect
        if turn:
            stream.set_display_rotation(turn)
        for frame.pts in range(10 * seconds):
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return path


def stored(path):
    """The first frame with only its matrix undone."""
    with av.open(path) as file:
        return next(file.decode(video=0)).to_ndarray(format="rgb24", interpolation="BICUBIC")


@pytest.mark.parametrize(
    ("signal", "tags"),
    [
        (hdr_signal(COLOURS, "hlg"), {"transfer": 18, "primaries": 9}),
        (hdr_signal(COLOURS, "pq"), {"transfer": 16, "primaries": 9}),
        (hdr_signal(COLOURS, "pq"), {"transfer": 16, "matrix": 2}),
        (((COLOURS / 255) ** 2.4 @ TO_BT2020.T) ** (1 / 2.4), {"transfer": 14, "primaries": 9}),
        (((COLOURS / 255) ** 2.4 @ TO_P3.T) ** (1 / 2.4), {"transfer": 1, "primaries": 12}),
    ],
    ids=["hlg", "pq", "pq with no other tag", "bt2020", "p3"],
)
def test_hdr_and_wide_colours_come_back_as_they_were(tmp_path, signal, tags):
    path = write_frames(tmp_path / "video.mkv", patches(signal), **tags)
    (whole,) = read_frames(path, ONE)
    (small,) = read_clip(Clip(str(path), "video", ONE, 0, 1), 48)
    assert np.abs(patch_colours(whole) - COLOURS).max() <= 2
    np.testing.assert_array_equal(patch_colours(small), patch_colours(whole))
    np.testing.assert_array_equal(small, letterbox(next(read_frames(path, ONE, fit=48)), 48))
    np.testing.assert_array_equal(next(read_frames(path, ONE, published=True)), stored(path))
    assert frames_differ(path, ONE)


def test_highlights_stay_apart_and_keep_their_hue(tmp_path):
    colours = np.array([*[(level,) * 3 for level in (255, 280, 330, 490)], (450, 300, 150)])
    path = write_frames(tmp_path / "video.mkv", patches(hdr_signal(colours, "pq")), transfer=16, primaries=9)
    *greys, orange = patch_colours(next(read_frames(path, ONE)), len(colours))
    assert greys[0].min() >= 240 and (np.diff(greys, axis=0) > 0).all()
    assert orange / orange[0] == pytest.approx([1, 2 / 3, 1 / 3], abs=0.02)


def test_hlg_bars_look_like_the_sdr_bars(shared):
    hlg, bars = (next(read_frames(shared / "data" / "faults" / name, ONE)) for name in ("hlg.mov", "bars.mp4"))
    assert np.abs(hlg.astype(int) - bars).mean() < 6


@pytest.mark.parametrize("aspect", [Fraction(2), Fraction(1, 2)])
@pytest.mark.parametrize(("name", "turn"), [("a.mp4", 0), ("a.mov", 90), ("a.mkv", -90), ("a.ts", 0), ("a.avi", 0)])
def test_pixels_become_square_and_upright(tmp_path, name, turn, aspect):
    path = write_frames(tmp_path / name, square(96, 64, aspect), aspect, turn)
    (rgb,) = read_frames(path, ONE)
    np.testing.assert_array_equal(rgb > 127, np.rot90(square(int(96 * aspect), 64), turn // 90) > 127)
    np.testing.assert_array_equal(next(read_frames(path, ONE, published=True)), np.rot90(stored(path), turn // 90))
    assert frames_differ(path, ONE)
    # A stopped run compares this size with the one that it stored.
    assert (probe(path).width, probe(path).height) == ((64, 96) if turn else (96, 64))


@pytest.mark.parametrize("coded", [None, Fraction(3, 2)])
def test_the_containers_aspect_ratio_overrides_the_codecs(tmp_path, coded):
    path = write_frames(tmp_path / "a.mp4", square(96, 64, Fraction(2)), Fraction(3, 2))
    data = path.read_bytes()
    if coded is None:
        plain = write_frames(tmp_path / "plain.mp4", square(96, 64, Fraction(2))).read_bytes()
        # With no `pasp` box, the track's width gives the ratio.
        size, wider = (np.array([width << 16, 64 << 16], ">u4").tobytes() for width in (96, 192))
        path.write_bytes(plain.replace(size, wider))
    else:
        path.write_bytes(data.replace(b"pasp\0\0\0\3\0\0\0\2", b"pasp\0\0\0\2\0\0\0\1"))
    assert [white_size(rgb) for rgb in read_frames(path, Fraction(2))] == [(32, 32)] * 2


def test_a_broadcast_may_change_its_aspect_ratio(tmp_path):
    aspects = [None, Fraction(2), None]
    parts = [
        write_frames(tmp_path / "part.ts", square(96, 64, one or 1), one, seconds=2).read_bytes() for one in aspects
    ]
    (path := tmp_path / "all.ts").write_bytes(b"".join(parts))
    for fps in (1, 10):
        assert [rgb.shape[1] for rgb in read_frames(path, Fraction(fps))] == np.repeat([96, 192, 96], 2 * fps).tolist()
    assert frames_differ(path, ONE) and not frames_differ(path, ONE, count=2)


@pytest.mark.parametrize("matrix", [3, 8, 10, 11, 12, 13, 14])
def test_a_matrix_that_swscale_refuses_is_read_as_ffmpeg_plays_it(tmp_path, matrix):
    rgb = patches(COLOURS / 255) if matrix == 10 else patches(COLOURS).astype(np.uint8)
    path = write_frames(tmp_path / "video.mkv", rgb, matrix=matrix)
    for published in (False, True):
        assert np.abs(patch_colours(next(read_frames(path, ONE, published=published))) - COLOURS).max() <= 3


@pytest.mark.parametrize("layout", ["published", "shared"])
def test_every_way_of_watching_feeds_the_frames_of_its_layout(tmp_path, monkeypatch, layout):
    from jaxstream.data.live import LiveSource
    from jaxstream.data.readers.item import Item
    from jaxstream.inference import passes, watching
    from jaxstream.inference.batch import Task, run_tasks
    from jaxstream.inference.engine import Engine
    from jaxstream.inference.loading import LoadedModel
    from jaxstream.inference.settings import WatchSettings
    from jaxstream.inference.timeline import Thumbnails
    from tests.test_live import serving
    from tests.test_watch import write_model

    signal = patches(hdr_signal(COLOURS, "hlg"))
    path = write_frames(tmp_path / "video.mkv", signal, Fraction(2), transfer=18, primaries=9)
    model = LoadedModel.load(
        write_model(tmp_path / "model"), WatchSettings(layout=layout, window=32, max_reply_tokens=2)
    )
    size, fed, features = model.image_size, [], LoadedModel.features
    monkeypatch.setattr(LoadedModel, "features", lambda self, x, n: fed.extend(x) or features(self, x, n))
    truth = stored(path) if layout == "published" else next(read_frames(path, ONE, fit=size))

    def check(run):
        fed.clear()
        list(run)
        np.testing.assert_array_equal(fed[-1], letterbox(truth, size))

    check(run_tasks(Engine(model, 1), [Task(path, [[(0, "red")]])]))
    view = passes.View(str(path), 2, None, (), None)
    check(passes.run_passes(model, 1, [passes.Pass(view, [Item("video.mkv", "red")])], threading.Event()))
    recorded, streamed = Thumbnails(), Thumbnails()
    check(watching.recorded_moments(model, path, ["red"], thumbnails=recorded))
    with serving(path.read_bytes(), sized=True) as url:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        check(watching.live_moments(model, LiveSource(url, Fraction(2)), ["red"], thumbnails=streamed))
    for thumbnails in (recorded, streamed):
        assert np.abs(patch_colours(thumbnails.nearest(0)) - COLOURS).max() <= 12
