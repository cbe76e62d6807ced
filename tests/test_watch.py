"""The command, on a random model and on videos that the tests write."""

import argparse
import json
import signal
import subprocess
import sys

import av
import cv2
import numpy as np
import pytest

from jaxstream import watch
from jaxstream.data.video import probe
from jaxstream.data.video.write import write_video
from jaxstream.inference.settings import WatchSettings
from jaxstream.weights import orbax
from tests.test_session import HEADS, QUERY, tiny_source

QUICK = ["--window", "32", "--max-reply-tokens", "6", "--chunk", "4"]


def write_model(folder, heads=tuple(HEADS)):
    source = tiny_source(heads)
    orbax.write(source, orbax.tensors_of(source), folder)
    return folder


def write_noise(path, frames, fps=4):
    write_video(path, np.random.default_rng(0).integers(0, 256, (frames, 36, 48, 3), np.uint8), fps)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_noise(tmp_path_factory.mktemp("video") / "noise.mp4", 41)


@pytest.fixture
def run(capsys):
    def command(*arguments):
        with pytest.raises(SystemExit) as stop:
            watch.main([*QUICK, *map(str, arguments)])
        out, err = capsys.readouterr()
        return stop.value.code or 0, [json.loads(line) for line in out.splitlines()], err

    return command


def test_lines_plot_and_reel(run, model, video, tmp_path):
    outputs = ["--plot", tmp_path / "a" / "plot.png", "--reel", tmp_path / "reel.mp4", "--reel-seconds", 3]
    status, lines, err = run(model, video, "--query", QUERY, "--trigger", "total", "--threshold", 2, *outputs)
    assert status == 0 and [line["time"] for line in lines] == [index / 2 for index in range(21)]
    assert {tuple(line) for line in lines} == {("time", *HEADS, "score"), ("time", *HEADS, "score", "reply")}
    for stated in ("2 a second, shared layout", "Watch.", "running total of informative is above 2"):
        assert stated in err
    assert cv2.imread(str(tmp_path / "a" / "plot.png")).std() > 0
    assert probe(tmp_path / "reel.mp4").duration == 3


def test_several_queries_name_their_lines(run, model, video, tmp_path):
    out = tmp_path / "out.jsonl"
    _, alone, _ = run(model, video, "--query", QUERY, "--no-replies")
    assert run(model, video, "--query", "blue", "--query", QUERY, "--no-replies", "--out", out)[:2] == (0, [])
    lines = [line for line in map(json.loads, out.read_text().splitlines()) if line.pop("query") == QUERY]
    assert lines == [pytest.approx(line, abs=1e-4) for line in alone]


def test_the_function_takes_text_for_paths_and_notes_a_message_never_said(model, video, tmp_path, capsys):
    settings = WatchSettings(window=32, max_reply_tokens=6, chunk=4)
    watch.watch(str(model), str(video), QUERY, settings=settings, messages=[(99, "late")], out=f"{tmp_path}/a.jsonl")
    assert len((tmp_path / "a.jsonl").read_text().splitlines()) == 21
    assert "The message at 99 s came after the last frame: late" in capsys.readouterr().err


@pytest.mark.parametrize("queries", [1, 2])
def test_only_our_own_earlier_output_is_replaced(run, model, video, tmp_path, queries):
    asked = [model, video, *["--query", QUERY, "--query", "blue"][: 2 * queries], "--reel-seconds", 1]
    number = "-2" * (queries > 1)
    rows = {"video": "a.mp4", "query": "a dog", "time": 3.5}, {"time": 0.0, "relevance": 0.25}
    sheet = json.dumps(rows[queries - 1]).encode()
    photo = cv2.imencode(".png", np.zeros((4, 4), np.uint8))[1].tobytes()
    theirs = {"--out": ("a", ".jsonl", sheet), "--plot": ("a" + number, ".png", photo)}
    theirs["--reel"] = ("a" + number, ".mp4", video.read_bytes())
    for option, (stem, suffix, content) in theirs.items():
        (path := tmp_path / (stem + suffix)).write_bytes(content)
        status, _, err = run(*asked, option, tmp_path / f"a{suffix}")
        assert status == 1 and f"{option} {path} exists" in err and path.read_bytes() == content
    outputs = [part for option, (_, suffix, _) in theirs.items() for part in (option, tmp_path / f"a{suffix}")]
    assert run(*asked, *outputs, "--overwrite")[0] == run(*asked, *outputs)[0] == 0
    assert all((tmp_path / (stem + suffix)).read_bytes() != content for stem, suffix, content in theirs.values())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1:05:text", (65, "text")),
        ("1:01:05.5:Note: at 10:30", (3665.5, "Note: at 10:30")),
        ("12.5:42", (12.5, "42")),
        ("12:30 people", (12, "30 people")),
        ("1m5s:text", (65, "text")),
        ("3: 10:30 is when", (3, " 10:30 is when")),
    ],
)
def test_the_time_of_a_message(text, message):
    assert watch._message(text) == message


@pytest.mark.parametrize("text", ["text", "soon:text", "1:5:text", "1:75:text", "-1:text"])
def test_a_message_without_a_clear_time_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        watch._message(text)


def test_a_mistyped_folder_gets_its_neighbours_name(run, model, video):
    assert f"did you mean {model}?" in run(f"{model}x", video, "--query", QUERY)[2]


def test_a_clip_shorter_than_one_step(run, model, tmp_path):
    clip = write_noise(tmp_path / "clip.mp4", 1, fps=25)
    status, lines, _ = run(model, clip, "--query", QUERY, "--reel", tmp_path / "r.mp4", "--plot", tmp_path / "p.png")
    assert (status, len(lines), probe(tmp_path / "r.mp4").duration) == (0, 1, probe(clip).duration)


def test_a_video_that_breaks_keeps_its_output(run, model, tmp_path):
    whole = tmp_path / "whole.mkv"
    remux(write_noise(tmp_path / "noise.mp4", 80), whole)
    cut = tmp_path / "cut.mkv"
    cut.write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    status, lines, err = run(model, cut, "--query", QUERY, "--reel", tmp_path / "reel.mp4")
    assert status == 1 and 10 < len(lines) < 30 and probe(tmp_path / "reel.mp4").duration > 5
    assert f"Stopped at {lines[-1]['time']:.1f} s" in err and f"error: {cut}: breaks at" in err


def remux(source, target, form=None):
    with av.open(source) as old, av.open(target, "w", form) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in old.demux():
            if packet.size:
                packet.stream = stream
                new.mux(packet)


def test_ctrl_c_keeps_its_output(model, video, tmp_path):
    # A test run in the background inherits a SIGINT that is ignored.
    code = "import signal as s, jaxstream.watch as w; s.signal(s.SIGINT, s.default_int_handler); w.main()"
    command = [sys.executable, "-c", code, model, video, *QUICK, "--query", QUERY]
    command += ["--fps", "1000", "--plot", tmp_path / "plot.png"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        lines, err = [first, *process.stdout], process.stderr.read()
    assert process.returncode == 130 and "Stopped at" in err and "Traceback" not in err, err
    assert all("score" in json.loads(line) for line in lines) and (tmp_path / "plot.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["empty.mp4"], "empty.mp4: empty"),
        (["notes.txt"], "notes.txt: not a video"),
        (["absent.mp4"], "absent.mp4: absent"),
        (["VIDEO", "--query", "long " * 999, "--out", "notes.txt", "--overwrite"], "and the KV cache holds 2,048"),
        (["VIDEO", "--say", "3:" + "long " * 50], "and the KV cache holds 32"),
        (["VIDEO", "--query", " "], "not empty"),
        (["VIDEO", "--query", "b", "--plot", "."], "must end in .png"),
        (["VIDEO", "--trigger-heads", "[a"], "an option is not valid"),
        (["VIDEO", "--fps", "0"], "--fps is '0': Input should be greater than 0"),
        (["VIDEO", "--trigger-heads", "motion"], "--trigger-heads needs a trained motion head"),
        (["VIDEO", "--reel", "VIDEO"], "would overwrite the video"),
        (["VIDEO", "--reel", "r.mp4", "--reel-seconds", "0"], "a length above 0"),
        (["VIDEO", "--plot", "plot.svg"], "must end in .png"),
        (["VIDEO", "--out", "."], "is a folder"),
        (["VIDEO", "--out", "unknown://bucket/a.jsonl"], "is a URL"),
        (["camera:99", "--reel", "r.mp4"], "--reel needs a file"),
    ],
)
def test_bad_input(run, model, video, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "notes.txt").write_text("some notes\n")
    status, lines, err = run(model, *[video if a == "VIDEO" else a for a in arguments], "--query", QUERY)
    assert (status, lines) == (1, []) and message in err
    assert (tmp_path / "notes.txt").read_text() == "some notes\n"


@pytest.mark.parametrize(("heads", "message"), [((), "has no trained head"), (("motion",), "--reel needs a")])
def test_a_model_without_the_heads(run, video, tmp_path, heads, message):
    status, _, err = run(write_model(tmp_path, heads), video, "--query", QUERY, "--reel", tmp_path / "r.mp4")
    assert status == 1 and message in err


def test_replies_asked_of_a_model_that_cannot_speak(run, video, tmp_path):
    status, _, err = run(write_model(tmp_path, ("relevance",)), video, "--query", QUERY, "--replies")
    assert status == 1 and "--replies needs a trained informative head" in err


def test_help_loads_no_jax():
    code = "import sys, jaxstream.watch, jaxstream.serve; assert not {'jax', 'gradio'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
