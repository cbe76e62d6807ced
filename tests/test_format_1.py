"""What release 0.1.0 stored, written by that release's own code from the repository's history."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jaxstream
from jaxstream.config import Usage
from jaxstream.convert import convert
from jaxstream.data.video.write import write_video
from jaxstream.errors import UserError
from jaxstream.evaluate import evaluate
from jaxstream.files import write_json
from jaxstream.inference.settings import WatchSettings
from jaxstream.predict import predict
from jaxstream.train import train
from jaxstream.weights import checkpoints, upgrade
from jaxstream.weights.load import open_model
from tests.annotations import lines
from tests.small_runs import curve, history, last_arrays, released_code
from tests.test_damage import cut_off, largest
from tests.test_predict import assert_same, read_lines
from tests.test_session import tiny_source

WRITER = """
import itertools, shutil, signal, sys
from contextlib import suppress
from unittest import mock
from jaxstream.convert import convert
from jaxstream.evaluate import evaluate
from jaxstream.inference.settings import WatchSettings
from jaxstream.predict import predict
from jaxstream.train import train
from jaxstream.errors import UserError
from jaxstream.inference.journal import Journal
from jaxstream.training.batches import BatchSource
from jaxstream.watch import watch

def stop_at_four(source, step, training=BatchSource.training):
    if step == 4:
        signal.raise_signal(signal.SIGTERM)
    return training(source, step)

def stop_after_one(journal, name, lines, record=Journal.record):
    record(journal, name, itertools.islice(lines, 1))
    raise KeyboardInterrupt

with mock.patch.object(BatchSource, "training", stop_at_four), suppress(UserError):
    train(*sys.argv[1:])
train(*sys.argv[1:], "run_dir=run")
for kind in ("jaxstream", "hf", "peft"):
    convert("run", kind, to=kind)
train(*sys.argv[1:], "model.base=hf", "data=mixed.json", "run_dir=continued")
predict("run", "test.jsonl", "out", settings=WatchSettings(replies=False))
with mock.patch.object(Journal, "record", stop_after_one), suppress(KeyboardInterrupt):
    predict("run", "test.jsonl", "unfinished", settings=WatchSettings(replies=False), batch_size=1)
for model in ("run", "jaxstream", "hf", "peft"):
    settings = WatchSettings(window=64, threshold=0, max_reply_tokens=3)
    watch(model, "long.mp4", "thing", settings=settings, out=f"{model}.jsonl")
for model in ("run", "jaxstream"):
    shutil.copytree(model, f"calibrated-{model}")
    evaluate("plain", "out", "test.jsonl", save=f"calibrated-{model}", alpha=3)
"""
RECORDER = r"""
PATH=/nonexistent
python() { printf '%s\0' "$@"; echo; }
jaxstream() { python -m "jaxstream.$1" "${@:2}"; }
srun() { "$@"; }
"""
"""With this first, a shell only prints the arguments of our commands, and finds no other program."""
SILENT = WatchSettings(replies=False)


@pytest.fixture(scope="module")
def settings(small):
    return [*small, "checkpoint.every_steps=2"]


@pytest.fixture(scope="module")
def stored(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    environment = released_code(folder / "code")
    for name, seconds in {"short": 3, "brief": 2, "long": 20}.items():
        write_video(folder / f"{name}.mp4", np.random.default_rng(0).integers(0, 256, (seconds, 24, 32, 3), "u1"), 1)
    rows = ({"video": f"{name}.mp4", "query": "thing", "spans": [[0, 1]]} for name in ("short", "brief", "long"))
    (folder / "test.jsonl").write_text(lines(*rows))
    # One data set has a stream turn for each frame, and the other has more frames and shares one.
    row = "long,thing," + json.dumps(json.dumps([0.5] * 20)) + ",,train"
    (folder / "scores.csv").write_text(f"youtube_id,query,scores,quality_dropout,training_split\n{row}\n")
    entries = [{"dataset_cls": "HIHD", "anno_file": str(folder / "scores.csv"), "frame_fps": 1, "max_num_frames": 4}]
    entries.append({"dataset_cls": "plain", "anno_file": str(folder / "test.jsonl"), "frame_fps": 1})
    (folder / "mixed.json").write_text(json.dumps(entries))
    done = subprocess.run([sys.executable, "-c", WRITER, *settings], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads((folder / "run" / "model.json").read_text())["format"] == 1
    return folder


@pytest.fixture(scope="module")
def today(settings, tmp_path_factory):
    return train(*settings, f"run_dir={tmp_path_factory.mktemp('today') / 'run'}").folder


@pytest.mark.parametrize("name", ["run", "jaxstream", "hf", "peft"])
def test_a_model_gets_a_window_that_it_was_trained_for_and_relevance_as_its_score(stored, today, name):
    usage, exact = open_model(stored / name).usage, open_model(today).usage
    assert exact.window / 2 <= usage.window <= exact.window
    assert usage.model_dump(exclude={"window", "silent_window"}) == exact.model_dump(
        exclude={"window", "silent_window"}
    )


@pytest.mark.parametrize("name", ["run", "jaxstream", "hf", "peft"])
def test_a_model_scores_and_replies_as_it_did(stored, name):
    result = jaxstream.load(stored / name, window=64, threshold=0, max_reply_tokens=3).watch(
        stored / "long.mp4", "thing"
    )
    before = read_lines(stored / f"{name}.jsonl")
    for head in ("informative", "relevance", "uncertainty"):
        np.testing.assert_allclose(result.scores[head], [line[head] for line in before], atol=1e-4)
    assert [reply.text for reply in result.replies] == [line["reply"] for line in before if "reply" in line] != []


def test_the_same_command_finds_the_run_that_a_signal_stopped_and_finishes_it(stored, settings, tmp_path, monkeypatch):
    (run_dir,) = shutil.copytree(stored / "runs", tmp_path / "runs").iterdir()
    assert checkpoints.steps(run_dir)[-1] == 3
    monkeypatch.chdir(tmp_path)
    assert train(*settings).folder.resolve() == run_dir
    assert history(run_dir) == [pytest.approx(entry, rel=1e-3) for entry in history(stored / "run")]
    assert [step for step, _ in curve(run_dir, "train/loss")] == [1, 2, 3, 4, 5, 6]


def test_an_unfinished_prediction_keeps_its_finished_item(stored, tmp_path):
    model, data, out = stored / "run", stored / "test.jsonl", shutil.copytree(stored / "unfinished", tmp_path / "out")
    counts = predict(model, data, out, settings=SILENT)["counts"]
    assert (counts["resumed"], counts["predicted"]) == (1, 3)
    assert evaluate("plain", out, data).figures["relevance_ap"].items == 3


def released_examples(stored, language):
    pages = [stored / "code" / "README.md", *sorted((stored / "code" / "docs").rglob("*.md"))]
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def test_every_command_in_its_docs_is_still_understood(stored, tmp_path, monkeypatch):
    """Most of them need data or cards that are not here, so each stops once its options and settings are checked."""
    blocks = [re.sub(r".*(\[RECIPE|BENCHMARK).*", "", block) for block in released_examples(stored, "sh")]  # synopses
    script = "\n".join([RECORDER, *blocks])
    recorded = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout
    commands = [line.split("\0")[1:-1] for line in recorded.splitlines() if line.startswith("-m\0jaxstream.")]
    assert len(commands) > 50
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", mock.Mock())  # `serve` would take SIGTERM over.
    Path("lights.yaml").write_text(next(x for x in released_examples(stored, "yaml") if "# lights.yaml" in x))
    for path, *arguments in commands:
        module, name = importlib.import_module(path), path.removeprefix("jaxstream.")
        with mock.patch.object(module, name) as function, pytest.raises(SystemExit) as stop:
            function.return_value = {"predict": {"failures": []}, "evaluate": mock.MagicMock()}.get(name)
            module.main([*arguments, "--settings"] if name == "train" else arguments)
        assert not stop.value.code and function.called == (name != "train"), (name, arguments)


def test_the_python_in_its_docs_still_runs(stored, tmp_path, monkeypatch, capsys):
    videos = shutil.copytree(stored / "run", tmp_path / "runs" / "default") / "demo" / "videos"
    videos.mkdir(parents=True)
    shutil.copy(stored / "short.mp4", videos / "validation-000.mp4")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(released_examples(stored, "python")), {})
    printed = capsys.readouterr().out
    assert len(re.findall(r"^\d\.0 \d\.\d+ ", printed, re.MULTILINE)) == 3 and printed.count("'relevance':") == 6


def test_a_stopped_run_resumes_past_a_cut_checkpoint_and_leaves_its_calibration_behind(stored, settings, tmp_path):
    run_dir = shutil.copytree(stored / "calibrated-run", tmp_path / "run")
    assert open_model(run_dir).usage.alpha == 3
    for path in (checkpoints.folder_of(run_dir, 6) / checkpoints.ARRAYS).glob("ocdbt.*/d/*"):
        cut_off(path)
    with pytest.raises(UserError, match="step-000006 is damaged"):
        open_model(run_dir)
    train(*settings, f"run_dir={run_dir}")
    assert history(run_dir) == [pytest.approx(entry, rel=1e-3) for entry in history(stored / "run")]
    assert last_arrays(run_dir).keys() == last_arrays(stored / "run").keys()
    assert (open_model(run_dir).usage.alpha, open_model(run_dir, "4").usage.alpha) == (0, 3)
    train(*settings, f"run_dir={run_dir}")  # now by the fingerprint of format 2


def test_a_run_begun_from_an_export_resumes_with_the_layouts_that_it_had(stored, settings, tmp_path):
    run_dir = shutil.copytree(stored / "continued", tmp_path / "run")
    shutil.rmtree(checkpoints.folder_of(run_dir, 6))
    train(*settings, f"model.base={stored / 'hf'}", f"data={stored / 'mixed.json'}", f"run_dir={run_dir}")
    assert history(run_dir, "tokens") == history(stored / "continued", "tokens")


@pytest.mark.parametrize("is_export", [False, True])
def test_the_window_is_that_of_the_head_with_the_shorter_examples(tmp_path, is_export):
    """Three quarters of the examples have 24 frames and the others 120, and GRPO plays each 16 times."""
    random, spec = np.random.default_rng(0), tiny_source().spec
    usage = Usage(heads=("informative", "relevance"))
    if not is_export:
        probes = {"a": {"a.mp4": [12, 1, 8, 8, 9]}, "b": {"b.mp4": [60, 1, 8, 8, 9], "c.mp4": "absent"}}
        write_json(tmp_path / upgrade.PROBES, {"train": probes})
    frames = np.where(random.random((300, 8)) < 0.75, 24 - random.integers(0, 2, (300, 8)), 120).sum(axis=1).tolist()
    for log in ([{"frames": n} for n in frames], [{"frames": 16 * n, "reward": 0} for n in frames]):
        write_json(tmp_path / upgrade.STATE, {"train_batch_size": 8, "log_history": log})
        assert upgrade.trained_usage(usage, spec, tmp_path).window == 24 * spec.geometry.tokens
    cut_off(tmp_path / upgrade.STATE)
    assert upgrade.trained_usage(usage, spec, tmp_path).window == 16 * spec.geometry.tokens


def test_a_conversions_edits_are_kept_and_its_damage_is_not_passed_on(stored, tmp_path):
    model = shutil.copytree(stored / "hf", tmp_path / "model")
    shard = largest(model)
    shard.write_bytes(shard.read_bytes()[:-64] + b"\xff" * 64)
    with pytest.raises(UserError, match="holds values that are not finite"):
        convert(model, tmp_path / "out")
    (model / "config.json").write_text(edited := (model / "config.json").read_text().replace("{", '{"mine": 1,', 1))
    convert(stored / "run", model, to="hf", overwrite=True)
    assert (model / "replaced" / "config.json").read_text() == edited


def test_a_calibration_older_than_its_checkpoint_is_not_used(stored, tmp_path):
    run_dir = shutil.copytree(stored / "calibrated-run", tmp_path / "run")
    before = (checkpoints.folder_of(run_dir, 4) / checkpoints.MARKER).stat().st_mtime - 60
    os.utime(run_dir / "calibration.json", (before, before))
    assert open_model(run_dir).usage.alpha == 0


def test_weights_that_are_not_finite_are_not_exported(stored, tmp_path):
    run_dir = shutil.copytree(stored / "run", tmp_path / "run")
    weight = last_arrays(run_dir)["trained/lm_head.weight"].tobytes()[:64]
    for path in (checkpoints.folder_of(run_dir, 6) / checkpoints.ARRAYS).glob("ocdbt.*/d/*"):
        path.write_bytes(path.read_bytes().replace(weight, b"\xff" * 64))
    with pytest.raises(UserError, match=r"lm_head\.weight holds values that are not finite"):
        convert(run_dir, tmp_path / "out", to="peft")


def test_a_calibration_is_bound_to_its_weights_before_they_are_overwritten(stored, tmp_path):
    model = shutil.copytree(stored / "calibrated-jaxstream", tmp_path / "model")
    for checkpoint, alpha in (("4", 0), ("6", 3)):
        convert(stored / "run", model, checkpoint=checkpoint, overwrite=True)
        assert open_model(model).usage.alpha == alpha


def test_predictions_are_scored_and_resume_with_only_their_wrong_items_done_again(stored, tmp_path):
    model, data, out = stored / "run", stored / "test.jsonl", shutil.copytree(stored / "out", tmp_path / "out")
    figures = evaluate("plain", out, data, save=shutil.copytree(model, tmp_path / "run"), smoothing=0).figures
    assert figures["relevance_ap"].items == 3
    with pytest.raises(UserError, match="MODEL: was"):
        predict(model, data, out, settings=WatchSettings(replies=False, checkpoint="4"))
    assert predict(model, data, out, settings=SILENT)["counts"]["resumed"] == 2
    predict(model, data, tmp_path / "fresh", settings=SILENT)
    assert_same(*(read_lines(place / "generated_predictions.jsonl") for place in (out, tmp_path / "fresh")))
