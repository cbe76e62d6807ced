"""Whole runs in this process, on eight virtual devices."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
import yaml

from jaxstream.data import loader
from jaxstream.errors import UserError
from jaxstream.train import Run, train
from jaxstream.training import dry_run, logging, supervised
from jaxstream.training.job import prepare
from jaxstream.training.step import Stepper
from jaxstream.weights import checkpoints
from jaxstream.weights.load import open_model
from tests import small_runs
from tests.small_runs import curve, history

VALIDATED = ["validation.share=0.2", "validation.every_steps=2", "checkpoint.every_steps=1", "validation.pictures=2"]


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    return train(*small, *VALIDATED, "profile_steps=[2,3]", f"run_dir={tmp_path_factory.mktemp('run')}").folder


def test_the_run_folder_describes_the_run(finished):
    state = json.loads((finished / "trainer_state.json").read_text())
    assert (state["global_step"], state["max_steps"], state["epoch"]) == (6, 6, 2)
    assert {"step", "loss", "grad_norm", "learning_rate", "epoch"} <= set(state["log_history"][0])
    rates = [1e-2 * (1 + math.cos(math.pi * done / 5)) / 2 for done in range(6)]
    assert [rate for _, rate in history(finished, "learning_rate")] == pytest.approx(rates)
    assert [step for step, _ in history(finished, "eval_loss")] == [2, 4, 6]
    assert yaml.safe_load((finished / "config.yaml").read_text())["model"]["lora"]["rank"] == 8
    usage = json.loads((finished / "model.json").read_text())["usage"]
    assert (usage["fps"], usage["layout"], usage["system"]) == (1, "shared", small_runs.SYSTEM)
    assert usage["instruction"] == "Narrate."
    assert usage["heads"] == ["informative", "relevance", "uncertainty"]
    (profile,) = (finished / "tensorboard").rglob("*.xplane.pb")
    lines = (line for plane in jax.profiler.ProfileData.from_file(str(profile)).planes for line in plane.lines)
    assert [dict(x.stats)["step_num"] for line in lines for x in line.events if x.name == "train"] == [2, 3]


def test_tensorboard_holds_terms_speed_validation_and_pictures(finished):
    values = [value for _, value in small_runs.events(finished)]
    tags = {value.tag for value in values}
    assert {"config", "_hparams_/session_start_info", "train/grad_norm", "train/learning_rate"} <= tags
    assert {
        f"speed/{name}" for name in ("frames_per_second", "tokens_per_second", "utilisation", "data_wait_seconds")
    } <= tags
    assert {"train_grounding/loss_relevance", "train_captions/loss_text", "validation/relevance_ap"} <= tags
    assert "train_grounding/loss_text" not in tags
    assert sum(part.startswith(b"\x89PNG") for value in values for part in value.tensor.string_val) == 3 * 2
    terms = [np.array(curve(finished, tag))[:, 1] for tag in tags if tag.startswith("train/loss_")]
    assert len(terms) == 5
    np.testing.assert_allclose(sum(terms), [loss for _, loss in history(finished)], rtol=1e-5)


def test_checkpoints_are_the_last_and_the_best_and_hold_no_frozen_weight(finished):
    best = min(history(finished, "eval_loss"), key=lambda entry: entry[1])[0]
    assert {folder.name for folder in (finished / "checkpoints").iterdir()} == {f"step-{n:06d}" for n in (best, 5, 6)}
    names = [name.partition("/")[2] for name in small_runs.last_arrays(finished)]
    assert all(".lora_" in name or name.startswith(("projector.", "heads.", "lm_head.")) for name in names)


def test_best_is_low_for_losses_and_high_for_the_rest():
    saved = [
        checkpoints.Progress(step=n, validation={"loss": x, "a/loss_text": x, "relevance_ap": x})
        for n, x in enumerate((2, 1, 3))
    ]
    assert [checkpoints.best(saved, name).step for name in ("loss", "a/loss_text", "relevance_ap")] == [1, 1, 2]


def test_a_finished_run_is_left_alone_and_a_changed_one_is_refused(small, finished, tmp_path):
    again = [*small, *VALIDATED, f"run_dir={finished}"]
    before = (finished / "trainer_state.json").read_bytes()
    train(*again, "loader.workers=2", "mesh.fsdp=2", "checkpoint.keep=1")
    with pytest.raises(UserError, match=r"seed was 0, and is now 1\n.*learning_rate was 0.01, and is now 0.5"):
        train(*again, "seed=1", "optimizer.learning_rate=0.5")

    moved = small_runs.write_inputs(tmp_path)
    train(*moved, *VALIDATED, f"run_dir={finished}")
    path = tmp_path / "grounding.json"
    path.write_text(path.read_text().replace("thing", "other"))
    with pytest.raises(UserError, match="the examples of grounding are not the same"):
        train(*moved, *VALIDATED, f"run_dir={finished}")
    assert (finished / "trainer_state.json").read_bytes() == before
    train(*again)  # and its record names the first base again


def test_a_folder_of_other_work_is_not_overwritten(small, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="not a jaxstream run"):
        train(*small, f"run_dir={tmp_path}")
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_the_cache_changes_no_bit_and_spares_all_decoding(small, finished, tmp_path, monkeypatch, capsys):
    cached = [*small, *VALIDATED, f"cache.dir={tmp_path / 'cache'}", "cache.gigabytes=1"]
    small_runs.assert_same_arrays(finished, train(*cached, f"run_dir={tmp_path / 'filling'}").folder)
    assert f"Feature cache: {tmp_path / 'cache'}" in capsys.readouterr().err
    monkeypatch.delattr(loader, "read_clip")
    small_runs.assert_same_arrays(finished, train(*cached, f"run_dir={tmp_path / 'full'}").folder)


def remove_videos_once_running(monkeypatch, paths):
    start = supervised.SupervisedObjective.start

    def remove_and_start(*arguments):
        for path in paths:
            path.unlink()
        start(*arguments)

    monkeypatch.setattr(loader, "_RETRY_SECONDS", ())
    monkeypatch.setattr(supervised.SupervisedObjective, "start", remove_and_start)


def test_a_video_that_fails_in_mid_run_is_listed_and_too_many_stop_the_run(tmp_path, monkeypatch):
    settings = [*small_runs.write_inputs(tmp_path), "steps=8"]
    video = tmp_path / "videos" / "4.mp4"
    shutil.copy(video, tmp_path / "kept.mp4")
    remove_videos_once_running(monkeypatch, [video])
    run_dir = train(*settings, "loader.max_failed_share=0.2", f"run_dir={tmp_path / 'tolerant'}").folder
    listed = [json.loads(line) for line in (run_dir / "failed-examples-0.jsonl").read_text().splitlines()]
    assert len(listed) == history(run_dir, "failed_examples")[-1][1] > 1
    assert all("4.mp4" in entry["cause"] for entry in listed)
    assert np.isfinite(history(run_dir)).all()

    shutil.copy(tmp_path / "kept.mp4", video)
    with pytest.raises(UserError, match=r"examples have failed, past loader\.max_failed_share"):
        train(*settings, f"run_dir={tmp_path / 'strict'}")


def test_an_outage_stops_the_run_and_is_never_logged_as_loss_0(tmp_path, monkeypatch):
    settings = small_runs.write_inputs(tmp_path)
    remove_videos_once_running(monkeypatch, list((tmp_path / "videos").iterdir()))
    with pytest.raises(UserError, match="check the disk"):
        train(*settings, "steps=8", "loader.max_failed_share=1", f"run_dir={tmp_path / 'run'}")
    assert history(tmp_path / "run")[-3:] == [(step, None) for step, _ in history(tmp_path / "run")[-3:]]


def test_a_read_that_fails_once_is_tried_again(small, monkeypatch):
    job = prepare(small_runs.config(small), small_runs.config(small).run_dir)
    read_clip, failures = loader.read_clip, [OSError(5, "Input/output error")]

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return read_clip(*arguments)

    monkeypatch.setattr(loader, "read_clip", flaky)
    row = loader.ClipReader([example.clip for example in job.examples], job.source.spec.geometry, np.dtype("u4"), None)(
        1
    )
    assert not failures and row.error is None and len(row.frames) == 4


def test_steps_that_are_not_finite_are_named_and_then_stop_the_run(small, tmp_path, capsys):
    (tmp_path / "terms.py").write_text(
        "def poison(example, _):\n    return 0.0 / (example.labelled['relevance'].sum() != 6)\n"
    )
    poisoned = [*small, f"loss.functions.poison={tmp_path / 'terms.py'}:poison", "examples_per_step=32"]
    with pytest.raises(UserError, match="3 steps in a row were not finite"):
        train(*poisoned, "checkpoint.every_steps=2", f"run_dir={tmp_path / 'run'}")
    named = next(line for line in capsys.readouterr().err.splitlines() if "Step 1 is not finite" in line)
    assert "grounding" in named and "captions" not in named
    assert history(tmp_path / "run", "bad_steps") == [(1, 1), (2, 2), (3, 3)]
    assert not any(x.any() for name, x in small_runs.last_arrays(tmp_path / "run").items() if "lora_B" in name)


def test_a_head_without_labels_counts_as_untrained(small):
    entries = json.loads(small_runs.config(small).data.read_text())
    for chosen, heads in ((0, {"relevance", "uncertainty"}), (1, {"informative"})):
        config = small_runs.config(small, f"data={json.dumps([entries[chosen]])}")
        assert supervised.SupervisedObjective(prepare(config, config.run_dir)).trained_heads == heads


def test_a_dry_run_reports_and_writes_nothing(small, tmp_path):
    report = dry_run.dry_run(small_runs.config(small, f"run_dir={tmp_path / 'run'}"))
    for part in ("grounding: 12 examples, 44 frames", "6 steps of 8 examples", "Trained values: ", "mesh.data=8"):
        assert part in report
    assert f"<|im_start|>system\n{small_runs.SYSTEM}<|im_end|>" in report and "Memory for each device" in report
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["mesh.tensor=4"], r"mesh.tensor=4 does not divide the model's 2 KV heads(.|\n)*mesh.data=8 mesh.fsdp=1"),
        (
            ["mesh.data=8", "examples_per_step=4"],
            r"takes 8 examples at once(.|\n)*mesh.data=4 mesh.fsdp=1 mesh.tensor=2",
        ),
        (["examples_per_step=2"], r"a step has 2(.|\n)*examples_per_step=8 mesh.data=8"),
        (["mesh.data=3"], "must be 8, the number of devices"),
        (["checkpoint.best=relevance_pa", "validation.share=0.2"], "did you mean relevance_ap"),
        (["checkpoint.best=caption/loss", "validation.share=0.2"], "did you mean captions/loss"),
        (["loss.weights.txt=1"], "did you mean text"),
        (["model.heads.relevance=null"], "needs the relevance head"),
        (["model.base=/no/such/folder"], "neither a folder nor a hub id"),
        (["cluster.processes=2"], "cluster.coordinator"),
    ],
)
def test_a_run_that_cannot_work_says_why(small, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train(*small, *settings, f"run_dir={tmp_path / 'run'}")


def test_a_refused_run_leaves_no_folder(tmp_path):
    with pytest.raises(UserError, match="No such file"):
        train(f"data={tmp_path / 'absent.csv'}", f"run_dir={tmp_path / 'run'}")
    assert list(tmp_path.iterdir()) == []


def test_a_run_whose_base_is_gone_says_so(finished, tmp_path):
    run_dir = shutil.copytree(finished, tmp_path / "run")
    record = json.loads((run_dir / "model.json").read_text())
    (run_dir / "model.json").write_text(json.dumps(record | {"base": str(tmp_path / "gone")}))
    with pytest.raises(UserError, match=r"gone, which is gone; put that back, or .*model\.json"):
        open_model(run_dir)


@pytest.mark.parametrize("call", ["accumulate", "update"])
def test_an_implicit_transfer_in_the_step_fails_the_run(small, tmp_path, monkeypatch, call):
    batch = supervised.SupervisedObjective.batch

    def batch_with_a_host_array(*arguments):
        made = batch(*arguments)
        return made._replace(arrays=made.arrays | {"weight": np.asarray(made.arrays["weight"])})

    if call == "accumulate":
        monkeypatch.setattr(supervised.SupervisedObjective, "batch", batch_with_a_host_array)
    else:
        monkeypatch.setattr(Stepper, "put_scalar", lambda _, value: np.float32(value))
    with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed host-to-device transfer"):
        train(*small, run_dir=tmp_path)


def test_a_run_shows_its_history_and_validation(finished, tmp_path):
    run = Run(str(finished))
    assert run == Run(finished) and os.fspath(run) == f"{run}" == str(finished)
    assert [(entry["step"], entry["loss"]) for entry in run.history] == history(finished)
    assert [(entry["step"], entry["loss"]) for entry in run.validations] == history(finished, "eval_loss")
    assert run.validation["loss"] == history(finished, "eval_loss")[-1][1] and "step" not in run.validation
    assert re.fullmatch(f"<Run {finished}: step 6, loss .*eval_relevance_ap .*>", repr(run))
    with pytest.raises(UserError, match="not a run folder"):
        Run(tmp_path)


def test_a_stored_run_is_read_without_jax_and_its_html_is_escaped(tmp_path):
    folder = tmp_path / "<b>&"
    folder.mkdir()
    (folder / "run.json").write_text("{}")
    assert (Run(folder).history, Run(folder).validation) == ([], {}) and "step 0" in repr(Run(folder))
    log = [{"step": 1, "loss": None}, {"step": 1, "eval_<i>": 2}]
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": log}))
    assert math.isnan(Run(folder).history[0]["loss"])
    code = "import sys; from jaxstream.train import Run; print(Run(sys.argv[1])._repr_html_(), 'jax' in sys.modules)"
    shown = subprocess.check_output([sys.executable, "-c", code, folder], text=True)
    assert "&lt;b&gt;&amp;" in shown and "eval_&lt;i&gt;" in shown and shown.endswith(" False\n")


def test_the_manuals_sweep_runs_and_leaks_nothing(small, tmp_path, monkeypatch, capsys):
    """Only the recipe is swapped, for one that needs no download."""
    manual = (Path(__file__).parents[1] / "docs" / "training.md").read_text()
    block = re.search(r"### A sweep\n.*?```python\n(.*?)```", manual, re.DOTALL)[1]
    assert len(block.splitlines()) < 10
    config = small_runs.config(small, "validation.share=0.2", "validation.pictures=0")
    (tmp_path / "small.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json", exclude={"run_dir"})))
    rows = (f"{config.data.with_name('videos')}/{number}.mp4,thing {number},0,1\n" for number in range(1, 12, 3))
    (tmp_path / "clips.csv").write_text("video,query,start,end\n" + "".join(rows))
    monkeypatch.setattr("jaxstream.recipes.FOLDER", tmp_path)
    monkeypatch.chdir(tmp_path)
    held = []

    def counting(*arguments, **settings):
        run = train(*arguments, **settings)
        process, handler = psutil.Process(), signal.getsignal(signal.SIGTERM)
        held.append((len(jax.live_arrays()), threading.active_count(), process.num_fds(), handler))
        return run

    monkeypatch.setattr("jaxstream.train.train", counting)
    exec(block, {"__name__": "__main__"})
    names = sorted(folder.name for folder in Path("runs").iterdir())
    assert names == [f"small-data=clips.csv-learning_rate={rate}-steps=200" for rate in (0.0001, 0.0003, 0.001)]
    assert len(set(capsys.readouterr().out.splitlines())) == 3
    assert held[2] == held[0]


def test_a_session_with_no_script_trains_with_workers_and_continues_its_run(small, tmp_path):
    code = f"""
from jaxstream.train import train
first = train(*{small}, steps=1, loader=dict(workers=1), run_dir="first")
print(train(*{small}, steps=2, loader=dict(workers=1), model=dict(adapter=first), run_dir="second").history[-1]["step"])
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True) == "2\n"
    assert json.loads((tmp_path / "second" / "model.json").read_text())["adapter"] == str(tmp_path / "first")


def test_a_run_that_starts_over_shows_only_its_new_hyperparameters(small, tmp_path):
    for rate in (0.125, 0.5):
        config = small_runs.config(small, f"optimizer.learning_rate={rate}")
        logging.TensorBoardWriter(tmp_path / logging.TENSORBOARD, 0, config).close()
    (file,) = (tmp_path / logging.TENSORBOARD).iterdir()
    assert b"learning_rate: 0.5" in file.read_bytes() and b"learning_rate: 0.125" not in file.read_bytes()
