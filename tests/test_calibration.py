"""Settings, predictions and models that must stay with each other: `predict`, `evaluate` and `watch` together."""

import json
import shutil
from pathlib import Path

import pytest

from jaxstream.convert import convert
from jaxstream.errors import UserError
from jaxstream.evaluate import evaluate
from jaxstream.inference.settings import WatchSettings
from jaxstream.predict import predict
from jaxstream.train import train
from jaxstream.weights import checkpoints
from jaxstream.weights.load import open_model
from tests.annotations import lines


def sheet(path, videos, queries=("thing", "what")):
    pairs = [(video, query) for video in videos for query in queries]
    rows = [
        {"id": id, "video": str(video), "query": query, "spans": [[id % 3, id % 3 + 1 + id / 100]]}
        for id, (video, query) in enumerate(pairs)
    ]
    path.write_text(lines(*rows))
    return path


def predicted(model, data, out, **settings):
    predict(model, data, out, settings=WatchSettings(replies=False, **settings), devices=1, batch_size=2)
    return out


@pytest.fixture(scope="module")
def folder(small, tmp_path_factory):
    """A run, sheets of two sets of videos that it was not trained on, and its predictions for the first."""
    folder, videos = tmp_path_factory.mktemp("calibration"), Path(small[1].removeprefix("data=")).with_name("videos")
    train(*small, "checkpoint.every_steps=2", f"run_dir={folder / 'run'}")
    for name, numbers in {"a": (1, 2, 4), "b": (5, 7, 8)}.items():
        sheet(folder / f"{name}.jsonl", [shutil.copy(videos / f"{n}.mp4", folder / f"new-{n}.mp4") for n in numbers])
    sheet(folder / "trained.jsonl", [videos / "1.mp4", videos / "2.mp4", folder / "new-5.mp4"])
    predicted(folder / "run", folder / "a.jsonl", folder / "out")
    return folder


@pytest.fixture
def calibrated(folder, tmp_path):
    run_dir = shutil.copytree(folder / "run", tmp_path / "run")
    (run_dir / "calibration.json").write_text(json.dumps({"format": 1, "usage": {"reply_gap": 7}}))
    evaluate("plain", folder / "out", folder / "a.jsonl", save=run_dir, alpha=3, smoothing=1)
    return run_dir


def test_the_default_score_is_no_worse_than_relevance(folder):
    metrics = evaluate("plain", folder / "out", folder / "a.jsonl").figures
    assert metrics["highlight_ap"].value == metrics["relevance_ap"].value


def test_a_calibration_ends_with_its_weights_and_what_a_person_wrote_does_not(calibrated, capsys):
    assert (open_model(calibrated).usage.alpha, open_model(calibrated).usage.reply_gap) == (3, 7)
    other = open_model(calibrated, "4").usage
    assert (other.alpha, other.smoothing, other.fitted, other.reply_gap) == (0, 0, (), 7)
    assert "was fitted to other weights" in capsys.readouterr().err
    assert open_model(checkpoints.folder_of(calibrated, 6)).usage.alpha == 3


def test_a_calibration_stays_through_an_overwrite_and_holds_for_the_same_weights_only(folder, tmp_path):
    model = convert(folder / "run", tmp_path / "model")
    evaluate("plain", folder / "out", folder / "a.jsonl", save=model, alpha=3)
    for checkpoint, alpha in (("6", 3), ("4", 0), ("6", 3)):
        convert(folder / "run", model, checkpoint=checkpoint, overwrite=True)
        assert open_model(model).usage.alpha == alpha


def test_one_models_calibration_goes_into_no_other(folder, calibrated, tmp_path):
    other = convert(folder / "run", tmp_path / "other", checkpoint="4")
    with pytest.raises(UserError, match="were not made by the weights now in"):
        evaluate("plain", folder / "out", folder / "a.jsonl", save=other)
    assert not (other / "calibration.json").exists()
    theirs = predicted(folder / "run", folder / "b.jsonl", tmp_path / "out", checkpoint="4"), folder / "b.jsonl"
    for option in ({"calibration": calibrated}, {"validation": (folder / "out", folder / "a.jsonl")}):
        with pytest.raises(UserError, match="come from different weights"):
            evaluate("plain", *theirs, **option)
    evaluate("plain", *theirs, save=calibrated, alpha=2)
    assert (open_model(calibrated, "4").usage.alpha, open_model(calibrated).usage.alpha) == (2, 0)


@pytest.mark.parametrize("exported", [False, True])
def test_evaluate_uses_predicts_settings_unless_a_tested_video_shaped_them(folder, calibrated, tmp_path, exported):
    model = convert(calibrated, tmp_path / "export", to="peft") if exported else calibrated
    new, fitted_on = ((predicted(model, folder / f"{x}.jsonl", tmp_path / x), folder / f"{x}.jsonl") for x in "ba")
    assert [evaluate("plain", *new).settings[name] for name in ("alpha", "smoothing")] == [3, 1]
    report = evaluate("plain", *fitted_on)
    assert [report.settings[name] for name in ("alpha", "epsilon", "smoothing")] == [0, 0, 0]
    assert "were fitted on 3 of these videos" in report.table()


def test_the_published_protocol_ignores_saved_and_given_settings(folder, calibrated, tmp_path):
    out = predicted(calibrated, folder / "b.jsonl", tmp_path / "out", beta=2)
    assert evaluate("plain", out, folder / "b.jsonl", protocol="calibrated").settings["beta"] == 2
    bare = shutil.copy(out / "generated_predictions.jsonl", tmp_path / "bare.jsonl")
    ours, wanted = (evaluate("plain", place, folder / "b.jsonl", protocol="published") for place in (out, bare))
    assert ours == wanted and ours.settings["beta"] == 1


@pytest.mark.parametrize("exported", [False, True])
def test_training_videos_are_not_called_cross_validated(folder, tmp_path, exported):
    model = convert(folder / "run", tmp_path / "export") if exported else folder / "run"
    seen = predicted(model, folder / "trained.jsonl", tmp_path / "out"), folder / "trained.jsonl"
    report = evaluate("plain", *seen, protocol="calibrated")
    assert report.protocol == "training-set" and "cross-validated" not in report.table()
    assert "TRAINED ON 2 of these 3 videos" in evaluate("plain", *seen).table()
    assert evaluate("plain", folder / "out", folder / "a.jsonl", protocol="calibrated").protocol == "cross-validated"


@pytest.mark.parametrize(
    ("swapped", "names_videos", "cause"),
    [
        ((0, 1), True, "0: predicted for 'thing', but is now 'what'"),
        ((0, 2), True, r"0: predicted on .*new-1\.mp4, but is now .*new-2\.mp4"),
        ((0, 2), False, "0: predicted for the row with other labels"),
    ],
)
def test_ids_that_now_stand_for_other_rows_are_refused(folder, tmp_path, swapped, names_videos, cause):
    rows = [json.loads(line) for line in (folder / "a.jsonl").read_text().splitlines()]
    found = [json.loads(line) for line in (folder / "out" / "generated_predictions.jsonl").read_text().splitlines()]
    predictions, truth = tmp_path / "p.jsonl", tmp_path / "truth.jsonl"
    predictions.write_text(lines(*(line if names_videos else line | {"video": None} for line in found)))
    # Corrected labels, another folder and another letter case leave each row what it was.
    corrected = [
        row | {"video": Path(row["video"]).name, "query": row["query"].title(), "spans": [[0, 1]]} for row in rows
    ]
    truth.write_text(lines(*corrected))
    assert evaluate("plain", predictions, truth).items == 6
    first, second = (rows[number] for number in swapped)
    first["id"], second["id"] = second["id"], first["id"]
    truth.write_text(lines(*rows))
    with pytest.raises(UserError, match=f"(?s)2 ids stood for other items.*{cause}"):
        evaluate("plain", predictions, truth)
