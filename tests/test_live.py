"""Live sources, from a server that each test runs on loopback."""

import http.server
import io
import json
import threading
from contextlib import closing, contextmanager
from fractions import Fraction
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest

from jaxstream.data.video import connection, live
from jaxstream.data.video.container import VideoError
from jaxstream.data.video.display import Renderer
from jaxstream.data.video.live import is_live, redact
from jaxstream.data.video.write import write_video
from jaxstream.inference.settings import WatchSettings
from jaxstream.watch import watch
from tests.test_display import square, white_size, write_frames
from tests.test_video import encode, number_of, picture
from tests.test_watch import remux, write_model


@pytest.fixture(autouse=True)
def direct_and_quick(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(live, "_CATCH_UP", 4)


def clip(folder, form):
    """Two seconds at 10 frames a second. Frame `n` has brightness `10·n`."""
    write_video(folder / "clip.mp4", (np.full((32, 32, 3), 10 * n, np.uint8) for n in range(20)), 10)
    data = io.BytesIO()
    remux(folder / "clip.mp4", data, form)
    return data.getvalue()


@contextmanager
def answering(answer):
    """A server for which `answer(path)` gives a body and the size to state, if any. No body is a 503."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body, size = answer(self.path)
            self.send_response(200 if body else 503)
            if size is not None:
                self.send_header("Content-Length", str(size))
            self.end_headers()
            self.wfile.write(body or b"")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://user:secret@127.0.0.1:{server.server_port}/camera"
        finally:
            server.shutdown()


def serving(*bodies, sized=False):
    """Each request gets the next body with no length, as from a camera. None, and the end, are a 503."""
    waiting = list(bodies)

    def answer(_):
        body = waiting.pop(0) if waiting else None
        return body, None if sized is False else len(body or b"") if sized is True else sized

    return answering(answer)


class LiveSource(live.LiveSource):
    def __iter__(self):
        with closing(self.pictures()) as pictures:
            for seconds, shown in pictures:
                yield seconds, Renderer().rgb(shown)


class Recorded(LiveSource):
    """Keeps every frame that is offered, so that a busy machine drops none of what a test looks at."""

    def __init__(self, url, fps=10, patience=1):
        self.notes, self.offered = [], {}
        super().__init__(url, Fraction(fps), patience, self.notes.append)

    def _offer(self, index):
        super()._offer(index)
        if self._newest:
            self.offered[self._newest[0]] = number_of(self._newest[1].frame.to_ndarray(format="rgb24"))

    def numbers(self):
        return list(self.offered.values())


def hls_server(folder, playlists, missing=(), stated=0.5):
    """Eight segments of five numbered frames. Requests get the playlists in turn, and then the last for ever.

    Each is (first segment, stop, whether it is finished), or None for an outage. `stated` is each segment's EXTINF.
    """
    video = encode(folder / "whole.mp4", range(40), options={"g": "5", "bf": "0", "sc_threshold": "0"}, rate=10)
    with av.open(video) as source, av.open(folder / "x.m3u8", "w", options={"hls_time": "0.5"}) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    waiting = list(playlists)

    def answer(path):
        if path.endswith(".ts"):
            body = b"" if int(path[2:-3]) in missing else (folder / path[1:]).read_bytes()
        elif path.endswith("master.m3u8"):
            body = b"#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1000\nvariant.m3u8\n"
        elif (listed := waiting.pop(0) if len(waiting) > 1 else waiting[0]) is None:
            body = b""
        else:
            first, stop, finished = listed
            lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", f"#EXT-X-MEDIA-SEQUENCE:{first}"]
            lines += [f"#EXTINF:{stated},\nx{number}.ts" for number in range(first, stop)]
            body = "\n".join([*lines, "#EXT-X-ENDLIST" * finished, ""]).encode()
        return body, len(body)

    return answering(answer)


@pytest.mark.parametrize("last", [(5, 8, True), (0, 8, True)])
def test_live_hls_goes_on_after_an_outage_repeats_nothing_and_ends_with_its_playlist(tmp_path, last):
    with hls_server(tmp_path, [(0, 3, False), None, None, (2, 5, False), (2, 6, False), last]) as url:
        source = Recorded(f"{url}.m3u8", patience=60)
        list(source)
    assert source.offered == {number / 10: number for number in range(40)}
    assert source.reconnections >= 1 and "reconnecting" in source.notes[0]


@pytest.mark.parametrize("after", [None, (0, 3, False)])
def test_live_hls_that_vanishes_or_stands_still_is_an_error(tmp_path, monkeypatch, after):
    monkeypatch.setattr(connection, "_SILENCE_SECONDS", 2)
    with hls_server(tmp_path, [(0, 3, False), after]) as url, pytest.raises(VideoError, match="lost at 1"):
        list(source := Recorded(f"{url}.m3u8"))
    assert source.numbers() == list(range(15))


def test_a_finished_playlist_ends_and_a_gap_in_it_is_reported(tmp_path):
    with hls_server(tmp_path, [(0, 8, True)]) as url:
        list(source := Recorded(f"{url}.m3u8"))
    assert source.numbers() == list(range(40)) and not source.notes
    with hls_server(tmp_path, [(0, 8, True)], missing=(3, 4, 5)) as url:
        list(source := Recorded(f"{url}.m3u8"))
    assert source.numbers()[-1] == 39 and "has a gap of 1.6 s at 1.4 s" in source.notes[0]


@pytest.mark.parametrize(
    ("playlists", "stated", "name"),
    [
        ([(0, 8, True)], 1, ""),
        ([(0, 8, True)], 1, "-master"),
        ([(0, 3, False), (2, 8, True)], 0.5, ""),
        ([(0, 3, False), (2, 8, True)], 1, ""),
    ],
    ids=["overstated", "overstated variant", "live", "overstated live"],
)
def test_a_playlist_that_was_watched_to_its_end_ends_in_silence(tmp_path, playlists, stated, name):
    with hls_server(tmp_path, playlists, stated=stated) as url:
        list(source := Recorded(f"{url}{name}.m3u8", patience=0))
    assert source.numbers() == list(range(40)) and not source.notes and not source.reconnections


@pytest.mark.parametrize("stated", [0.5, 1])
def test_a_finished_playlist_waits_for_its_last_segments(tmp_path, stated):
    missing = [2, 3, 4, 5, 6, 7]
    with hls_server(tmp_path, [(0, 8, True)], missing, stated) as url:
        with pytest.raises(VideoError, match=r"lost at 0\.9"):
            list(Recorded(f"{url}.m3u8", patience=0.3))
        source = Recorded(f"{url}.m3u8", patience=60)
        source._report = lambda note: (source.notes.append(note), missing.clear())
        list(source)
    assert source.numbers() == list(range(40)) and source.reconnections == len(source.notes) == 1


def numbered(folder, name, first, count, **muxer):
    options = {"g": "10", "bf": "0", "sc_threshold": "0"}
    return encode(folder / name, range(count), options=options, rate=10, muxer=muxer, first=first).read_bytes()


@pytest.mark.parametrize("kind", ["huge size", "fragmented", "short length", "long length"])
def test_a_stated_size_or_length_does_not_end_a_live_source(tmp_path, kind):
    def body(first):
        if kind == "huge size":
            return numbered(tmp_path, "a.ts", first, 20)
        if kind == "fragmented":
            return numbered(tmp_path, "a.mp4", first, 20, movflags="frag_keyframe+empty_moov")
        stated, wrong = (b"\x44\x89\x88" + np.array(ms, ">f8").tobytes() for ms in (2000, lengths[kind]))
        data = numbered(tmp_path, "a.mkv", first, 20)
        assert stated in data
        return data.replace(stated, wrong)

    lengths = {"short length": 500, "long length": 90_000}
    with serving(body(0), body(20), sized=kind == "huge size" and 2**31 - 1) as url:
        source = Recorded(url, fps=100)
        with pytest.raises(VideoError, match="lost at"):
            list(source)
    assert sorted(set(source.numbers())) == list(range(40)) and source.reconnections == 1


@pytest.mark.parametrize("sized", [False, True])
def test_a_camera_that_serves_snapshots_is_asked_again(sized):
    snapshots = [cv2.imencode(".jpg", picture(number))[1].tobytes() for number in range(6)]
    with serving(*snapshots, sized=sized) as url, pytest.raises(VideoError, match="lost at"):
        list(source := Recorded(url))
    assert len(set(source.numbers())) > 2 and len(source.notes) == 1 and not source.reconnections
    with serving(b"".join(snapshots), sized=True) as url:  # Joined, they are a recording.
        list(source := Recorded(url, fps=25))
    assert source.numbers() == list(range(6))


@pytest.mark.parametrize("name", ["a.mkv", "a.ts"])
def test_a_recording_goes_on_from_where_its_download_broke(tmp_path, name):
    data = numbered(tmp_path, name, 0, 60)
    with serving(data[: len(data) // 2 // 188 * 188], data, sized=len(data)) as url:
        list(source := Recorded(url))
    assert list(source.offered) == [number / 10 for number in range(60)] and source.reconnections == 1
    assert source.numbers()[40:] == list(range(40, 60))


@pytest.mark.parametrize("sized", [False, True])
def test_a_recording_that_is_cut_off_says_so(tmp_path, sized):
    data = numbered(tmp_path, "a.mkv", 0, 60)
    with serving(*[data[: len(data) // 2]] * 2, sized=sized) as url, pytest.raises(VideoError, match=r"s of 6\.0 s"):
        list(Recorded(url))


def test_served_slides_follow_the_frame_rule(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "_CATCH_UP", 100)
    data = encode(tmp_path / "slides.mkv", [0, 14, 21, 150, 151], rate=10).read_bytes()
    with serving(data, data, sized=True) as url:
        list(source := Recorded(url, fps=1))
        list((published := Recorded(url, fps=1)).pictures(published=True))
    assert source.offered == dict(enumerate([0, 0, *[2] * 13, 3]))
    assert [published.offered[time] for time in (0, 1, 2)] == [0, 1, 2]


def test_a_still_picture_is_repeated_while_a_sparse_source_is_silent(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(live, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(live, "_CATCH_UP", 1)
    source = LiveSource("rtsp://unused", Fraction(1))
    source._closed = SimpleNamespace(wait=lambda _: False)
    source._arrive("first", None, is_recording=False)
    clock.now = 1.4
    source._arrive("second", 1.4, is_recording=False)
    newest = []
    for clock.now in (1.9, 2.5, 3.5):
        with source._changed:
            source._repeat_if_overdue()
        newest.append(source._newest)
    assert newest == [(1, "first"), (2, "second"), (3, "second")]


def test_a_stream_is_shown_with_square_pixels(tmp_path):
    path = write_frames(tmp_path / "a.ts", square(48, 64, Fraction(2)), aspect=Fraction(2))
    with serving(path.read_bytes(), sized=True) as url:
        assert {white_size(rgb) for _, rgb in LiveSource(url, Fraction(2))} == {(32, 32)}


def test_it_reconnects_then_gives_up_and_accounts_for_every_frame(tmp_path):
    stream, notes, times = clip(tmp_path, "mpegts"), [], []
    with serving(stream, None, stream) as url:
        source = LiveSource(url, Fraction(10), patience=1, report=notes.append)
        with pytest.raises(VideoError, match=r"/camera: lost at .* for over 1 s") as raised:
            times.extend(time for time, _ in source)
    assert source.reconnections == 1 and len(times) + source.dropped == 40
    assert (np.diff(times) > 0).all() and times[-1] >= 3.9
    assert len(notes) == 2 and "secret" not in str([notes, raised.value])


def test_a_slow_reader_gets_the_newest_frame(tmp_path):
    dropped_out = threading.Event()
    with serving(clip(tmp_path, "mpegts")) as url:
        source = LiveSource(url, Fraction(2), report=lambda _: dropped_out.set())
        frames = iter(source)
        first, _ = next(frames)
        dropped_out.wait()
        time, rgb = next(frames) if first < 1.5 else (first, _)
        frames.close()
    assert time == 1.5 and rgb.mean() == pytest.approx(150, abs=3) and source.dropped >= 2


@pytest.mark.parametrize("body", [None, b"<html>not a video</html>"])
def test_a_source_that_never_gave_video_is_not_waited_for(body):
    with serving(body) as url, pytest.raises(VideoError, match="gives no video"):
        list(LiveSource(url, Fraction(2)))


def test_watch_follows_a_served_recording_to_its_end(tmp_path, capsys):
    settings = WatchSettings(window=32, max_reply_tokens=6)
    with serving(clip(tmp_path, "matroska")) as url:
        watch(write_model(tmp_path / "model"), url, "red", settings=settings, plot=tmp_path / "plot.png")
    out, err = capsys.readouterr()
    lines = [json.loads(line) for line in out.splitlines()]
    assert lines[-1]["time"] == 1.5 and f"Dropped {4 - len(lines)} frames; reconnected 0 times" in err
    assert (tmp_path / "plot.png").exists()


def test_a_recording_that_states_a_size_but_no_length_plays_once(tmp_path):
    with serving(*[clip(tmp_path, "mpegts")] * 3, sized=True) as url:
        source = LiveSource(url, Fraction(10), patience=1)
        assert len(list(source)) + source.dropped == 20 and not source.reconnections


def test_the_backlog_of_a_stall_is_skipped(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def wait(seconds):
        clock.now += max(0, seconds)

    monkeypatch.setattr(live, "_CATCH_UP", 1.05)
    monkeypatch.setattr(live, "time", SimpleNamespace(monotonic=lambda: clock.now))
    source, delays = LiveSource("rtsp://unused", Fraction(10)), []
    source._closed = SimpleNamespace(wait=wait)
    for filmed in np.arange(600) / 10:
        clock.now = max(clock.now, filmed + (10 - filmed % 20) * (2 < filmed % 20 < 10))  # 8 s of every 20 stall
        source._arrive(None, 0.1, is_recording=False)
        delays.append(clock.now - filmed)
    assert max(delays) > 7 and max(np.reshape(delays, (3, 200))[:, 100:].ravel()) < 2.5


def test_names():
    assert all(map(is_live, ["rtsp://camera/1", "camera:0", "/dev/video2"]))
    assert not any(map(is_live, ["0", "clip.mp4", "a:b.mp4"]))
    assert redact("rtsp://me:p@ss@camera/1?key=k") == "rtsp://camera/1"
