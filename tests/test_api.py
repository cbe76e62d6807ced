"""`jaxstream.load` and the results that it gives."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest

import jaxstream
from jaxstream.config import Usage
from jaxstream.data.video import probe, read_frames
from jaxstream.inference.settings import WatchSettings
from jaxstream.watch import watch
from tests.test_session import QUERY
from tests.test_watch import write_model, write_noise

OPTIONS = {"window": 32, "max_reply_tokens": 6, "trigger": "total", "threshold": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_noise(tmp_path_factory.mktemp("video") / "noise.mp4", 41)


@pytest.fixture(scope="module")
def model(folder):
    return jaxstream.load(folder, **OPTIONS)


@pytest.fixture(scope="module")
def result(model, video):
    return model.watch(video, QUERY)


def test_a_result_holds_what_the_command_writes(folder, video, model, tmp_path):
    later = [(3, "now blue")]
    watch(folder, video, QUERY, messages=later, out=tmp_path / "lines", **OPTIONS)
    lines = [json.loads(line) for line in (tmp_path / "lines").read_text().splitlines()]
    result = model.watch(str(video), QUERY, messages=later)
    assert isinstance(result, jaxstream.WatchResult) and result.times.tolist() == [line["time"] for line in lines]
    for name in ("informative", "relevance", "uncertainty", "score"):
        assert result.scores[name].tolist() == [line[name] for line in lines]
    replies = [(line["time"], line["reply"]) for line in lines if "reply" in line]
    assert [(reply.time, reply.text) for reply in result.replies] == replies != []


def test_a_list_of_queries_and_a_session_give_the_same_scores(model, video, result):
    other, same = model.watch(video, ["blue", QUERY])
    session = model.session(QUERY)
    pushed = [session.push(rgb)[0].scores["relevance"] for rgb in read_frames(video, model.usage.frame_rate)]
    np.testing.assert_allclose([same.scores["relevance"], pushed], [result.scores["relevance"]] * 2, atol=1e-4)
    assert other.query == "blue" and not np.allclose(other.scores["relevance"], pushed, atol=1e-3)


def test_moments_are_the_runs_of_likely_frames_best_first():
    result = jaxstream.WatchResult("a goal", Usage(fps=2))
    for index, relevance in enumerate([0.6, 0.8, 0.5, 0.1, 0.2, 1.0]):
        result.add(jaxstream.FrameResult(index / 2, {"informative": 0.9, "relevance": relevance}))
    assert result.moments == [(2.5, 3.0, 1.0), (0.0, 1.0, pytest.approx(0.7))]
    assert jaxstream.WatchResult("nothing yet", Usage()).moments == []


def test_a_plot_and_a_reel_replace_only_their_own_kind(result, video, tmp_path):
    for _ in range(2):
        assert result.plot(tmp_path / "scores.png").read_bytes().startswith(b"\x89PNG")
        assert result.reel(tmp_path / "reel.mp4", 3) == pytest.approx(3, abs=0.1)
    assert float(probe(tmp_path / "reel.mp4").duration) == pytest.approx(3, abs=0.1)
    mine = write_noise(tmp_path / "mine.mp4", 4)
    with pytest.raises(jaxstream.UserError, match=r"exists.*give overwrite=True"):
        result.reel(mine)
    with pytest.raises(jaxstream.UserError, match="would overwrite the video"):
        result.reel(video, overwrite=True)
    assert probe(mine).duration == 1 and result.reel(mine, 2, overwrite=True) == pytest.approx(2, abs=0.1)


def test_a_notebook_shows_the_plot_and_keeps_the_query_as_text(model, video):
    page = model.watch(video, "<script>$x^$")._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page and '<img src="data:image/png;base64,' in page
    assert "running total of informative is above 2" in repr(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"treshold": 1}, "did you mean threshold"),
        ({"reply_gap": -1}, "reply_gap is -1"),
        ({"trigger_heads": ["motion"]}, "trigger_heads needs a trained motion head"),
    ],
)
def test_errors_name_keywords(folder, options, message):
    with pytest.raises(jaxstream.UserError, match=message) as raised:
        jaxstream.load(folder, **options)
    assert "--" not in str(raised.value)


@pytest.mark.parametrize(("name", "query", "message"), [("absent.mp4", "a", "absent"), ("noise.mp4", " ", "not empty")])
def test_bad_input(model, video, name, query, message):
    with pytest.raises(jaxstream.UserError, match=message):
        model.watch(video.with_name(name), query)


@pytest.mark.parametrize("messages", [[("0:05", "hi")], (5, "hi"), [("hi", 5)], [(1, "hi", "assistant")]])
def test_a_message_must_be_seconds_and_text(model, video, messages):
    with pytest.raises(jaxstream.UserError, match=r"should be \(seconds, text\)"):
        model.watch(video, QUERY, messages=messages)


def test_natural_spellings_work(folder, model, video, result, capsys):
    assert WatchSettings.from_options({"checkpoint": 60, "trigger_heads": "a"}) == WatchSettings(
        checkpoint="60", trigger_heads=("a",)
    )
    assert jaxstream.load(folder, device="cpu").device.platform == "cpu"
    assert len(model.session(["blue", QUERY]).push(np.zeros((8, 8, 3), np.uint8))) == 2
    assert copy.deepcopy(result).moments == result.moments
    model.watch(video, QUERY, messages=[(np.float32(99), "too late")])
    assert "after the last frame: too late" in capsys.readouterr().err


def test_importing_the_package_loads_no_jax_and_no_module_changes_anything_global():
    code = """
import importlib, logging, os, pkgutil, sys, warnings
import jaxstream
assert "jax" not in sys.modules
import av, cv2, flax.nnx, grain, jax, optax, orbax.checkpoint, tensorboardX

def state():
    loggers = [logging.getLogger(name) for name in ("", "absl", "asyncio", "jax")]
    hooks = sys.unraisablehook, sys.excepthook
    return [(one.level, [*one.filters]) for one in loggers], hooks, dict(jax.config.values), dict(os.environ)

before = state()
for module in pkgutil.walk_packages(jaxstream.__path__, "jaxstream."):
    if "server" not in module.name:
        importlib.import_module(module.name)
assert state() == before
assert all(getattr(jaxstream, name) for name in ("Model", "Moment", "Session", "Message", "Run", "train"))
"""
    subprocess.run([sys.executable, "-c", code], check=True)
