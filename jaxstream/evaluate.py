"""Score predictions on a benchmark, or on your own data, and calibrate a model's settings."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxstream import cli, console, files
from jaxstream.errors import UserError, option, suggestion
from jaxstream.files import local_path, write_text

if TYPE_CHECKING:
    from jaxstream.evaluation.report import Report

PROTOCOLS = ("fixed", "calibrated", "published")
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
    from jaxstream.evaluation.benchmarks import BENCHMARKS, qvhighlights_submission
    from jaxstream.evaluation.cases import predictions_file
    from jaxstream.evaluation.judge import Judge
    from jaxstream.evaluation.protocol import EvalSet, ProtocolOptions, calibration_saver, choose_protocol
    from jaxstream.evaluation.report import make_report
    from jaxstream.weights.calibration import Fit, can_hold

    protocol = protocol or ("calibrated" if validation or save else "fixed")
    file = predictions_file(Path(predictions))
    inputs = {predictions_file(Path(place)).resolve() for place in (file, truth, *(validation or ()))}
    replaces_input = submission and local_path(submission).resolve() in inputs
    errors = {
        f"unknown benchmark {benchmark}; {suggestion(benchmark, NAMES)}": benchmark not in NAMES,
        f"{option('protocol')} is fixed, calibrated or published": protocol not in PROTOCOLS,
        f"{option('validation')} does not go with {option('protocol', protocol)}": (
            validation and protocol != "calibrated"
        ),
        f"{option('save')} needs something fitted; leave out {option('protocol', 'fixed')}": (
            save and protocol == "fixed"
        ),
        f"{option('calibration')} uses saved settings, and goes with no fitting": calibration and protocol != "fixed",
        f"{option('save')}: {save} is not a model's folder": save and not can_hold(Path(save)),
        f"{option('submission')} is for qvhighlights": submission and benchmark != "qvhighlights",
        f"{option('submission', submission)} is one of the files to be read; name another": replaces_input,
        f"{option('judge')} is for magqa": judge and benchmark != "magqa",
        f"{option('judge')} and {option('judge_model')} go together": bool(judge) != bool(judge_model),
        'in Python, --calibrate is protocol="calibrated"': "calibrate" in settings,
        f"{option('seed')} should be 0 or more": seed < 0,
    }
    for message, applies in errors.items():
        if applies:
            raise UserError(message)
    if submission and not overwrite:
        files.check_ours(local_path(submission), option("submission"), files.is_submission)
    rules = BENCHMARKS[benchmark]
    if unused := [name for name in settings if name not in rules.settings]:
        raise UserError(f"{unused[0]} does not bear on {benchmark}; its settings are {', '.join(rules.settings)}")
    verdicts = local_path(verdicts or file.with_name("verdicts.jsonl"))
    rater = Judge(judge, judge_model, verdicts) if judge and judge_model else None

    test = EvalSet(benchmark, file, truth, split)
    if not (test.labelled or submission):
        hint = f"; for the test split, give {option('submission')}" if benchmark == "qvhighlights" else ""
        raise UserError(f"{truth} has no labels that {benchmark} can score{hint}")
    held_out = EvalSet(benchmark, validation[0], validation[1], "val") if validation else None
    save_fit = calibration_saver(Path(save), held_out or test) if save else None
    chosen = choose_protocol(rules, test, held_out, ProtocolOptions(protocol, settings, calibration, seed))
    report = make_report(benchmark, test, chosen, rater, baseline, seed)
    if save_fit:
        about = {"benchmark": benchmark, "data": (held_out or test).truth.name, "protocol": chosen.name}
        save_fit(Fit.model_validate({**about, **chosen.fit}))
    if submission:
        lines = (json.dumps(qvhighlights_submission(case, chosen.settings_for(case))) + "\n" for case in test.cases)
        write_text(local_path(submission), "".join(lines))
        console.say(f"Wrote {submission}")
    return report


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
    add("--protocol", choices=PROTOCOLS, help="published fits on the test set")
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
