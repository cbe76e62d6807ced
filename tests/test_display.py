"""Pictures as a player shows them, and as the published layout must not."""

import threading
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest

from jaxstream.data.example import Clip
from jaxstream.data.video import frames_differ, probe, read_clip, read_frames
from jaxstream.data.video.container import VideoError
from jaxstream.data.video.display import Renderer
from jaxstream.data.video.transforms import letterbox

ONE = Fraction(1)
COLOURS = np.array([(0, 0, 0), (60, 60, 60), (190, 190, 190), (200, 70, 60), (70, 180, 90), (80, 90, 210)])
VIVID = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (255, 0, 255), (0, 255, 255)])
# From linear BT.709, as ITU-R BT.2087 and SMPTE EG 432-1 give them.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])


def hdr_signal(colours, transfer, mix=None):
    """SDR colours in BT.2100's encoding, with white at 203 cd/m². `mix` is a matrix for the light that is encoded."""
    nits = 203 * (colours / 255) ** 2.4 @ TO_BT2020.T
    mix = np.eye(3) if mix is None else mix
    if transfer == "pq":
        power = (nits @ mix.T / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = (nits / 1000) ** (1 / 1.2) @ mix.T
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


def write_planes(path, pictures, matrix, transfer=2, primaries=2, form="yuv444p10le", full=False):
    """A second for each picture, whose three channels are luma from 0 to 1 and chroma from -0.5 to 0.5."""
    bits = av.VideoFormat(form).components[0].bits
    scale = 2**bits - 1 if full else np.array([219, *[219 if matrix == 8 else 224] * 2]) << bits - 8
    zero = np.array([0 if full else 16, 128, 128]) << bits - 8
    with av.open(path, "w") as output:
        stream = output.add_stream("libx264", rate=1, options={"qp": "1", "threads": "1"})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *pictures[0].shape[:2], form
        codec.color_trc, codec.color_primaries, codec.colorspace = transfer, primaries, matrix
        codec.color_range = 2 if full else 1
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame(codec.width, codec.height, form)
            for plane, values in zip(frame.planes, np.moveaxis(picture * scale + zero, -1, 0), strict=True):
                step, rows = codec.width // plane.width, np.frombuffer(plane, "u1" if bits == 8 else "u2")
                rows.reshape(plane.height, -1)[:, : plane.width] = values[::step, ::step].round().clip(0, 2**bits - 1)
            frame.pts = number
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return path


def ycgco(colours):
    red, green, blue = colours.T / 255
    return patches(np.stack([green / 2 + (red + blue) / 4, green / 2 - (red + blue) / 4, (red - blue) / 2], -1))


def ycbcr(colours, red=0.299, blue=0.114):
    rgb = colours / 255
    luma = rgb @ [red, 1 - red - blue, blue]
    return patches(np.stack([luma, (rgb[:, 2] - luma) / (2 - 2 * blue), (rgb[:, 0] - luma) / (2 - 2 * red)], -1))


def mistagged(colours):
    """BT.601, whose chroma spans 224 levels where YCgCo's spans 219."""
    return ycbcr(colours) * [1, 224 / 219, 224 / 219]


def ictcp(colours, transfer):
    to_lms = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
    chroma = {"pq": [[6610, -13613, 7003], [17933, -17390, -543]], "hlg": [[3625, -7465, 3840], [9500, -9212, -288]]}
    return patches(hdr_signal(colours, transfer, to_lms) @ np.array([[2048, 2048, 0], *chroma[transfer]]).T / 4096)


def constant_luminance(colours):
    """BT.2020's table 4."""
    signal = ((colours / 255) ** 2.4 @ TO_BT2020.T) ** (1 / 2.4)
    light = np.where(signal < 0.081, signal / 4.5, ((signal + 0.099) / 1.099) ** (1 / 0.45)) @ [0.2627, 0.6780, 0.0593]
    luma = np.where(light < 0.018, 4.5 * light, 1.099 * light**0.45 - 0.099)
    blue, red = signal[:, 2] - luma, signal[:, 0] - luma
    chroma = blue / np.where(blue < 0, 1.9404, 1.5816), red / np.where(red < 0, 1.7184, 0.9936)
    return patches(np.stack([luma, *chroma], -1))


@pytest.mark.parametrize(
    ("planes", "tags"),
    [
        (ycgco(COLOURS), {"matrix": 8}),
        (ycgco(COLOURS), {"matrix": 8, "full": True}),
        (ycgco(COLOURS), {"matrix": 8, "form": "yuv420p"}),
        (ycgco(COLOURS), {"matrix": 8, "form": "yuv420p", "full": True}),
        (constant_luminance(COLOURS), {"matrix": 10, "transfer": 14, "primaries": 9}),
        (ycbcr(COLOURS, 0.2126, 0.0722), {"matrix": 12, "primaries": 1}),
        (constant_luminance(COLOURS), {"matrix": 13, "transfer": 14, "primaries": 9}),
        (ictcp(COLOURS, "pq"), {"matrix": 14, "transfer": 16, "primaries": 9}),
        (ictcp(COLOURS, "hlg"), {"matrix": 14, "transfer": 18, "primaries": 9}),
    ],
)
def test_a_matrix_that_swscale_lacks_is_undone(tmp_path, planes, tags):
    path = write_planes(tmp_path / "video.mkv", [planes], **tags)
    assert np.abs(patch_colours(next(read_frames(path, ONE))) - COLOURS).max() <= 2
    assert np.abs(patch_colours(next(read_frames(path, ONE, published=True))) - COLOURS).max() > 10
    assert frames_differ(path, ONE)


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
def test_a_ycgco_tag_is_checked_for_the_whole_file(tmp_path, name):
    pale = COLOURS // 3 + 85  # It fits the RGB cube under either matrix.
    scenes = [pale, pale, VIVID, pale]
    for code in (ycgco, mistagged):
        path = write_planes(tmp_path / name, [code(colours) for colours in scenes], 8)
        for indices in ([0, 1, 2, 3], [3]):
            for index, rgb in zip(indices, read_frames(path, ONE, indices), strict=True):
                assert np.abs(patch_colours(rgb) - scenes[index]).max() <= 2
        assert frames_differ(path, ONE) == (code is ycgco)


@pytest.mark.parametrize("code", [ycgco, mistagged])
def test_a_streams_ycgco_tag_is_believed_until_it_is_contradicted(tmp_path, monkeypatch, code):
    from jaxstream.data.video.connection import Connection, StreamHistory
    from tests.test_live import serving

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    scenes = [VIVID, COLOURS // 3 + 85]
    path = write_planes(tmp_path / "a.mkv", [code(one) for one in scenes], 8)
    with serving(path.read_bytes()) as url, closing(Connection(url, StreamHistory())) as connection:
        shown = [patch_colours(Renderer().rgb(picture)) for _, picture in connection.pictures()]
    assert np.abs(np.array(shown) - scenes).max() <= 2


def test_a_reserved_matrix_is_read_as_bt601(tmp_path):
    path = write_planes(tmp_path / "video.mkv", [ycbcr(COLOURS)], 3)
    assert np.abs(patch_colours(next(read_frames(path, ONE))) - COLOURS).max() <= 2 and not frames_differ(path, ONE)


def write_dolby(path, profile):
    """HEVC whose frame is followed by the least Dolby Vision RPU that FFmpeg accepts."""
    kind, full_range = ("0000", "1") if profile == 5 else ("0001", "0")
    header = f"000010 00000010010 {kind} 0000 1 0 00 000011000 01 {full_range} 011 011 00101 0 000 0 1 0 0 111"
    pivots, lines = ("1" + "0" * 10 + "1" * 10) * 3 + "11", ("110" + "1" * 48) * 3
    bits = np.packbits([int(bit) for bit in (header + pivots + lines).replace(" ", "")])
    rpu = b"\0\0\1\x7c\1\x19" + bits.tobytes() + b"\xff\xff\xff\xff\x80"
    with av.open(path, "w") as output:
        stream = output.add_stream("libx265", rate=1, options={"x265-params": "log-level=none:pools=none"})
        stream.width, stream.height = 192, 32
        frame = av.VideoFrame.from_ndarray(patches(COLOURS).astype(np.uint8), format="rgb24")
        for packet in stream.encode(frame) + stream.encode(None):
            longer = av.Packet(bytes(packet) + rpu)
            longer.stream, longer.time_base, longer.pts, longer.dts = stream, packet.time_base, 0, 0
            output.mux(longer)
    return path


@pytest.mark.parametrize(("matrix", "name"), [(None, "Dolby Vision profile 5.*ffmpeg -i"), (11, "2085"), (14, "ICtCp")])
def test_colours_that_cannot_be_decoded_are_refused_at_once(tmp_path, monkeypatch, matrix, name):
    from jaxstream.data.video.live import LiveSource
    from tests.test_live import serving

    path = tmp_path / "video.mkv"
    path = write_planes(path, [ycbcr(COLOURS)], matrix) if matrix else write_dolby(path, 5)
    with pytest.raises(VideoError, match=rf"video\.mkv: .*{name}"):
        probe(path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(path.read_bytes()) as url, pytest.raises(VideoError, match=name):
        list(LiveSource(url, ONE).pictures())
    assert probe(path, published=True).width == 192 and frames_differ(path, ONE)
    assert np.abs(patch_colours(next(read_frames(path, ONE, published=True))) - COLOURS).max() <= 6


def test_dolby_vision_with_a_picture_for_other_players_is_read(tmp_path):
    path = write_dolby(tmp_path / "video.mkv", 8)
    np.testing.assert_array_equal(next(read_frames(path, ONE)), stored(path))


@pytest.mark.parametrize("layout", ["published", "shared"])
def test_every_way_of_watching_feeds_the_frames_of_its_layout(tmp_path, monkeypatch, layout):
    from jaxstream.data.annotations.item import Item
    from jaxstream.evaluation.predicting import predict_groups
    from jaxstream.inference import watching
    from jaxstream.inference.batch import Task, run_tasks
    from jaxstream.inference.engine import Engine
    from jaxstream.inference.loading import LoadedModel
    from jaxstream.inference.results import Thumbnails
    from jaxstream.inference.settings import WatchSettings
    from tests.test_live import serving
    from tests.test_watch import write_model

    signal = patches(hdr_signal(COLOURS, "hlg"))
    path = write_frames(tmp_path / "video.mkv", signal, Fraction(2), transfer=18, primaries=9)
    model = LoadedModel.load(
        write_model(tmp_path / "model"), WatchSettings(layout=layout, window=32, max_reply_tokens=2)
    )
    size, fed, features = model.geometry.fit, [], LoadedModel.features
    monkeypatch.setattr(LoadedModel, "features", lambda self, x, n: fed.extend(x) or features(self, x, n))
    truth = stored(path) if layout == "published" else next(read_frames(path, ONE, fit=size))

    def check(run):
        fed.clear()
        list(run)
        np.testing.assert_array_equal(fed[-1], letterbox(truth, size))

    check(run_tasks(Engine(model, 1), [Task(path, [[(0, "red")]])]))
    check(predict_groups(model, 1, [[Item("video.mkv", "red", root=tmp_path)]], threading.Event()))
    recorded, streamed = Thumbnails(), Thumbnails()
    check(watching.frame_results(model, path, ["red"], thumbnails=recorded))
    with serving(path.read_bytes(), sized=True) as url:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        check(watching.frame_results(model, url, ["red"], thumbnails=streamed))
    for thumbnails in (recorded, streamed):
        assert np.abs(patch_colours(thumbnails.nearest(0)) - COLOURS).max() <= 12
