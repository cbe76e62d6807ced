"""Score predictions on a benchmark, or on your own data, and calibrate a model's settings."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxstream import cli, console, outputs
from jaxstream.errors import UserError, counted, listing, suggestion
from jaxstream.files import local_path, write_text

if TYPE_CHECKING:
    from jaxstream.evaluation.case import Case
    from jaxstream.evaluation.prediction_files import Recorded
    from jaxstream.evaluation.report import Report
    from jaxstream.weights.source import ModelSource

NAMES = ("tvsum", "mrhisum", "qvhighlights", "charades", "youcook2", "magqa", "plain")
Location = str | Path


def evaluate(
    benchmark: str,
    predictions: Location,
    truth: Location,
    *,
    split: str | None = None,
    protocol: str | None = None,
    validation: Sequence[Location] | None = None,
    save: Location | None = None,
    calibration: Location | None = None,
    submission: Location | None = None,
    judge: str | None = None,
    judge_model: str | None = None,
    verdicts: Location | None = None,
    overwrite: bool = False,
    baseline: bool = True,
    seed: int = 0,
    **settings: Any,
) -> Report:
    """Scores as the command does. `settings` such as `smoothing=2` are used as given, and never fitted."""
    from jaxstream.evaluation import protocol as protocols
    from jaxstream.evaluation import scoring
    from jaxstream.evaluation.benchmarks import BENCHMARKS
    from jaxstream.evaluation.judge import Judge
    from jaxstream.evaluation.metrics import moments
    from jaxstream.evaluation.prediction_files import SUMMARY, predictions_file, read_recorded
    from jaxstream.weights import calibration_file

    protocol = protocol or ("calibrated" if validation or save else "fixed")
    faults = {
        f"unknown benchmark {benchmark}; {suggestion(benchmark, NAMES)}": benchmark not in NAMES,
        "--protocol is fixed, calibrated or published": protocol not in ("fixed", "calibrated", "published"),
        f"--validation does not go with --protocol {protocol}": validation and protocol != "calibrated",
        "--save needs something fitted; leave out --protocol fixed": save and protocol == "fixed",
        "--calibration uses saved settings, and goes with no fitting": calibration and protocol != "fixed",
        f"--save: {save} is not a model's folder": save and not calibration_file.can_hold(Path(save)),
        "--submission is for qvhighlights": submission and benchmark != "qvhighlights",
        "--judge is for magqa": judge and benchmark != "magqa",
        "--judge and --judge-model go together": bool(judge) != bool(judge_model),
        'in Python, --calibrate is protocol="calibrated"': "calibrate" in settings,
        "--seed should be 0 or more": seed < 0,
    }
    if fault := next((fault for fault, found in faults.items() if found), None):
        raise UserError(fault)
    file, rules = predictions_file(Path(predictions)), BENCHMARKS[benchmark]
    recorded = read_recorded(file)
    # Settings are fitted for the model and the trigger of the predictions that they are fitted on.
    fitted_file = predictions_file(Path(validation[0])) if validation else file
    fitted_with = read_recorded(fitted_file) if validation else recorded
    for place, one in {file: recorded, fitted_file: fitted_with}.items():  # so that a fault in them names the file
        used = {name: x for name, x in one.options.items() if name in rules.settings and x != []}
        protocols.scoring_with(used, origin=place.with_name(SUMMARY))
    inputs = [file, truth, *(predictions_file(Path(place)) for place in validation or ())]
    if submission and local_path(submission).resolve() in {Path(place).resolve() for place in inputs}:
        raise UserError(f"--submission {submission} is one of the files to be read; name another")
    if submission and not overwrite:
        outputs.check_ours(local_path(submission), "--submission", outputs.is_submission)
    if unused := [name for name in settings if name not in rules.settings]:
        raise UserError(f"{unused[0]} does not bear on {benchmark}; its settings are {', '.join(rules.settings)}")
    cases, notes = _cases(benchmark, file, Path(truth), split)
    labelled = [case for case in cases if rules.suits(case)]
    if not (labelled or submission):
        hint = "; for the test split, write a --submission" if benchmark == "qvhighlights" else ""
        raise UserError(f"{truth} has no labels that {benchmark} can score{hint}")
    if validation:
        notes += _same_weights(file, recorded.weights, fitted_file, fitted_with.weights)
    model = _model_to_calibrate(Path(save), fitted_with) if save else None
    rules, more = protocols.predicted_with(rules, fitted_with, labelled, protocol == "published")
    notes += more

    if calibration:
        stored, path = calibration_file.read(Path(calibration)), Path(calibration, calibration_file.NAME)
        notes += _same_weights(file, recorded.weights, path, stored.weights) if stored.fits else []
        chosen = protocols.saved(rules, settings, labelled, path, stored.usage, stored.fits)
    elif protocol == "fixed":
        chosen = protocols.fixed(rules, settings)
    else:
        held_out = None
        if validation:
            others, more = _cases(benchmark, Path(validation[0]), Path(validation[1]), "val")
            held_out = [case for case in others if rules.suits(case)]
            if missed := sum(case.missed for case in held_out):
                more.append(f"no prediction for {counted(missed, 'item')}")
            if trained := _trained_on(held_out, fitted_with):
                more.append(
                    f"the model was trained on {len(trained):,} of its videos, so the settings may not carry over"
                )
            notes += [f"validation: {note}" for note in more]
        chosen = protocols.calibrated(rules, settings, labelled, held_out, protocol == "published", seed)
    tested = {case.video for case in labelled}
    if trained := _trained_on(labelled, recorded):
        chosen = protocols.on_training_videos(chosen, len(trained), len(tested))
    verdicts = local_path(verdicts or file.with_name("verdicts.jsonl"))
    rater = Judge(judge, judge_model, verdicts) if judge and judge_model else None
    report = scoring.score(benchmark, cases, chosen, notes, recorded.options.get("degrade"), rater, baseline, seed)
    if save and model:
        from jaxstream.weights import calibrating

        about = {"benchmark": benchmark, "data": Path((validation or [truth])[-1]).name, "protocol": chosen.name}
        calibrating.save(model, Path(save), {**about, **chosen.fit})
    if submission:
        lines = (json.dumps(moments.submission(case, chosen.of(case))) + "\n" for case in cases)
        write_text(local_path(submission), "".join(lines))
        console.say(f"Wrote {submission}")
    return report


def _trained_on(cases: Sequence[Case], recorded: Recorded) -> set[str]:
    return {case.video for case in cases if case.prediction.video in recorded.training_videos}


def _same_weights(file: Path, weights: str | None, other: Path, others: str | None) -> list[str]:
    """Refuses other weights. Fingerprints of different versions, which stand before their colons, give a note."""
    if weights and (not others or weights.rpartition(":")[0] != others.rpartition(":")[0]):
        return [f"{other} does not show that it comes from the weights of {file}; settings suit no other model"]
    if weights and weights != others:
        raise UserError(
            f"{file} and {other} come from different weights, and settings fitted to one model suit no other"
        )
    return []


def _model_to_calibrate(folder: Path, recorded: Recorded) -> ModelSource:
    """Only saving a calibration opens a model, and so needs JAX."""
    from jaxstream.weights import opening, runs

    checkpoint = recorded.options.get("checkpoint", "last") if (folder / runs.RECORD).exists() else "last"
    model = opening.open_uncalibrated(folder, checkpoint)
    if recorded.weights and not model.has_fingerprint(recorded.weights):
        raise UserError(
            f"--save: the predictions were not made by the weights now in {folder}, so their settings would not suit "
            "it; predict with that model, or save into the one that made them"
        )
    return model


def _cases(benchmark: str, file: Path, truth: Path, split: Any) -> tuple[list[Case], list[str]]:
    from jaxstream.data.annotations import read_items
    from jaxstream.evaluation.case import Case
    from jaxstream.evaluation.matching import mismatches
    from jaxstream.evaluation.prediction_files import Prediction, read_predictions
    from jaxstream.evaluation.scoring import check_scores

    kind = "tvsum" if (benchmark, truth.suffix) == ("tvsum", ".tsv") else None
    items, notes = read_items(truth, kind=kind, split=split, scoring=True)
    left, absent = read_predictions(file), Prediction(error="not in the file")
    cases = [Case(item, left.pop(f"v_{item.id}" if f"v_{item.id}" in left else str(item.id), absent)) for item in items]
    if all(case.prediction is absent for case in cases):
        theirs = f"its ids are like {next(iter(left))!r}" if left else "it is empty"
        raise UserError(f"{file} predicts no item of {truth}: {theirs}, and those are like {str(items[0].id)!r}")
    if all(case.missed for case in cases):
        raise UserError(f"{file}: every prediction failed, the first with: {cases[0].prediction.error}")
    if wrong := mismatches(cases, worded=benchmark != "plain"):
        title = (
            f"{file} does not belong to {truth}: {counted(len(wrong), 'id')} stood for other items. "
            "Score it against the file that it was predicted from, or predict again. The first:"
        )
        raise UserError(listing(title, wrong[:5]))
    if left:
        notes.append(f"{counted(len(left), 'prediction')} for no item of {truth.name}, such as {next(iter(left))}")
    check_scores(benchmark, cases, file)
    return _within_their_videos(cases, truth, notes), notes


def _within_their_videos(cases: Sequence[Case], truth: Path, notes: list[str]) -> list[Case]:
    """Leaves out the rows that training would, and refuses as many as would stop it."""
    from jaxstream.config import LoaderSettings
    from jaxstream.data.losses import by_cause
    from jaxstream.data.overruns import overruns

    lost = overruns({x.item: (x.prediction.duration, x.prediction.fps) for x in cases if x.prediction.duration})
    if len(lost) > LoaderSettings().max_missing_share * len(cases):
        title = f"{len(lost):,} of the {len(cases):,} items of {truth} cannot be scored; correct their rows:"
        raise UserError(listing(title, by_cause(lost.values())))
    notes += [f"items left out: {line}" for line in by_cause(lost.values())]
    return [case for case in cases if case.item not in lost]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="jaxstream evaluate", description=__doc__, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("benchmark", metavar="BENCHMARK", choices=NAMES, help=", ".join(NAMES))
    add("predictions", metavar="PREDICTIONS", help="predict's folder or file, the reference's, or a submission")
    add("truth", metavar="TRUTH", help="the annotations, as given to predict")
    add("--json", action="store_true", help="print JSON, not a table")
    add("--split", choices=("train", "val", "test"), help="of a file with several (default: test, or else val)")
    add("--submission", metavar="FILE", help="write a QVHighlights submission")
    add("--overwrite", action="store_true", help="let it replace a file that is no submission")
    add("--no-baseline", dest="baseline", action="store_false", help="leave out the random baseline")
    add("--seed", type=int, help="of the intervals, the baseline and the folds (default: 0)")

    add = parser.add_argument_group("calibration").add_argument
    add("--calibrate", dest="protocol", action="store_const", const="calibrated", help="cross-validate by video")
    add("--validation", nargs=2, metavar=("PREDICTIONS", "TRUTH"), help="fit on these instead")
    add("--protocol", choices=("fixed", "calibrated", "published"), help="published fits on the test set")
    add("--save", metavar="MODEL", help="calibrate, and keep the settings in this folder for watch")
    add("--calibration", metavar="MODEL", help="use the settings kept in this folder")

    formula = "The highlight score is alpha·informative + beta·relevance − epsilon·max(0, uncertainty − tau)."
    add = parser.add_argument_group("settings, which are not fitted once given", formula).add_argument
    for name in ("alpha", "beta", "epsilon", "tau"):
        add(f"--{name}", type=float, metavar="X")
    add("--smoothing", type=int, metavar="N", help="frames on each side")
    add("--span-threshold", type=float, metavar="X", help="0 to 1, for a frame to be in a moment")
    add("--shot-seconds", type=float, metavar="N", help="for mrhisum: its authors use 5 (default), Aha 1")
    add("--trigger", choices=("threshold", "total"), help="reply on one frame's score, or on a running total")
    add("--trigger-heads", type=lambda text: tuple(text.split(",")), metavar="A,B", help="the heads to add up")
    add("--threshold", type=float, metavar="X", help="for a reply")
    add("--reply-gap", type=float, metavar="N", help="least seconds between replies")

    add = parser.add_argument_group("MAGQA's judge").add_argument
    add("--judge", metavar="URL", help="an OpenAI-style endpoint; its key is read from JAXSTREAM_JUDGE_KEY")
    add("--judge-model", metavar="NAME")
    add("--verdicts", metavar="FILE", help="where they are kept (default: verdicts.jsonl by the predictions)")
    options = vars(parser.parse_args(argv))
    as_json = options.pop("json", False)

    def command() -> None:
        report = evaluate(**options)
        print(json.dumps(dataclasses.asdict(report), indent=2) if as_json else report.table())

    cli.run(command)


if __name__ == "__main__":
    main()
