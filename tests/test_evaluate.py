import json
import subprocess
import sys

import h5py
import numpy as np
import pytest

from jaxstream.config import Usage
from jaxstream.errors import UserError
from jaxstream.evaluate import NAMES, evaluate
from jaxstream.evaluation.benchmarks import BENCHMARKS
from tests.annotations import assistant, user
from tests.test_watch import write_model


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        if not isinstance(content, str):
            content = "\n".join(map(json.dumps, content)) if name.endswith(".jsonl") else json.dumps(content)
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return write


def scored(id, fps=1, replies=(), **heads):
    columns = {f"{head}_score": np.asarray(values, float).tolist() for head, values in heads.items()}
    frames = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    debug = [{"time": round(number / fps, 3)} | frame for number, frame in enumerate(frames)]
    return {"question_id": id, "model_response_list": list(replies), "debug_data": debug}


def values(report):
    return {name: metric.value for name, metric in report.figures.items()}


def test_qvhighlights_gives_the_published_metrics(shared):
    folder = shared / "data/annotations/qvhighlights"
    report = evaluate("qvhighlights", folder / "sample_val_preds.jsonl", folder / "highlight_val_release.jsonl")
    published = json.loads((folder / "sample_val_preds_metrics_raw.json").read_text())["brief"]
    assert {name: round(value, 2) for name, value in values(report).items()} == published
    assert all(one.random < one.interval[0] < one.value < one.interval[1] for one in report.figures.values())
    # This is a fraction of 1,550 queries, nearly all from videos of their own.
    low, high = report.figures["MR-full-R1@0.5"].interval
    assert high - low == pytest.approx(2 * 1.96 * 100 * (0.5394 * 0.4606 / 1550) ** 0.5, rel=0.1)


def test_a_submission_scores_as_its_predictions_do(write, tmp_path):
    query = {"qid": 1, "query": "dog", "vid": "v", "duration": 8}
    labels = {"relevant_windows": [[2, 6]], "relevant_clip_ids": [1, 2], "saliency_scores": [[4, 4, 4], [2, 2, 2]]}
    truth = write("val.jsonl", [query | labels])
    predictions = write("p.jsonl", [scored(1, relevance=[0, 0, 0.5, 0.25, 0.5, 0.5, 0.25])])
    evaluate("qvhighlights", predictions, write("test.jsonl", [query]), submission=tmp_path / "s.jsonl", smoothing=0)
    line = json.loads((tmp_path / "s.jsonl").read_text())
    assert (line["qid"], line["vid"], line["pred_saliency_scores"]) == (1, "v", [0, 0.75, 1, 0.25])
    metrics = values(evaluate("qvhighlights", predictions, truth, smoothing=0))
    assert metrics == values(evaluate("qvhighlights", tmp_path / "s.jsonl", truth))
    assert [metrics[name] for name in ("HL-min-VeryGood-mAP", "HL-min-Fair-Hit1", "MR-full-mAP")] == [50, 100, 100]


def test_a_submission_replaces_no_input(write):
    truth = write("test.jsonl", [{"qid": 1, "query": "dog", "vid": "v", "duration": 8}])
    predictions = write("generated_predictions.jsonl", [scored(1, relevance=[0, 1])])
    for path in (truth, predictions):
        with pytest.raises(UserError, match="one of the files to be read"):
            evaluate("qvhighlights", predictions.parent, truth, submission=path)


def test_a_submission_replaces_only_another_unless_told_to(write):
    truth = write("test.jsonl", [{"qid": 1, "query": "dog", "vid": "v", "duration": 8}])
    predictions, other = write("p.jsonl", [scored(1, relevance=[0, 1])]), write("val.jsonl", truth.read_text())
    with pytest.raises(UserError, match=r"give .*overwrite"):
        evaluate("qvhighlights", predictions, truth, submission=other)
    assert other.read_text() == truth.read_text()
    for overwrite in (True, False):
        evaluate("qvhighlights", predictions, truth, submission=other, overwrite=overwrite)


def test_which_score_a_benchmark_starts_from(write):
    def settings(benchmark, truth, id):
        path = write("generated_predictions.jsonl", [scored(id, relevance=[0, 1])])
        return [evaluate(benchmark, path, truth).settings[name] for name in ("alpha", "epsilon", "smoothing")]

    write("tvsum-info.tsv", "video_id\ttitle\tlength\na\tA dog\t0:02\n")
    tvsum = "tvsum", write("tvsum-anno.tsv", "a\tVT\t1,5"), "a"
    charades = "charades", write("test.txt", "A 0 1##sits."), "A#1"
    assert (settings(*tvsum), settings(*charades)) == ([0.7, -2.9, 0], [0, 0, 6])
    write("summary.json", {"options": {"alpha": 0.2, "epsilon": 1, "smoothing": 0}, "chosen": ["alpha"]})
    assert (settings(*tvsum), settings(*charades)) == ([0.2, 1, 0], [0.2, 0, 6])


def test_tvsum_in_our_form_and_the_references(write):
    write("tvsum-info.tsv", "video_id\ttitle\tlength\na\tA dog\t0:04\n")
    truth = write("tvsum-anno.tsv", "a\tVT\t1,5,2,5,3,1,4,1")
    ours = scored("a", relevance=[0.1, 0.3, 0.2, 0.4])
    theirs = {"video_uuid": "a", "true_frames_list": [0, 2, 4, 6], "debug_data": ours["debug_data"]}
    top5 = 100 * (1 + (1 / 2 + 2 / 3) / 2) / 2
    expected = {"top5_mAP": top5, "mAP@50": 250 / 3, "mAP@15": 100, "F1@15": 100, "spearman": 0.8, "kendall": 2 / 3}
    for path in (write("ours.jsonl", [ours]), write("theirs.json", json.dumps([theirs], indent=4))):
        assert values(evaluate("tvsum", path, truth)) == pytest.approx(expected)


def test_tvsum_ratings_are_taken_at_the_sampled_frames(write):
    """At 25 fps these are frames 0, 25 and 50, whichever way the duration was rounded to a float."""
    write("tvsum-info.tsv", "video_id\ttitle\tlength\na\tA dog\t0:02\n")
    for count in range(52, 60):
        ratings = ["1"] * count
        ratings[0], ratings[25], ratings[50] = "235"
        truth = write("tvsum-anno.tsv", "a\tVT\t" + ",".join(ratings))
        path = write("p.jsonl", [scored("a", relevance=[0.1, 0.2, 0.3]) | {"video_duration": count / 25}])
        assert values(evaluate("tvsum", path, truth))["spearman"] == pytest.approx(1)


def test_mrhisum_shots(write, tmp_path):
    truth = write("split.json", {"test_keys": ["video_1"]})
    write("metadata.csv", "video_id,youtube_id\nvideo_1,y\n")
    with h5py.File(tmp_path / "scores.h5", "w") as file:
        file["video_1/gtscore"] = np.arange(40) / 40
    path = write("p.jsonl", [scored("video_1", relevance=np.repeat([0, 1, 2, 3, 4, 5, 7, 6, 9], 5)[:42] / 9)])
    # Five frames fit the budget of six, and one of them is among the true six.
    assert values(evaluate("mrhisum", path, truth)) == pytest.approx({"mAP@50": 100, "mAP@15": 50, "F1": 200 / 11})
    assert "shot_seconds=1" in evaluate("mrhisum", path, truth, shot_seconds=1).table()


def test_charades_counts_misses_and_reports_them(write):
    truth = write("test.txt", "".join(f"{id} 0.5 1.5##sits.\n" for id in ("00607", "50E06", "AAAAA", "BBBBB")))
    early = [{"video_time": n / 2, "relevance_score": [1 - x, x]} for n, x in enumerate([0, 1, 1, 1, 0])]
    rows = [
        scored("00607#1", 2, relevance=[0.2, 0.2, 0.4, 0.4, 0.35]),
        {"question_id": "50E06#1", "debug_data": early},
        {"question_id": "AAAAA#1", "error": "broken"},
        scored("stray", relevance=[1]),
    ]
    write("summary.json", {"options": {"degrade": "blackout"}})
    report = evaluate("charades", write("generated_predictions.jsonl", rows).parent, truth, smoothing=0)
    assert values(report) == {"mIoU": 37.5, "R@0.3": 50, "R@0.5": 50, "R@0.7": 25}
    assert report.missing == {"AAAAA#1": "broken", "BBBBB#1": "not in the file"}
    for words in ("no prediction for 2 items", "such as stray", "degraded by: blackout"):
        assert words in report.table()


def test_youcook2(write):
    cut, fry = "cut four red onions", "fry them in oil"
    video = {"duration": 40, "timestamps": [[2, 10], [14, 20]], "sentences": [cut, fry]}
    replies = [user("Narrate.", 0), assistant(cut, 4), assistant(cut, 10), assistant(fry.title() + "!", 20)]
    path = write("p.jsonl", [scored("v_abcdefghijk", replies=[*replies, assistant("serve", 30)])])
    metrics = values(evaluate("youcook2", path, write("val.json", {"v_abcdefghijk": video})))
    # The IoUs are 0.8, 0.6 and 0, so the four thresholds match 2, 2, 1 and 0 of three captions.
    expected = {"SODA_c": 100 * 2 * 1.4 / 5, "CIDEr": 1000 * 5 / 12, "F1": 100 * 2 * 5 / (12 + 8), "captions": 3}
    assert metrics == pytest.approx(expected)


def test_plain_scores_each_kind_of_row(write):
    rows = [
        {"id": 1, "video": "a", "query": "dog", "spans": [[1, 2]], "blur_spans": [[0, 1]]},
        {"id": 2, "video": "a", "query": "cat"},
        {"id": 3, "video": "b", "query": "dog", "spans": [[0, 9]]},
        {"id": 4, "query": "2+2?", "text": "Four."},
        {"id": 5, "video": "c", "query": "Who?", "text": "Al", "time": 9},
    ]
    predictions = [
        scored(1, relevance=[0.1, 0.5, 0.9], blur=[1, 0, 0]),
        scored(2, relevance=[0.25, 0, 0]),
        scored(4, replies=[assistant("four", None)]),
        scored(5, replies=[assistant("Bo", 1), assistant("Al", 8)]),
    ]
    report = evaluate("plain", write("p.jsonl", predictions), write("rows.jsonl", rows))
    expected = {"highlight_ap": 25, "relevance_ap": 25, "blur_ap": 100, "negative_peak": 0.25}
    expected |= {"text_match": 100, "text_meteor": 100, "reply_F1": 200 / 3, "reply_meteor": 100}
    assert values(report) == pytest.approx(expected)


def test_what_the_frames_did_not_reach_is_noted(write):
    rows = [
        {"id": 1, "video": "a", "query": "dog", "spans": [[4.5, 5]]},
        {"id": 2, "video": "a", "query": "cat", "spans": [[0, 1, 0]]},
        {"id": 3, "video": "b", "query": "Who?", "text": "Al", "time": 90},
    ]
    predictions = [scored(id, relevance=[0, peak, 0]) for id, peak in [(1, 1), (2, 0.25), (3, 0)]]
    report = evaluate("plain", write("p.jsonl", predictions), write("rows.jsonl", rows))
    assert values(report)["negative_peak"] == 0.25
    assert report.notes == [
        "no relevance metrics for 1 item whose moments cover no predicted frame",
        "the frames of 1 prediction end before the labels do",
    ]


def test_rows_past_their_videos_end_are_named_and_capped(write):
    predictions = write("p.jsonl", [scored(id, relevance=[0, 1, 0]) | {"video_duration": 3} for id in range(4)])

    def report(*spans):
        rows = (f"{id},{id}.mp4,dog,{span}" for id, span in enumerate(spans))
        return evaluate("plain", predictions, write("t.csv", "\n".join(["id,video,query,start,end", *rows])))

    found = report("1,2", "0,300", "1,2", "1,2")
    assert found.figures["relevance_ap"].items == 3 and found.notes[0].endswith("t.csv: line 3")
    with pytest.raises(UserError, match=r"(?s)2 of the 4 items.*hours:minutes:seconds.*line 2, 3"):
        report("00:01:00,00:02:00", "00:01:00,00:02:00", "1,2", "1,2")


@pytest.mark.parametrize("stored", [[], {"usage": []}, {"usage": {}, "fits": [{"videos": []}]}])
def test_a_malformed_calibration_is_named(write, tmp_path, stored):
    write("calibration.json", stored and {"format": 1} | stored)
    with pytest.raises(UserError, match=r"(?s)calibration\.json.* should"):
        evaluate("plain", *signal_set(write, "test", 2, signal=2), calibration=tmp_path)


def signal_set(write, name, count, signal):
    """Videos whose informative score follows the label by `signal`. The other scores are noise."""
    rng = np.random.default_rng(count)
    rows, predictions = [], []
    for number in range(count):
        marks = rng.permutation(np.arange(24) < 6)
        rows.append({"id": number, "video": f"{name}{number}", "query": "dog", "scores": (1.0 * marks).tolist()})
        noise = dict(zip(("informative", "relevance", "uncertainty"), rng.random((3, 24)), strict=True))
        predictions.append(scored(number, **noise | {"informative": noise["informative"] + signal * marks}))
    return write(f"{name}-p.jsonl", predictions), write(f"{name}.jsonl", rows)


def test_a_video_is_never_scored_with_settings_fitted_on_it(write):
    """Each video needs the head that misleads on the other, so only a leak can score well."""
    good, bad = [0, 0, 1, 1], [1, 1, 0, 0]
    truth = write(
        "t.jsonl", [{"id": id, "video": id[0], "query": id, "scores": good} for id in ("a1", "a2", "b1", "b2")]
    )
    rows = [scored(id, informative=good, relevance=bad) for id in ("a1", "a2")]
    rows += [scored(id, informative=bad, relevance=good) for id in ("b1", "b2")]
    crossed, published = (
        evaluate("plain", write("p.jsonl", rows), truth, protocol=name, smoothing=0)
        for name in ("calibrated", "published")
    )
    assert (crossed.protocol, values(crossed)["highlight_ap"]) == ("cross-validated", 50)
    assert values(published)["highlight_ap"] == 75
    assert "FITTED ON THE TEST SET" in published.table()


def test_calibration_is_fitted_on_validation_and_saved(write, tmp_path):
    test, validation = signal_set(write, "test", 6, signal=2), signal_set(write, "val", 5, signal=2)
    with pytest.raises(UserError, match="is not a model's folder"):
        evaluate("plain", *test, save=tmp_path)
    write_model(tmp_path)
    report = evaluate("plain", *test, validation=validation, save=tmp_path, epsilon=0)
    assert (report.protocol, values(report)["highlight_ap"]) == ("validation", 100)
    assert values(evaluate("plain", *test))["highlight_ap"] < 100
    stored = json.loads((tmp_path / "calibration.json").read_text())
    usage = Usage(**stored["usage"])
    assert (stored["format"], usage.epsilon, usage.smoothing, usage.alpha > 0) == (2, 0, 0, True)
    assert values(evaluate("plain", *test, calibration=tmp_path)) == values(report)
    with pytest.raises(UserError, match="was fitted on 5 of these videos"):
        evaluate("plain", *validation, calibration=tmp_path)
    with pytest.raises(UserError, match="every validation video is also tested"):
        evaluate("plain", *test, validation=test)
    renamed = [
        row | {"video": str(tmp_path / row["video"])} for row in map(json.loads, test[1].read_text().splitlines())
    ]
    with pytest.raises(UserError, match="every validation video is also tested"):
        evaluate("plain", *test, validation=(test[0], write("renamed.jsonl", renamed)))
    evaluate("plain", *test, save=tmp_path, epsilon=0)
    with pytest.raises(UserError, match="was fitted on 6 of these videos"):
        evaluate("plain", test[0], tmp_path / "renamed.jsonl", calibration=tmp_path)
    assert str(tmp_path) not in (tmp_path / "calibration.json").read_text()
    evaluate("plain", *test, validation=validation, save=tmp_path, epsilon=0)

    truth = write("talk.jsonl", [{"id": id, "video": id, "text": "Hi", "start": 1, "end": 1} for id in "ab"])
    path = write("talk-p.jsonl", [scored(id, informative=[0.13, 0.17, 0.1]) for id in "ab"])
    assert values(evaluate("plain", path, truth, save=tmp_path))["trigger_F1"] == 100
    both = json.loads((tmp_path / "calibration.json").read_text())["usage"]
    assert (both["alpha"], both["threshold"]) == (usage.alpha, 0.14) and "reply_gap" not in both


def test_videos_at_hand_are_told_apart_by_content(write, tmp_path):
    """Both sheets name `clip0`, `clip1` and so on, each in its own folder."""
    sets = []
    for name, count in (("val", 3), ("test", 4)):
        (tmp_path / name).mkdir()
        sets.append([path.rename(tmp_path / name / path.name) for path in signal_set(write, "clip", count, signal=2)])
        for number in range(count):
            write(f"{name}/clip{number}", f"{name} {number}")
    validation, test = sets
    write_model(tmp_path)
    assert "on 3 other videos" in evaluate("plain", *test, validation=validation, save=tmp_path).description
    assert evaluate("plain", *test, calibration=tmp_path).protocol == "saved"
    write("test/clip3", "val 0")
    with pytest.raises(UserError, match="was fitted on 1 of these videos, such as clip3"):
        evaluate("plain", *test, calibration=tmp_path)


def test_the_frame_rate_is_saved_with_what_was_fitted_at_it(write, tmp_path, capsys):
    write_model(tmp_path)
    evaluate("plain", *signal_set(write, "test", 3, signal=2), save=tmp_path)
    truth = write("talk.jsonl", [{"id": id, "video": id, "text": "Hi", "time": 2} for id in "ab"])
    evaluate("plain", write("p.jsonl", [scored(id, 0.5, informative=[0, 1, 0]) for id in "ab"]), truth, save=tmp_path)
    assert json.loads((tmp_path / "calibration.json").read_text())["usage"]["fps"] == 0.5
    assert "smoothing were fitted at 1.0 frames a second" in capsys.readouterr().err


def test_the_trigger_is_the_one_that_predict_used(write, tmp_path):
    """The score stays high through the span, and only the gap keeps the model from saying it again."""
    truth = write("talk.jsonl", [{"id": id, "video": id, "text": "Hi", "start": 1, "end": 3} for id in "ab"])
    lines = [scored(id, replies=[assistant("Hi", 1)], informative=[0.55, 0.9, 0.9, 0.9, 0]) for id in "ab"]
    path = write("generated_predictions.jsonl", lines)
    assert values(evaluate("plain", path, truth))["trigger_F1"] == 40
    write("summary.json", {"options": {"trigger_heads": ["informative"], "threshold": 0.6, "reply_gap": 3}})
    metrics = values(evaluate("plain", path, truth))
    assert metrics["trigger_F1"] == metrics["reply_F1"] == 100
    assert values(evaluate("plain", path, truth, reply_gap=0))["trigger_F1"] == 50
    write_model(tmp_path)
    assert values(evaluate("plain", path, truth, save=tmp_path))["trigger_F1"] == 100
    assert json.loads((tmp_path / "calibration.json").read_text())["usage"]["reply_gap"] == 3


def test_with_validation_the_trigger_is_that_of_the_validation_predictions(write, tmp_path):
    sets = []
    for name, gap in (("test", 0), ("val", 3)):
        (tmp_path / name).mkdir()
        write(f"{name}/summary.json", {"options": {"reply_gap": gap}})
        write(f"{name}/generated_predictions.jsonl", [scored(name, informative=[0, 0.9, 0.9, 0])])
        sets.append((tmp_path / name, write(f"{name}.jsonl", [{"id": name, "video": name, "text": "Hi", "time": 1}])))
    assert evaluate("plain", *sets[0], validation=sets[1]).settings["reply_gap"] == 3


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([scored("other", relevance=[1])], {}, "predicts no item of"),
        ([scored("A#1", relevance=[1])] * 2, {}, "line 2: a second prediction for A#1"),
        ([scored("A#1", informative=[1])], {}, "item A#1 has no relevance_score"),
        ([scored("A#1", relevance=[np.nan])], {}, "not a finite number"),
        ([{"question_id": "A#1", "debug_data": [{"relevance_score": 1}]}], {}, "line 1: .* has no time"),
        ([scored("A#1", relevance=[1])], {"protocol": "calibrated"}, "needs two labelled videos"),
        ([scored("A#1", relevance=[1])], {"smoothing": -1}, "smoothing is -1"),
        ([scored("A#1", relevance=[1])], {"shot_seconds": 1}, "does not bear on charades"),
    ],
)
def test_errors(write, rows, options, cause):
    with pytest.raises(UserError, match=cause):
        evaluate("charades", write("p.jsonl", rows), write("test.txt", "A 0 1##sits."), **options)


def test_errors_in_python_name_keywords():
    with pytest.raises(UserError, match=r"^validation does not go with protocol='fixed'"):
        evaluate("plain", "p.jsonl", "t.csv", protocol="fixed", validation=("a.jsonl", "b.csv"))


def test_the_command_prints_json_without_jax(write):
    files = [write("p.jsonl", [scored("A#1", relevance=[1, 1, 0])]), write("test.txt", "A 0 1##sits.")]
    code = "import sys; sys.modules['jax'] = None; from jaxstream.evaluate import main; main()"
    command = [sys.executable, "-c", code, "charades", *files, "--smoothing", "0", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (report["protocol"], report["figures"]["mIoU"]["value"]) == ("fixed", 100)
    assert tuple(BENCHMARKS) == NAMES
