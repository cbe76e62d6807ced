import bisect
import itertools
import math
import select
import socket
import subprocess
import sys
import threading
import tracemalloc
import wave
from fractions import Fraction
from pathlib import Path
from unittest import mock

import av
import cv2
import numpy as np
import pytest

from jaxstream.data import video
from jaxstream.data.example import Clip, Degradation
from jaxstream.data.video import VideoInfo, frames_differ, probe, read_clip, read_frames
from jaxstream.data.video.container import VideoError
from jaxstream.data.video.sampler import FileSampler
from jaxstream.data.video.transforms import degrade, letterbox
from jaxstream.data.video.write import write_video

SIDE = 48
BITS = 12
# On pictures this small, x265's cutree writes past its buffers.
X265 = "log-level=none:keyint=40:pools=none:frame-threads=1:cutree=0"
ENCODINGS = {
    "h264.mp4": ("libx264", {"x264-params": "keyint=40:scenecut=0:b-adapt=0"}),
    "open-gop.mp4": ("libx264", {"x264-params": "keyint=40:scenecut=0:b-adapt=0:open-gop=1"}),
    "intra-refresh.mp4": ("libx264", {"x264-params": "keyint=40:scenecut=0:intra-refresh=1"}),
    "one-keyframe.mkv": ("libx264", {"x264-params": "keyint=9999:scenecut=0"}),
    "h264.mkv": ("libx264", {"g": "40"}),
    "h264.ts": ("libx264", {"g": "40"}),
    "h264.flv": ("libx264", {"g": "40"}),
    "h264.avi": ("libx264", {"g": "40"}),
    "raw.h264": ("libx264", {"g": "40"}),
    "hevc.mp4": ("libx265", {"preset": "ultrafast", "x265-params": X265}),
    "layers.mp4": ("libx265", {"preset": "ultrafast", "x265-params": f"{X265}:temporal-layers=3"}),
    "vp9.webm": ("libvpx-vp9", {"g": "40", "deadline": "realtime", "cpu-used": "8"}),
    "mpeg4.avi": ("mpeg4", {"g": "40"}),
    "b-frames.avi": ("mpeg4", {"g": "40", "bf": "2"}),
    "mpeg2.mpg": ("mpeg2video", {"g": "15", "bf": "2"}),
}


def picture(number):
    """A frame that shows its number in binary, as twelve black or white patches."""
    bits = (number >> np.arange(BITS) & 1).reshape(3, 4).astype(np.uint8) * 255
    return np.repeat(np.kron(bits, np.ones((16, 12), np.uint8))[..., None], 3, axis=2)


def number_of(rgb):
    return int((rgb[8::16, 6::12, 1].ravel() > 127) @ (1 << np.arange(BITS)))


def encode(path, ticks, encoder="libx264", options=None, rate=25, muxer=None, first=0):
    with av.open(str(path), "w", options=muxer or {}) as output:
        options = dict(options or {"g": "25"})
        if encoder == "libx264":  # or else the bytes differ from run to run
            options["x264-params"] = ":".join(filter(None, ["cpu-independent=1", options.get("x264-params")]))
        stream = output.add_stream(encoder, rate=rate, options=options)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = SIDE, SIDE, "yuv420p"
        codec.thread_count = 1
        for number, tick in enumerate(ticks, first):
            frame = av.VideoFrame.from_ndarray(picture(number), format="rgb24")
            frame = frame.reformat(format="yuv420p", threads=1)
            frame.pts = tick
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return path


def clip_of(path, fps, count=0, **more):
    return Clip(str(path), "video", Fraction(fps), 0, count, **more)


def expected(times, fps, indices, published=False):
    """The number of the source frame for each index, by the rule as the method states it."""
    numbers = []
    for time in (index / Fraction(fps) for index in indices):
        later = bisect.bisect_left(times, time)
        serves = later < len(times) and (published or times[later] - time <= Fraction(1, 10))
        numbers.append(later if serves else later - 1)
    return numbers


def check_sampling(path, times):
    """Whole reads show the right frames, and stripes, ranges and scattered reads give the very same pixels."""
    rng = np.random.default_rng(0)
    for fps in (Fraction(333, 1000), Fraction(2), Fraction(7), Fraction(30)):
        whole = list(read_frames(path, fps))
        count = math.ceil(probe(path).duration * fps)
        assert [number_of(rgb) for rgb in whole] == expected(times, fps, range(count))
        published = [number_of(rgb) for rgb in read_frames(path, fps, published=True)]
        assert published == expected(times, fps, range(count), published=True)
        assert frames_differ(path, fps) == (published != expected(times, fps, range(count)))
        with mock.patch.multiple(video, STRIPE_FRAMES=len(whole) // 7 + 1, MIN_STRIPE_SECONDS=0):
            np.testing.assert_array_equal(list(video.read_in_stripes(path, fps, np.copy, cores=3)), whole)
        scattered = [sorted(rng.choice(count, 3, replace=False)) for _ in range(5)]
        for indices in [range(count // 2, count // 2 + 3), [0, count - 1], [count - 1], *scattered]:
            part = list(read_clip(clip_of(path, fps), SIDE, indices))
            np.testing.assert_array_equal(part, [whole[index] for index in indices])


@pytest.mark.parametrize("name", ENCODINGS)
def test_frames_are_exact_in_every_format(tmp_path, name):
    path = encode(tmp_path / name, range(410), *ENCODINGS[name])
    assert probe(path) == VideoInfo(Fraction(410, 25), SIDE, SIDE)
    check_sampling(path, [Fraction(number, 25) for number in range(410)])


@pytest.mark.parametrize("name", ["video.mp4", "video.mkv"])
def test_variable_rate_with_a_late_start(tmp_path, name):
    steps = np.random.default_rng(1).choice([1, 1, 1, 2, 3, 40], 150).tolist()
    ticks = list(itertools.accumulate([207, *steps, 1, 1, 1, 1]))
    check_sampling(encode(tmp_path / name, ticks), [Fraction(tick - 207, 25) for tick in ticks])


@pytest.mark.parametrize(
    "name", ["h264.mp4", "open-gop.mp4", "h264.mkv", "h264.ts", "hevc.mp4", "vp9.webm", "mpeg4.avi"]
)
def test_sparse_video_never_shows_the_future(tmp_path, name):
    steps = np.random.default_rng(2).choice([1, 1, 1, 2, 3, 4, 9, 160], 90).tolist()
    ticks = list(itertools.accumulate([0, *steps, 1, 1, 1, 1]))
    check_sampling(encode(tmp_path / name, ticks, *ENCODINGS[name]), [Fraction(tick, 25) for tick in ticks])


@pytest.mark.parametrize("name", ["video.mp4", "video.avi"])
def test_slow_video_of_keyframes_alone(tmp_path, name):
    """In the AVI file a tick is a whole second, so the next tick may itself be out of reach."""
    path = encode(tmp_path / name, range(40), "mpeg4", {"g": "1"}, rate=1)
    check_sampling(path, [Fraction(number) for number in range(40)])


def test_a_frame_exactly_a_tenth_of_a_second_late_still_serves(tmp_path):
    path = encode(tmp_path / "video.mp4", [0, 110, 211, 300], rate=100)
    assert [number_of(rgb) for rgb in read_frames(path, Fraction(1), range(4))] == [0, 1, 1, 3]
    assert [frames_differ(path, Fraction(1), count=count) for count in (2, 3)] == [False, True]


@pytest.mark.parametrize("parts", [(300, 100), (100, 300), (150, 150, 150)])
def test_joined_recordings_follow_each_other(tmp_path, parts):
    firsts = [0, *itertools.accumulate(parts)]
    files = [encode(tmp_path / f"{n}.ts", range(count), first=firsts[n]) for n, count in enumerate(parts)]
    (tmp_path / "joined.ts").write_bytes(b"".join(map(Path.read_bytes, files)))
    check_sampling(tmp_path / "joined.ts", [Fraction(number, 25) for number in range(sum(parts))])


def frames_until_error(frames):
    numbers = []
    with pytest.raises(VideoError) as error:
        numbers.extend(map(number_of, frames))
    return numbers, str(error.value)


@pytest.mark.parametrize("kept", [0.3, 0.55, 0.8])
def test_stripes_break_where_one_reader_does_and_leave_no_thread(tmp_path, kept):
    path = encode(tmp_path / "video.mkv", range(600), rate=4)
    threads = set(threading.enumerate())
    stripes = video.read_in_stripes(path, Fraction(2), np.copy, cores=4)
    assert number_of(next(stripes)) == 0 and len(set(threading.enumerate()) - threads) > 1
    stripes.close()
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    alone = frames_until_error(read_frames(path, Fraction(2)))
    assert len(alone[0]) > video.STRIPE_FRAMES
    assert frames_until_error(video.read_in_stripes(path, Fraction(2), np.copy, cores=4)) == alone
    assert set(threading.enumerate()) <= threads


def test_only_what_is_needed_is_decoded(tmp_path, monkeypatch):
    path = encode(tmp_path / "video.mp4", range(1500), *ENCODINGS["h264.mp4"])
    decoded = set()
    decode_next = FileSampler._decode_next

    def watched(self, target):
        decode_next(self, target)
        decoded.update(frame.pts for frame in self._decoded)

    monkeypatch.setattr(FileSampler, "_decode_next", watched)
    assert len(list(read_clip(clip_of(path, 1), SIDE, [30, 55]))) == 2
    assert len(decoded) < 40
    assert len(list(read_clip(clip_of(path, 2, 120), SIDE))) == 120
    assert len(decoded) < 0.6 * 1500


def test_memory_does_not_grow_with_length(tmp_path):
    def peak(frames):
        path = encode(tmp_path / f"{frames}.mp4", range(frames), options={"preset": "ultrafast"})
        tracemalloc.start()
        try:
            for _ in read_frames(path, Fraction(1)):
                pass
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(5000) < peak(2200) + 30_000


def plain_decoding(path, turn=None):
    """Every frame's time and picture, converted and turned by FFmpeg's own filters."""
    with av.open(str(path)) as file:
        frames = list(file.decode(file.streams.best("video")))
    graph = av.filter.Graph()
    first = frames[0]
    source = graph.add(
        "buffer",
        f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}:time_base={first.time_base}"
        f":colorspace={first.colorspace}:range={first.color_range}",
    )
    turns = [graph.add(*step) for step in turn or ()]
    # The filter would otherwise ignore where the file says its colour samples lie.
    scale = graph.add("scale", "in_chroma_loc=left" if first.format.name.endswith("10le") else None)
    graph.link_nodes(source, scale, graph.add("format", "rgb24"), *turns, graph.add("buffersink")).configure()

    def convert(number):
        graph.push(frames[number])
        return graph.pull().to_ndarray()

    return [(frame.pts - first.pts) * Fraction(first.time_base) for frame in frames], convert


CLOCKWISE, ANTICLOCKWISE = [("transpose", "clock")], [("transpose", "cclock")]
REAL_FILES = {
    "awkward/av1_video.mkv": (5, 640, 360, None),
    "awkward/bt601_full_range.mp4": (2, 320, 240, None),
    "awkward/bt601_limited_range.mp4": (2, 320, 240, None),
    "awkward/discard_first_keyframe.mp4": (1, 64, 64, None),
    "awkward/h265_10bits.mp4": (1, 200, 200, None),
    "awkward/nasa_13013.mp4": (13.013, 480, 270, None),
    "awkward/nasa_13013_hdr.mp4": (13, 320, 180, None),
    "awkward/nasa_13013_rotated.mp4": (17 * 1.001 / 30, 270, 480, ANTICLOCKWISE),
    "awkward/test_non_zero_start.mp4": (0.4, 200, 112, None),
    "awkward/testsrc2_odd_height_and_width_vp9.mp4": (1, 321, 241, None),
    "awkward/testsrc2_vp8.webm": (1, 1280, 720, None),
    "awkward/testsrc2_vp9.webm": (1, 1280, 720, None),
    "awkward/unordered.mov": (0.125, 50, 50, None),
    "awkward/video_0.mov": (0.1, 568, 320, None),
    "awkward/video_90.mov": (0.1, 320, 568, CLOCKWISE),
    "awkward/video_180.mov": (0.1, 568, 320, [("hflip",), ("vflip",)]),
    "awkward/video_270.mov": (0.1, 320, 568, ANTICLOCKWISE),
    "natural/book.mkv": (3.633, 640, 480, None),
    "natural/car-detection.mp4": (30.16, 768, 432, None),
}


@pytest.mark.parametrize("name", REAL_FILES)
def test_real_files_match_ffmpeg(shared, name):
    path = shared / "data" / "videos" / name
    duration, width, height, turn = REAL_FILES[name]
    info = probe(path)
    assert (float(info.duration), info.width, info.height) == (pytest.approx(duration), width, height)
    times, convert = plain_decoding(path, turn)
    fps = Fraction(2 if duration > 1 else 13)
    count = math.ceil(info.duration * fps)
    whole = list(read_frames(path, fps, published=True))
    for rgb, number in zip(whole, expected(times, fps, range(count), published=True), strict=True):
        np.testing.assert_array_equal(rgb, convert(number))
    assert frames_differ(path, fps) == ("hdr" in name)
    if "hdr" in name:
        return
    np.testing.assert_array_equal(list(read_frames(path, fps)), whole)
    late = range(count * 3 // 4, count)
    np.testing.assert_array_equal(
        list(read_clip(clip_of(path, fps), 96, late)), [letterbox(whole[index], 96) for index in late]
    )


def test_a_header_that_overstates_the_duration_is_not_believed(tmp_path):
    path = encode(tmp_path / "video.mkv", range(50))
    stated, overstated = (b"\x44\x89\x88" + np.array(ms, ">f8").tobytes() for ms in (2000, 90000))
    assert stated in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(stated, overstated))
    assert probe(path).duration == 2
    with pytest.raises(VideoError, match=r"ends at 2\.0 s, before frame 4"):
        list(read_clip(clip_of(path, 2, 10), SIDE))


def test_tags_need_not_be_utf8(tmp_path):
    path = encode(tmp_path / "video.mkv", range(50))
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"\xff\xfeav"))
    assert probe(path).duration == 2


def test_a_file_with_no_duration_or_index(tmp_path):
    path = encode(tmp_path / "video.mkv", range(410), muxer={"live": "1"})
    assert probe(path).duration == Fraction(410, 25)
    check_sampling(path, [Fraction(number, 25) for number in range(410)])


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("name", ["video.mp4", "video.mkv", "video.avi"])
def test_a_cut_off_file_gives_its_intact_frames_and_then_says_where_it_breaks(tmp_path, name, zeros):
    muxer = {"movflags": "faststart"} if name.endswith("mp4") else None
    path = encode(tmp_path / name, range(500), muxer=muxer)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) * 6 // 10].ljust(len(data) * zeros, b"\0"))
    with pytest.raises(VideoError, match=rf"{name}: breaks at \d+\.\d s"):
        probe(path)
    numbers = []
    with pytest.raises(VideoError, match=rf"{name}: breaks at \d+\.\d s"):
        for rgb in read_frames(path, Fraction(25)):
            numbers.append(number_of(rgb))
    assert len(numbers) > 100 and numbers == list(range(len(numbers)))
    with pytest.raises(VideoError, match="breaks at"):
        list(read_clip(clip_of(path, 1), SIDE, [19]))


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("name", ["video.mp4", "video.mkv", "video.avi"])
def test_a_cut_within_a_packet_gives_no_spoilt_frame(tmp_path, name, zeros):
    path = encode(tmp_path / name, range(130), muxer={"movflags": "faststart"} if name.endswith("mp4") else None)
    data, whole = path.read_bytes(), list(read_frames(path, Fraction(25)))
    for cut in range(len(data) * 7 // 10, len(data) * 7 // 10 + 120):
        path.write_bytes(data[:cut].ljust((len(data) + 4096) * zeros, b"\0"))
        frames = []
        with pytest.raises(VideoError, match="breaks at"):
            frames.extend(read_frames(path, Fraction(25)))
        assert len(frames) > 15
        np.testing.assert_array_equal(frames, whole[: len(frames)])


def test_damage_in_the_middle_is_reported_when_it_is_read(tmp_path):
    path = encode(tmp_path / "video.mp4", range(500))
    with av.open(str(path)) as file:
        packet = next(p for p in file.demux() if p.is_keyframe and p.pts * p.time_base >= 10)
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(b"\xff" * packet.size)
    assert probe(path).duration == 20
    with pytest.raises(VideoError, match=r"breaks at 10\.\d s"):
        list(read_frames(path, Fraction(25)))


def test_files_that_are_not_videos(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "page.mp4").write_text("<html>This video is private.</html>")
    (tmp_path / "notes.txt").write_text("Some notes.\n" * 500)
    cv2.imwrite(str(tmp_path / "still.png"), picture(1))
    with wave.open(str(tmp_path / "sound.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))
    causes = {"gone.mp4": "absent", "empty.mp4": "empty", "sound.wav": "no video stream"}
    for name, cause in (causes | dict.fromkeys(["page.mp4", "notes.txt", "still.png"], "not a video")).items():
        with pytest.raises(VideoError, match=f"{name}: {cause}"):
            probe(tmp_path / name)


def test_names_are_files_and_playlists_stay_off_the_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["pipe:0.mp4", "concat:a|b.mp4", "100%d é?.mp4"]:
        write_video(name, [picture(5)], 1)
        assert [number_of(rgb) for rgb in read_frames(name, Fraction(1))] == [5]
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        (tmp_path / "list.m3u8").write_text(playlist)
        (tmp_path / "list.mp4").write_text(f"ffconcat version 1.0\nfile {url}\n")
        for path in [url, "list.m3u8", "list.mp4"]:
            with pytest.raises(VideoError):
                probe(path)
        assert not select.select([server], [], [], 0)[0]


def test_a_folder_of_images_is_a_video(tmp_path):
    with pytest.raises(VideoError, match="no images"):
        probe(tmp_path, Fraction(5))
    for number in range(12):
        cv2.imwrite(str(tmp_path / f"frame{number}.png"), picture(number) * np.uint8([0, 1, 1]))
    (tmp_path / "notes.txt").touch()
    assert probe(tmp_path, Fraction(5)) == VideoInfo(Fraction(12, 5), SIDE, SIDE)
    clip = clip_of(tmp_path, 3, 8, source_fps=Fraction(5))
    frames = list(read_clip(clip, SIDE))
    assert [number_of(rgb) for rgb in frames] == [0, 2, 3, 5, 7, 8, 10, 11]
    published = read_frames(tmp_path, clip.fps, source_fps=clip.source_fps, published=True)
    assert [number_of(rgb) for rgb in published] == [0, 2, 4, 5, 7, 9, 10, 11]
    assert [frames_differ(tmp_path, Fraction(fps), Fraction(5)) for fps in (2, 3)] == [False, True]
    assert frames[1].max((0, 1)).tolist() == [255, 255, 0]
    with pytest.raises(VideoError, match="frame rate"):
        probe(tmp_path)
    (tmp_path / "frame5.png").write_text("broken")
    with pytest.raises(VideoError, match=r"breaks at 1\.0 s: frame5\.png"):
        list(read_clip(clip, SIDE))


def test_letterbox_truncates_pads_and_does_not_antialias():
    wide = letterbox(np.full((35, 100, 3), 9, np.uint8), 10)
    assert np.flatnonzero(wide.any((1, 2))).tolist() == [3, 4, 5]
    tall = letterbox(np.full((100, 35, 3), 9, np.uint8), 10)
    np.testing.assert_array_equal(tall, wide.transpose(1, 0, 2))
    assert letterbox(np.ones((1, 500, 3), np.uint8), 10).any()
    noise = np.random.default_rng(0).integers(0, 256, (30, 30, 3), np.uint8)
    np.testing.assert_array_equal(letterbox(noise, 10), noise[1::3, 1::3])


def test_degradations():
    rgb = np.random.default_rng(0).integers(50, 256, (650, 650, 3), np.uint8)

    def spoiled(kind, index=0):
        return degrade(rgb, [Degradation(0, 9, kind)], index, Fraction(1))

    assert not spoiled("blackout").any()
    np.testing.assert_array_equal(spoiled("color_banding"), rgb & 0xC0)
    assert np.abs(np.diff(spoiled("quality").astype(int), axis=0)).mean() < 8
    noisy = spoiled("block_noise")
    blocks = (noisy[:640, :640] < 50).reshape(20, 32, 20, 32, 3).mean((1, 3, 4))
    assert set(blocks.ravel()) == {0, 1} and 0.05 < blocks.mean() < 0.15
    np.testing.assert_array_equal(noisy, spoiled("block_noise"))
    assert (noisy != spoiled("block_noise", 1)).any()


def test_degradations_cover_both_ends_of_their_span_and_no_repeat_of_the_frame(tmp_path):
    write_video(tmp_path / "video.mp4", [picture(4095)], 1)
    clip = clip_of(tmp_path / "video.mp4", 10, 5, degradations=(Degradation(0.1, 0.3, "blackout"),))
    assert [bool(rgb.any()) for rgb in read_clip(clip, 16)] == [True, False, False, False, True]


@pytest.mark.parametrize("shape", [(32, 48), (31, 45)])
def test_written_videos_keep_their_colour_size_and_rate(tmp_path, shape):
    path, rate = tmp_path / "video.mp4", Fraction(30000, 1001)
    write_video(path, (np.full((*shape, 3), (200, 30, 90), np.uint8) for _ in range(7)), rate)
    assert probe(path) == VideoInfo(7 / rate, shape[1], shape[0])
    assert np.abs(next(read_frames(path, rate)).astype(int) - (200, 30, 90)).max() <= 3


def test_indices_must_ascend():
    with pytest.raises(ValueError, match="ascend"):
        list(read_clip(clip_of("video.mp4", 1), SIDE, [2, 1]))


def test_reading_needs_no_jax():
    program = "import sys, jaxstream.data.video, jaxstream.data.video.write; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
