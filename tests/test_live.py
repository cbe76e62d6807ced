"""Live sources, from a server that each test runs on loopback."""

import http.server
import io
import json
import threading
from contextlib import contextmanager
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from jaxstream.data import live
from jaxstream.data.container import VideoError
from jaxstream.data.live import LiveSource, is_live, shown
from jaxstream.data.writing import write_video
from jaxstream.inference.settings import WatchSettings
from jaxstream.watch import watch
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
def serving(*bodies, sized=False):
    """Each request gets the next body with no length, as from a camera. None, and the end, are a 503."""
    waiting = list(bodies)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = waiting.pop(0) if waiting else None
            self.send_response(200 if body else 503)
            if sized:
                self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body or b"")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://user:secret@127.0.0.1:{server.server_port}/camera"
        server.shutdown()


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
    assert shown("rtsp://me:p@ss@camera/1?key=k") == "rtsp://camera/1"
