"""Choosing highlights, and cutting them with their sound."""

import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from jaxstream.config import Usage
from jaxstream.data.video import probe, read_frames
from jaxstream.data.video.reel import is_reel, write_reel
from jaxstream.inference.dialogue import FrameResult
from jaxstream.inference.moments import best_spans, peaks
from jaxstream.inference.results import Thumbnails, WatchResult
from tests.test_display import COLOURS, hdr_signal, patch_colours, patches, square, white_size, write_frames
from tests.test_video import encode, number_of
from tests.test_watch import remux

RATE = 44_100


def write_scale(path, seconds=12, start=0):
    """Second `s` has brightness `20·s` and a tone of `200·(s + 1)` Hz. Odd sides, and mono."""
    with av.open(path, "w") as output:
        video = output.add_stream("libx264", rate=10, width=65, height=49, pix_fmt="yuv444p")
        audio = output.add_stream("aac", rate=RATE, layout="mono")
        for second in range(seconds):
            for tenth in range(10):
                frame = av.VideoFrame.from_ndarray(np.full((49, 65, 3), 20 * second, np.uint8), format="rgb24")
                frame.pts = 10 * (start + second) + tenth
                output.mux(video.encode(frame))
            tone = 0.5 * np.sin(2 * np.pi * 200 * (second + 1) * np.arange(RATE) / RATE)
            sound = av.AudioFrame.from_ndarray(tone[None].astype(np.float32), format="fltp", layout="mono")
            sound.sample_rate, sound.pts = RATE, (start + second) * RATE
            output.mux(audio.encode(sound))
        output.mux(video.encode(None))
        output.mux(audio.encode(None))
    return path


@pytest.mark.parametrize(("name", "start"), [("scale.mp4", 0), ("scale.mkv", 100), ("scale.ts", 7)])
def test_pictures_and_sound_come_from_the_same_spans(tmp_path, name, start):
    reel = tmp_path / "reel.mp4"
    assert write_reel(write_scale(tmp_path / name, start=start), [(0, 1), (3, 5), (10, 11)], reel) == 4
    seconds = [round(rgb.mean() / 20) for rgb in read_frames(reel, Fraction(10))]
    assert seconds == np.repeat([0, 3, 4, 10], 10).tolist()
    with av.open(reel) as file:
        video, audio = (stream.codec_context for stream in file.streams)
        assert (video.name, video.pix_fmt, audio.name) == ("h264", "yuv420p", "aac")
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    tones = 10 * np.abs(np.fft.rfft(samples[: 4 * 48_000].reshape(40, -1))).argmax(axis=1)
    assert tones.tolist() == [200 * (second + 1) for second in seconds]
    assert reel.read_bytes().index(b"moov") < reel.read_bytes().index(b"mdat")


def write_tone(path, tone, layout="stereo", rate=48_000, codec="ac3", seconds=3, start=0):
    """Its brightness is a tenth of its tone."""
    with av.open(path, "w") as output:
        video = output.add_stream("libx264", rate=10, width=32, height=32)
        audio = output.add_stream(codec, rate=rate, layout=layout)
        wave = 0.2 * np.sin(2 * np.pi * tone * np.arange(rate // 10) / rate)
        for tenth in range(10 * start, 10 * (start + seconds)):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), tone // 10, np.uint8), format="rgb24")
            channels = np.tile(wave.astype(np.float32), (audio.layout.nb_channels, 1))
            sound = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
            frame.pts, sound.pts, sound.sample_rate = tenth, tenth * rate // 10, rate
            output.mux(video.encode(frame) + audio.encode(sound))
        output.mux(video.encode(None) + audio.encode(None))
    return path


def tones_of(reel):
    """The loudest frequency of each half second, or 0 where it is silent."""
    with av.open(reel) as file:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    halves = samples[: len(samples) // 24_000 * 24_000].reshape(-1, 24_000)
    return (np.abs(np.fft.rfft(halves)).argmax(axis=1) * 2 * (halves.std(axis=1) > 0.05)).round(-1).tolist()


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("codec", ["ac3", "aac"])
def test_sound_survives_changes_of_layout_rate_and_clock(tmp_path, codec, restarts, capsys):
    parts = [(400, "stereo", 48_000), (800, "5.1", 48_000), (1200, "mono", 32_000), (1600, "stereo", 44_100)]
    files = [
        write_tone(tmp_path / f"{n}.ts", *part, codec, start=1 if restarts else 1 + 3 * n)
        for n, part in enumerate(parts)
    ]
    (tmp_path / "all.ts").write_bytes(b"".join(file.read_bytes() for file in files))
    reel = tmp_path / "reel.mp4"
    write_reel(tmp_path / "all.ts", [(2, 4), (5, 7), (10, 11)], reel)
    truth = [400, 400, 800, 800, 800, 800, 1200, 1200, 1600, 1600]
    assert tones_of(reel) == truth and not capsys.readouterr().err
    shown = [rgb.mean() for rgb in read_frames(reel, Fraction(4))][1::2]
    assert shown == pytest.approx(np.divide(truth, 10), abs=5)


@pytest.mark.parametrize(("name", "layout"), [("tone.mkv", "stereo"), ("tone.avi", "mono"), ("tone.mov", "7.1")])
def test_uncompressed_sound(tmp_path, name, layout):
    write_reel(write_tone(tmp_path / name, 600, layout, 8000, "pcm_s16le"), [(1, 2)], tmp_path / "reel.mp4")
    assert tones_of(tmp_path / "reel.mp4") == [600, 600]


def test_a_damaged_packet_of_sound_is_reported_and_silences_no_other(tmp_path, capsys):
    path = write_tone(tmp_path / "tone.mp4", 600, codec="aac")
    with av.open(path) as file:
        packet = next(p for p in file.demux(audio=0) if p.pts * p.time_base >= 1)
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(bytes(packet.size))
    write_reel(path, [(0, 3)], tmp_path / "reel.mp4")
    assert tones_of(tmp_path / "reel.mp4") == [600] * 6
    assert "tone.mp4: its sound breaks at 1.0 s" in capsys.readouterr().err


def test_a_reel_of_slides_shows_what_was_on_screen(tmp_path):
    write_reel(encode(tmp_path / "slides.mp4", [0, 10, 20, 21], rate=1), [(4, 5), (9.5, 10.5)], tmp_path / "reel.mp4")
    assert [number_of(rgb) for rgb in read_frames(tmp_path / "reel.mp4", Fraction(30))] == [0] * 45 + [1] * 15


def test_rounded_times_neither_drop_nor_repeat_a_frame(tmp_path):
    write_reel(encode(tmp_path / "video.mkv", range(60), rate=30), [(0, 2)], tmp_path / "reel.mp4")
    assert [number_of(rgb) for rgb in read_frames(tmp_path / "reel.mp4", Fraction(30))] == list(range(60))


def test_reels_keep_shapes_and_colours(tmp_path):
    def reel_of(path):
        write_reel(path, [(0, 1), (2, 3)], tmp_path / "reel.mp4")
        return list(read_frames(tmp_path / "reel.mp4", Fraction(1), published=True))

    (rgb,) = reel_of(write_frames(tmp_path / "a.mkv", square(48, 64, Fraction(2)), aspect=Fraction(2), turn=90))
    assert rgb.shape == (96, 64, 3) and white_size(rgb) == (32, 32)
    parts = [write_frames(tmp_path / "part.ts", square(*size), seconds=2).read_bytes() for size in [(96, 48), (48, 96)]]
    (tmp_path / "turned.ts").write_bytes(b"".join(parts))
    assert [white_size(rgb) for rgb in reel_of(tmp_path / "turned.ts")] == [(32, 32), (16, 16)]
    (rgb,) = reel_of(write_frames(tmp_path / "hlg.mov", patches(hdr_signal(COLOURS, "hlg")), transfer=18, primaries=9))
    assert np.abs(patch_colours(rgb) - COLOURS).max() <= 6


def test_only_our_own_reel_is_known_as_one(tmp_path):
    video, reel, edited = write_scale(tmp_path / "scale.mp4", 2), tmp_path / "reel.mp4", tmp_path / "edited.mp4"
    write_reel(video, [(0, 1)], reel)
    remux(reel, edited, "mp4")
    (tmp_path / "sheet.mp4").write_text("video,start,end")
    assert is_reel(reel)
    assert not any(map(is_reel, [video, edited, tmp_path / "sheet.mp4", tmp_path / "absent.mp4", tmp_path]))
    program = "import sys, jaxstream.data.video.reel; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_sound_of_a_broadcast_that_turns_to_surround(shared, tmp_path):
    write_reel(shared / "data" / "faults" / "stereo_then_surround.ts", [(2, 8)], tmp_path / "reel.mp4")
    with av.open(tmp_path / "reel.mp4") as file:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    assert samples[: 6 * 48_000].reshape(24, -1).std(axis=1).min() > 0.01


def test_thumbnails_keep_shapes_when_the_stream_turns():
    thumbnails = Thumbnails()
    thumbnails.add(0, square(192, 96))
    thumbnails.add(1, square(96, 192))
    assert [white_size(thumbnails.nearest(time)) for time in (0, 1)] == [(32, 32), (16, 16)]


def test_awkward_videos_give_upright_reels(shared, tmp_path):
    for name in ("video_90.mov", "test_non_zero_start.mp4", "testsrc2_odd_height_and_width_vp9.mp4"):
        source = shared / "data" / "videos" / "awkward" / name
        length = write_reel(source, [(0, 0.2)], tmp_path / "reel.mp4")
        old, new = probe(source), probe(tmp_path / "reel.mp4")
        assert (new.width // 2, new.height // 2) == ((old.width + 1) // 2, (old.height + 1) // 2)
        assert length == pytest.approx(min(0.2, old.duration), abs=0.05)


def test_the_best_spans_add_up_to_the_length():
    scores = np.zeros(40)
    scores[4:10], scores[30:34] = 1, 0.9
    assert best_spans(scores, 2, 5) == [(2, 5), (15, 17)]
    assert best_spans(scores, 2, 99) == [(0, 20)]
    for seconds in (0.1, 1.3, 7.77):
        spans = best_spans(np.random.default_rng(0).random(40), 2, seconds)
        assert sum(end - start for start, end in spans) == pytest.approx(seconds)
        assert (np.diff(np.ravel(spans)) > 0).all()


def test_peaks_are_apart_and_not_on_a_slope():
    scores = np.concatenate([np.linspace(1, 0.5, 20), np.zeros(10), [0.3], np.zeros(3)])
    assert peaks(np.arange(34) / 2, scores, 2) == [0, 30]


def test_smoothing_applies_to_curves():
    result = WatchResult("", Usage(smoothing=1))
    for time, score in enumerate([0, 3, 0, 0]):
        result.add(FrameResult(time, {"score": score}))
    assert result.smoothed["score"].tolist() == [1.5, 1, 1, 0]


def test_thumbnails_of_a_long_stream_stay_few_and_even():
    thumbnails = Thumbnails()
    for time in range(5000):
        thumbnails.add(time, np.full((4, 6, 3), time // 20, np.uint8))
    assert len(thumbnails._kept) < 256
    assert [thumbnails.nearest(time).mean() for time in (0, 2500, 4999)] == pytest.approx([0, 125, 249], abs=1)
