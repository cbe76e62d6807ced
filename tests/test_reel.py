"""Choosing highlights, and cutting them with their sound."""

from fractions import Fraction

import av
import numpy as np
import pytest

from jaxstream.config import Usage
from jaxstream.data.video import probe, read_frames
from jaxstream.inference.dialogue import Moment
from jaxstream.inference.highlights import best_spans, peaks
from jaxstream.inference.reel import write_reel
from jaxstream.inference.timeline import Thumbnails, Timeline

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
    timeline = Timeline(Usage(smoothing=1))
    for time, score in enumerate([0, 3, 0, 0]):
        timeline.add(Moment(time, {"score": score}))
    assert timeline.curves()["score"].tolist() == [1.5, 1, 1, 0]


def test_thumbnails_of_a_long_stream_stay_few_and_even():
    thumbnails = Thumbnails()
    for time in range(5000):
        thumbnails.add(time, np.full((4, 6, 3), time // 20, np.uint8))
    assert len(thumbnails._kept) < 256
    assert [thumbnails.nearest(time).mean() for time in (0, 2500, 4999)] == pytest.approx([0, 125, 249], abs=1)
