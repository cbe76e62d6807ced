"""`predict`, on a random model and on videos that the tests write."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from jaxstream import predict as command
from jaxstream.data.annotations.item import Item
from jaxstream.data.example import Message
from jaxstream.data.video.write import write_video
from jaxstream.errors import UserError
from jaxstream.evaluate import evaluate
from jaxstream.evaluation import predicting
from jaxstream.evaluation.cases import PREDICTIONS, SUMMARY
from jaxstream.evaluation.prediction_folder import UNFINISHED
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.settings import WatchSettings
from jaxstream.lease import Lease
from jaxstream.model.weight_names import EMBEDDINGS
from jaxstream.train import Run
from jaxstream.watch import watch
from jaxstream.weights import orbax
from jaxstream.weights.tensors import LazyTensor
from tests.small_runs import finish, free_port
from tests.test_session import HEADS, tiny_source

OPTIONS = {"window": 64, "max_reply_tokens": 4, "chunk": 4, "trigger": "total", "threshold": 2.5}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
QUERIES = ("the red shape", "red", "shape")
FRAMES = (9, 3, 14, 6)
HISTORY = [{"role": role, "content": "red"} for role in ("user", "assistant", "user", "assistant")]
# A video's queries lie apart, so that the order of the work is not that of the input.
ROWS = [
    *({"video": f"{n}.mp4", "query": query, "spans": [[0, 1]]} for query in QUERIES for n in range(4)),
    {"query": "the shape", "text": "red"},
    {"messages": HISTORY},
]
# Dies as under SIGKILL from outside, but at a known point: after five lines.
KILLED = """
import itertools, os, signal, sys
from jaxstream import predict
from jaxstream.evaluation import predicting

def five_lines(*arguments, predict_groups=predicting.predict_groups):
    yield from itertools.islice(lines := predict_groups(*arguments), 5)
    os.kill(os.getpid(), signal.SIGKILL)

predicting.predict_groups = five_lines
predict.main(sys.argv[1:])
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_model(folder, source):
    folder.mkdir()
    orbax.write(source, orbax.tensors_of(source), folder)
    return folder


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same(lines, expected):
    assert len(lines) == len(expected)
    for line, other in zip(lines, expected, strict=True):
        assert line == other | {"debug_data": [pytest.approx(x, abs=1e-4) for x in other["debug_data"]]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    write_model(folder / "model", tiny_source())
    for number, count in enumerate(FRAMES):
        pictures = np.random.default_rng(number).integers(0, 256, (count, 36, 48, 3), np.uint8)
        write_video(folder / f"{number}.mp4", pictures, 2)
    write_rows(folder / "data.jsonl", ROWS)
    return folder


def predict(folder, out, data="data.jsonl", model="model", options=None, **more):
    settings = WatchSettings(**OPTIONS | (options or {}))
    more = {"batch_size": 3, "devices": 1} | more
    return command.predict(folder / model, folder / data, out, settings=settings, **more)


@pytest.fixture(scope="module")
def expected(folder):
    predict(folder, folder / "out")
    return read_lines(folder / "out" / PREDICTIONS)


@pytest.fixture
def opened(monkeypatch):
    """The videos that have been decoded."""
    paths, read = [], predicting.read_frames
    monkeypatch.setattr(predicting, "read_frames", lambda path, *a, **k: paths.append(path) or read(path, *a, **k))
    return paths


def test_lines_and_summary(folder, expected):
    ids = [f"{row['video']}: {row['query']}" for row in ROWS[:12]]
    assert [line["question_id"] for line in expected] == [*ids, "text", "text#2"]
    first = expected[0]
    assert first["prompt"] == [{"role": "user", "content": QUERIES[0], "time": 0}]
    assert (first["label"], first["video_duration"]) == ({"relevance": {"spans": [[0, 1]]}}, 4.5)
    assert set(first["debug_data"][0]) == {"time", "highlight_score", *(f"{head}_score" for head in HEADS)}
    for line in expected[12:]:
        assert [one["role"] for one in line["model_response_list"]][-2:] == ["user", "assistant"]
        assert (line["label"], line["debug_data"]) == ("red", [])
    summary = json.loads((folder / "out" / SUMMARY).read_text())
    assert summary["options"].items() >= (OPTIONS | {"fps": 2, "layout": "shared", "dtype": "float32"}).items()
    assert summary["counts"].items() >= {"items": 14, "predicted": 14, "frames": 3 * sum(FRAMES)}.items()
    assert {path.name for path in (folder / "out").iterdir()} == {PREDICTIONS, SUMMARY, "inputs.json"}


def test_equals_watch(folder, expected, tmp_path):
    out = tmp_path / "watched.jsonl"
    watch(folder / "model", folder / "2.mp4", *QUERIES, settings=WatchSettings(**OPTIONS), out=out)
    for query, line in zip(QUERIES, expected[2::4], strict=True):
        moments = [moment for moment in read_lines(out) if moment["query"] == query]
        for name, ours in {"time": "time", "score": "highlight_score", "relevance": "relevance_score"}.items():
            assert [x[ours] for x in line["debug_data"]] == pytest.approx([x[name] for x in moments], abs=1e-4)
        replies = [(moment["time"], moment["reply"]) for moment in moments if "reply" in moment]
        assert replies and replies == [(x["time"], x["content"]) for x in line["model_response_list"][1:]]


def test_batch_size_and_devices_change_nothing(folder, expected, tmp_path):
    summary = predict(folder, tmp_path, batch_size=2, devices=2)
    assert summary["hosts"] == [{"devices": 2, "batch_size": 2}]
    assert_same(read_lines(tmp_path / PREDICTIONS), expected)


def test_queries_decode_their_video_once_in_a_batch_that_suits_them(folder, tmp_path, opened):
    data = write_rows(tmp_path / "data.jsonl", ROWS[:12:4])
    summary = predict(folder, tmp_path / "out", data, videos=folder, batch_size=None, devices=None)
    assert summary["hosts"] == [{"devices": 1, "batch_size": 3}] and len(opened) == 1


@pytest.mark.parametrize(("queries", "platform", "rows"), [(3, "cpu", 6), (3, "gpu", 9), (40, "gpu", 16)])
def test_the_default_batch_size(queries, platform, rows):
    assert predicting.default_batch_size([[None] * queries] * 9, [SimpleNamespace(platform=platform)]) == rows


def test_a_text_prompt_keeps_its_history(folder):
    model = LoadedModel.load(folder / "model", WatchSettings(**OPTIONS))
    item = Item(None, messages=[Message(message["role"], message["content"]) for message in HISTORY])
    dialogue = model.dialogue(predicting._prompt(item))
    dialogue.ask()
    turns = [id for message in HISTORY[:3] for id in model.template.message(Message(message["role"], "red"))]
    assert dialogue.prompt(999) == model.template.system_turn + turns + model.template.before_reply("turn")


def test_evaluate_reads_it_and_names_the_degradation(folder, expected, tmp_path):
    predict(folder, tmp_path, degrade="blackout")
    lines = read_lines(tmp_path / PREDICTIONS)
    assert lines[0]["debug_data"][:3] == [pytest.approx(x, abs=1e-4) for x in lines[1]["debug_data"]]
    assert expected[0]["debug_data"][0] != pytest.approx(expected[1]["debug_data"][0], abs=1e-4)
    table = evaluate("plain", tmp_path, folder / "data.jsonl").table()
    assert all(word in table for word in ("blackout", "relevance_ap", "text_match"))


def test_each_data_set_has_its_rate_and_images_are_a_video(folder, tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(8):
        cv2.imwrite(str(tmp_path / "images" / f"{number}.png"), np.full((8, 8, 3), 30 * number, np.uint8))
    images = write_rows(tmp_path / "a.jsonl", [{"video": "images", "source_fps": 4, "query": "red"}])
    entries = [
        {"dataset_cls": "plain", "anno_file": str(images), "frame_fps": 1},
        {"dataset_cls": "plain", "anno_file": str(folder / "data.jsonl"), "max_examples": 1},
    ]
    (tmp_path / "list.json").write_text(json.dumps(entries))
    summary = predict(folder, tmp_path / "out", tmp_path / "list.json", max_frames=3)
    times = [[x["time"] for x in line["debug_data"]] for line in read_lines(tmp_path / "out" / PREDICTIONS)]
    assert times == [[0, 1], [0, 0.5, 1]] and summary["options"]["fps"] == [1, 2]


def test_failures_are_listed_and_tried_again(folder, expected, tmp_path, capsys, opened):
    data = write_rows(tmp_path / "data.jsonl", [*ROWS[:3], {"video": "0.mp4", "query": "red " * 2999}])
    shutil.copy(folder / "0.mp4", tmp_path)
    (tmp_path / "1.mp4").write_text("no video")

    def run():
        with pytest.raises(SystemExit) as stop:
            paths = map(str, (folder / "model", data, "--out", tmp_path / "out"))
            command.main([*paths, *FLAGS, "--batch-size=3", "--devices=1"])
        return stop.value.code, read_lines(tmp_path / "out" / PREDICTIONS), capsys.readouterr().err

    status, lines, err = run()
    assert status == command.SOME_FAILED and ["error" in line for line in lines] == [False, True, True, True]
    assert all(words in err for words in ("3 of 4 items failed", "1.mp4", "2.mp4", "raise --window"))
    for name in ("1.mp4", "2.mp4"):
        shutil.copy(folder / name, tmp_path)
    opened.clear()
    status, lines, err = run()
    assert status == command.SOME_FAILED and "1 of 4 items failed" in err and len(opened) == 2
    assert_same(lines[:3], expected[:3])


def test_a_run_that_failed_throughout_may_change_its_inputs(folder, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", ROWS[:1])
    assert predict(folder, tmp_path / "out", data)["counts"]["failed"] == 1
    assert predict(folder, tmp_path / "out", data, videos=folder)["counts"]["failed"] == 0


def test_other_inputs_are_refused_by_name(folder, expected, tmp_path):
    write_model(tmp_path / "model", tiny_source().cast("bfloat16"))
    changes = {
        "MODEL: was": {"model": tmp_path / "model"},
        "DATA: was": {"data": write_rows(folder / "fewer.jsonl", ROWS[1:])},
        "videos: was": {"videos": tmp_path},
        "threshold: was 2.5, is 1.0": {"options": {"threshold": 1}},
        'degrade: was null, is "quality"': {"degrade": "quality"},
        "max_reply_tokens: was 4, is 5": {"max_reply_tokens": 5},
    }
    for message, change in changes.items():
        with pytest.raises(UserError, match=f"another out:\n  {message}[^\n]*$"):
            predict(folder, folder / "out", **change)
    assert read_lines(folder / "out" / PREDICTIONS) == expected


def test_a_command_names_other_inputs_by_their_flags(folder, expected, capsys):
    with pytest.raises(SystemExit):
        command.main([f"{folder}/model", f"{folder}/data.jsonl", f"--out={folder}/out", *FLAGS, "--reply-gap=7"])
    assert "another --out:\n  --reply-gap: was" in capsys.readouterr().err


def test_python_takes_a_run_and_keywords(folder, expected, tmp_path):
    out = shutil.copytree(folder / "out", tmp_path / "out")
    model = shutil.copytree(folder / "model", tmp_path / "model")
    (model / "run.json").write_text("{}")
    summary = command.predict(Run(model), folder / "data.jsonl", out, **OPTIONS)
    assert summary["model"] == str(model) and summary["counts"]["resumed"] == len(ROWS)
    for message, bad in {"did you mean window": {"windw": 8}, "^batch_size=0: give 1": {"batch_size": 0}}.items():
        with pytest.raises(UserError, match=message):
            predict(folder, out, **bad)


def test_the_digest_of_the_data_is_that_of_earlier_releases(folder, tmp_path):
    question = {"role": "user", "content": "où?", "time": 1, "timespan": [0.5, 1]}
    reply = {"role": "assistant", "content": "là", "learn": False}
    rows = [
        {"video": "0.mp4", "query": "le carré 红 🎈 'a' \"b\"", "spans": [[0, 1]]},
        {"video": "1.mp4", "messages": [question, reply | {"time": 2, "timespan": [0, 1.5]}]},
        {"video": "1.mp4"},
        {"messages": [{"role": "user", "content": "ça"}, reply, *HISTORY[2:]]},
        {"query": "the shape", "text": "red"},
    ]
    predict(folder, tmp_path / "out", write_rows(tmp_path / "data.jsonl", rows), videos=folder, max_frames=2, fps=1)
    assert json.loads((tmp_path / "out" / "inputs.json").read_text())["DATA"] == "5 items, f4e6cf61505fc3cb"


def test_a_video_that_was_replaced_is_refused_by_name(folder, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", ROWS[:2])
    shutil.copy(folder / "0.mp4", tmp_path)
    (tmp_path / "1.mp4").write_text("no video")
    predict(folder, tmp_path / "out", data)
    (tmp_path / "0.mp4").unlink()
    shutil.copy(folder / "1.mp4", tmp_path)
    assert predict(folder, tmp_path / "out", data)["counts"]["predicted"] == 2
    shutil.copy(folder / "2.mp4", tmp_path / "0.mp4")
    with pytest.raises(UserError, match=r"another out:\n  \S+/0\.mp4: had [\d,]+ bytes, has [\d,]+$"):
        predict(folder, tmp_path / "out", data)


def test_scores_that_are_not_finite_fail_one_item_and_spoil_no_other(folder, expected, tmp_path):
    source = tiny_source()
    embeddings = source.tensors[EMBEDDINGS].read(()).copy()
    embeddings[source.tokenizer.encode("#")] = np.nan
    model = write_model(
        tmp_path / "model", replace(source, tensors=source.tensors | {EMBEDDINGS: LazyTensor.of(embeddings)})
    )
    data = write_rows(tmp_path / "data.jsonl", [{"video": "0.mp4", "query": "#" * 30}, *ROWS[:8]])
    summary = predict(folder, tmp_path / "out", data, model, videos=folder)
    failed, *others = read_lines(tmp_path / "out" / PREDICTIONS)
    assert "at 0.0 s are not finite" in failed["error"] and summary["counts"]["failed"] == 1
    assert_same(others, expected[:8])
    with pytest.raises(UserError, match="not finite"):
        watch(model, folder / "0.mp4", "red", "#", settings=WatchSettings(**OPTIONS))


def test_narration_is_asked_for_as_the_model_learned(folder, tmp_path):
    source = tiny_source()
    model = write_model(
        tmp_path / "model", replace(source, usage=source.usage.model_copy(update={"instruction": "Go."}))
    )
    predict(folder, tmp_path / "out", write_rows(tmp_path / "data.jsonl", [{"video": "1.mp4"}]), model, videos=folder)
    assert [line["prompt"][0]["content"] for line in read_lines(tmp_path / "out" / PREDICTIONS)] == ["Go."]


def test_a_folder_that_is_not_free_is_left_alone(folder, tmp_path):
    with Lease(tmp_path), pytest.raises(UserError, match=r"in use by process .* another out"):
        predict(folder, tmp_path)
    (tmp_path / PREDICTIONS).write_text("theirs")
    with pytest.raises(UserError, match=r"has no inputs\.json"):
        predict(folder, tmp_path)
    with pytest.raises(UserError, match="is a file"):
        predict(folder, tmp_path / PREDICTIONS)
    assert (tmp_path / PREDICTIONS).read_text() == "theirs"


def test_an_error_on_one_device_stops_the_run_and_it_resumes(folder, expected, tmp_path, monkeypatch):
    read = predicting.read_frames

    def read_all_but_one(path, *arguments, **keywords):
        if path.endswith("2.mp4"):
            raise RuntimeError("out of memory")
        return read(path, *arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="out of memory"):
        patch.setattr(predicting, "read_frames", read_all_but_one)
        predict(folder, tmp_path, batch_size=2, devices=2)
    assert not (tmp_path / PREDICTIONS).exists()
    predict(folder, tmp_path)
    assert_same(read_lines(tmp_path / PREDICTIONS), expected)


def test_a_killed_run_resumes_on_two_hosts(folder, expected, tmp_path):
    def launch(program, *more):
        arguments = [folder / "model", folder / "data.jsonl", "--out", tmp_path, *FLAGS, *more]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
        return subprocess.Popen([sys.executable, *program, *arguments], env=environment)

    assert finish(launch(["-c", KILLED], "--batch-size=3")) == [-signal.SIGKILL]
    (journal,) = (tmp_path / UNFINISHED).glob("*.jsonl")
    journal.write_bytes(journal.read_bytes()[:-20])
    cluster = [f"--cluster.coordinator=127.0.0.1:{free_port()}", "--cluster.processes=2"]
    hosts = [
        launch(["-m", "jaxstream.predict"], "--batch-size=2", *cluster, f"--cluster.process_id={number}")
        for number in (0, 1)
    ]
    assert finish(*hosts) == [0, 0]
    summary = json.loads((tmp_path / SUMMARY).read_text())
    assert summary["counts"]["resumed"] == 4 and summary["hosts"] == [{"devices": 1, "batch_size": 2}] * 2
    assert_same(read_lines(tmp_path / PREDICTIONS), expected)


def test_help_shows_no_default_where_the_model_gives_one(capsys):
    with pytest.raises(SystemExit):
        command.main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert text.isprintable() and "the system text --memory" in text and "--cluster.process_id N" in text


def test_help_loads_no_jax():
    code = "import sys, jaxstream.predict; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
