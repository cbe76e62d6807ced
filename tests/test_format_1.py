"""What release 0.1.0 stored, written by that release's own code from the repository's history."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from jaxstream.convert import convert
from jaxstream.data.writing import write_video
from jaxstream.errors import UserError
from jaxstream.evaluate import evaluate
from jaxstream.inference.settings import WatchSettings
from jaxstream.predict import predict
from jaxstream.train import train
from jaxstream.weights import checkpoints
from jaxstream.weights.opening import open_model
from tests.annotations import lines
from tests.small_runs import history, last_arrays
from tests.test_damage import cut_off, largest
from tests.test_predict import assert_same, read_lines

RELEASE = "841f816"
WRITER = """
import shutil, sys
from jaxstream.convert import convert
from jaxstream.evaluate import evaluate
from jaxstream.inference.settings import WatchSettings
from jaxstream.predict import predict
from jaxstream.train import train

train(*sys.argv[1:], "run_dir=run")
for kind in ("jaxstream", "hf", "peft"):
    convert("run", kind, to=kind)
predict("run", "test.jsonl", "out", settings=WatchSettings(replies=False))
for model in ("run", "jaxstream"):
    shutil.copytree(model, f"calibrated-{model}")
    evaluate("plain", "out", "test.jsonl", save=f"calibrated-{model}", alpha=3)
"""
SILENT = WatchSettings(replies=False)


@pytest.fixture(scope="module")
def settings(small):
    return [*small, "checkpoint.every_steps=2"]


@pytest.fixture(scope="module")
def stored(settings, tmp_path_factory):
    folder, repository = tmp_path_factory.mktemp("released"), Path(__file__).parents[1]
    command = ["git", "-C", repository, "archive", RELEASE, "jaxstream", "configs"]
    if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip(f"this checkout has no history with commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "code", filter="data")
    for name, seconds in {"short": 3, "brief": 2, "long": 20}.items():
        write_video(folder / f"{name}.mp4", np.random.default_rng(0).integers(0, 256, (seconds, 24, 32, 3), "u1"), 1)
    rows = ({"video": f"{name}.mp4", "query": "thing", "spans": [[0, 1]]} for name in ("short", "brief", "long"))
    (folder / "test.jsonl").write_text(lines(*rows))
    environment = os.environ | {"PYTHONPATH": str(folder / "code"), "JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run([sys.executable, "-c", WRITER, *settings], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads((folder / "run" / "model.json").read_text())["format"] == 1
    return folder


@pytest.fixture(scope="module")
def today(settings, tmp_path_factory):
    return train(*settings, f"run_dir={tmp_path_factory.mktemp('today') / 'run'}")


@pytest.mark.parametrize("name", ["run", "jaxstream", "hf", "peft"])
def test_a_model_gets_a_window_that_it_was_trained_for_and_relevance_as_its_score(stored, today, name):
    usage, exact = open_model(stored / name).usage, open_model(today).usage
    assert exact.window / 2 <= usage.window <= exact.window
    assert usage.model_dump(exclude={"window", "silent_window"}) == exact.model_dump(
        exclude={"window", "silent_window"}
    )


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
    cut_off(largest(checkpoints.folder_of(run_dir, 4), checkpoints.MARKER))
    with pytest.raises(UserError, match=r"checkpoint\.json"):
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
