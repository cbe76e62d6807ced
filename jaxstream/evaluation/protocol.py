"""Chooses the settings that score each video, so that none was fitted on that video unless the report says so."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxstream.config import validated
from jaxstream.errors import UserError, counted, option
from jaxstream.evaluation.benchmarks import BENCHMARKS, HIGHLIGHT_SETTINGS, TRIGGER_SETTINGS, Benchmark
from jaxstream.evaluation.calibration import Sweep, best_settings, identities, shared_videos
from jaxstream.evaluation.cases import SUMMARY, Case, ScoringSettings, predictions_file, read_cases, read_summary
from jaxstream.weights.calibration import Calibration, Fit

FOLDS = 5


class EvalSet:
    """Holds a file of predictions beside its truth, as the test set or the validation set of a benchmark."""

    def __init__(self, benchmark: str, predictions: str | Path, truth: str | Path, split: str | None) -> None:
        rules = BENCHMARKS[benchmark]
        self.file = predictions_file(Path(predictions))
        self.truth = Path(truth)
        self.summary = read_summary(self.file)
        self.options = {name: value for name, value in self.summary.options.items() if value != []}
        # The recorded settings are checked here, so that an error in them names their file.
        _merged({x: self.options[x] for x in rules.settings if x in self.options}, origin=self.file.with_name(SUMMARY))
        self.cases, self.notes = read_cases(benchmark, self.file, self.truth, split)
        self.labelled = [case for case in self.cases if rules.has_labels(case)]
        self.training_videos = {x.video for x in self.labelled if x.prediction.video in self.summary.training_videos}
        if benchmark in ("tvsum", "mrhisum", "qvhighlights", "charades"):
            self._require_relevance(benchmark)

    def _require_relevance(self, benchmark: str) -> None:
        for case in self.cases:
            prediction = case.prediction
            submitted = benchmark == "qvhighlights" and not (prediction.saliency is None and prediction.windows is None)
            if not (case.missed or submitted or "relevance" in prediction.scores):
                cause = f"item {case.item.id} has no relevance_score in debug_data, which {benchmark} needs"
                raise UserError(f"{self.file}: {cause}")

    def check_weights(self, other: Path, weights: str | None) -> None:
        """Refuses other weights. Fingerprints of different versions, which stand before their colons, give a note."""
        ours = self.summary.weights
        if ours and (not weights or ours.rpartition(":")[0] != weights.rpartition(":")[0]):
            doubt = f"{other} does not show that it comes from the weights of {self.file}"
            self.notes.append(f"{doubt}; settings suit no other model")
        elif ours and ours != weights:
            raise UserError(
                f"{self.file} and {other} come from different weights, and settings fitted to one model suit no other"
            )


class ProtocolOptions(NamedTuple):
    name: str
    given: Mapping[str, Any]
    """These settings are used as they are, and never fitted."""
    calibration: str | Path | None
    seed: int


@dataclass
class ScoringProtocol:
    name: str
    description: str
    settings: ScoringSettings
    """Under cross-validation these are fitted on all videos. They are saved, but score no video."""
    by_video: Mapping[str, ScoringSettings] = field(default_factory=dict)
    fit: Mapping[str, Any] = field(default_factory=dict)
    """This is what calibration.json keeps of the fit."""

    def settings_for(self, case: Case) -> ScoringSettings:
        return self.by_video.get(case.video, self.settings)


def choose_protocol(
    benchmark: Benchmark, test: EvalSet, validation: EvalSet | None, options: ProtocolOptions
) -> ScoringProtocol:
    """Adds whatever the reader of the report should know to the notes of `test`."""
    if validation:
        test.check_weights(validation.file, validation.summary.weights)
    # Settings are fitted for the model and the trigger of the predictions that they are fitted on.
    recorded = _recorded_settings(benchmark, validation or test, test, options.name == "published")
    defaults = {**benchmark.defaults, **recorded}
    if options.calibration:
        protocol = _saved(benchmark, test, Path(options.calibration), defaults, options.given)
    elif options.name == "fixed":
        protocol = ScoringProtocol("fixed", "nothing was fitted here", _merged(defaults, options.given))
    else:
        protocol = _calibrated(benchmark, test, validation, defaults, options)
    # No choice of settings makes up for weights that have seen the answers.
    if trained := len(test.training_videos):
        tested = len({case.video for case in test.labelled})
        warning = f"THE MODEL WAS TRAINED ON {trained:,} of these {tested:,} videos, so the metrics are too high"
        if protocol.name == "cross-validated":
            protocol.name = "training-set"
            protocol.description = f"{warning}; {protocol.description}"
        else:
            protocol.description += f"; {warning}"
    return protocol


def _merged(*layers: Mapping[str, Any], origin: Path | str = "a setting") -> ScoringSettings:
    return validated(ScoringSettings, {name: value for layer in layers for name, value in layer.items()}, origin)


def _recorded_settings(benchmark: Benchmark, source: EvalSet, test: EvalSet, published: bool) -> dict[str, Any]:
    """Returns the settings that `predict` used for `source`, less those that were fitted on a tested video."""
    names = [*TRIGGER_SETTINGS]
    if source.summary.chosen is not None and not published:
        # Where a benchmark has its own smoothing, a model's stock settings do not displace the way that it is scored.
        names += [x for x in HIGHLIGHT_SETTINGS if x in source.summary.chosen or "smoothing" not in benchmark.defaults]
    used = {name: source.options[name] for name in names if name in source.options}
    stock = _merged(used).uncalibrated().model_dump() | {"smoothing": benchmark.defaults.get("smoothing", 0)}
    for fit in source.summary.fitted:
        fitted = [name for name in fit.settings if name in used and name in benchmark.settings]
        if published:
            used = {name: value for name, value in used.items() if name not in fit.settings}
        elif fitted and (seen := len(shared_videos(test.labelled, fit.videos))):
            used |= {name: stock[name] for name in fitted}
            note = f"predict's {', '.join(fitted)} are not used, since they were fitted on {seen:,} of these videos"
            if "threshold" in fitted:
                note += "; the replies did follow them, so metrics of replies may be too high"
            test.notes.append(note)
    return used


def _saved(benchmark: Benchmark, test: EvalSet, folder: Path, defaults: Mapping, given: Mapping) -> ScoringProtocol:
    stored, path = Calibration.read(folder), folder / Calibration.FILE
    if stored.fits:
        test.check_weights(path, stored.weights)
    fits = [fit for fit in stored.fits if fit.settings.keys() & set(benchmark.settings)]
    if seen := {video for fit in fits for video in shared_videos(test.labelled, fit.videos)}:
        raise UserError(
            f"{path} was fitted on {len(seen):,} of these videos, such as {min(seen)}; "
            f"score other videos, or use {option('protocol', 'calibrated')} to cross-validate"
        )
    settings = _merged(defaults, *(fit.settings for fit in fits), stored.usage, given, origin=path)
    return ScoringProtocol("saved", f"settings from {path}", settings)


def _calibrated(
    benchmark: Benchmark, test: EvalSet, validation: EvalSet | None, defaults: Mapping, options: ProtocolOptions
) -> ScoringProtocol:
    """Fits the settings that were not given: on the validation set, by cross-validation, or on the test set."""
    start = _merged(defaults, options.given, {"threshold_per_query": options.name == "published"})
    cases = _untested_cases(validation, test) if validation else test.labelled
    sweeps = [sweep for search in benchmark.searches if (sweep := Sweep(search, cases, start, options.given)).totals]
    videos = {video for sweep in sweeps for video in sweep.totals}
    if not videos:
        raise UserError("nothing to calibrate on: no item has both labels and frame scores in debug_data")
    used = [case for case in cases if case.video in videos]
    rates = {float(f"{float(case.prediction.fps):.3g}") for case in used if len(case.prediction.times) > 1}
    best, sizes = best_settings(sweeps), {sweep.target: math.prod(sweep.shape) for sweep in sweeps}
    fit = {
        "settings": best,
        "fps": rates.pop() if len(rates) == 1 else None,
        "searched": sizes,
        "videos": identities({case.video_and_path for case in used}),
    }
    settings = _merged(dict(start), best)
    search = "best of " + " and ".join(f"{size:,} settings for {target}" for target, size in sizes.items())
    if options.name == "published":
        return ScoringProtocol("published", f"FITTED ON THE TEST SET, so too high: the {search}", settings, fit=fit)
    if validation:
        return ScoringProtocol("validation", f"the {search} on {len(videos):,} other videos", settings, fit=fit)
    if len(videos) < 2:
        raise UserError(f"cross-validation needs two labelled videos or more; add some, or give {option('validation')}")
    order = np.random.default_rng(options.seed).permutation(sorted(videos)).tolist()
    folds = [set(order[first::FOLDS]) for first in range(min(FOLDS, len(order)))]
    by_video: dict[str, ScoringSettings] = {}
    for fold in folds:
        by_video |= dict.fromkeys(fold, _merged(dict(start), best_settings(sweeps, without=fold)))
    description = f"{len(folds)} folds by video, each scored with the others' {search}"
    return ScoringProtocol("cross-validated", description, settings, by_video, fit)


def _untested_cases(validation: EvalSet, test: EvalSet) -> list[Case]:
    """Returns the validation cases whose videos are not tested, and passes the validation's notes on to `test`."""
    notes = [*validation.notes]
    if missed := sum(case.missed for case in validation.labelled):
        notes.append(f"no prediction for {counted(missed, 'item')}")
    if trained := len(validation.training_videos):
        notes.append(f"the model was trained on {trained:,} of its videos, so the settings may not carry over")
    test.notes += [f"validation: {note}" for note in notes]
    tested = shared_videos(validation.labelled, identities({case.video_and_path for case in test.labelled}))
    cases = [case for case in validation.labelled if case.video not in tested]
    if tested and not cases:
        fix = f"use {option('protocol', 'calibrated')} alone to cross-validate"
        raise UserError(f"every validation video is also tested; {fix}")
    if dropped := len(validation.labelled) - len(cases):
        test.notes.append(f"{dropped:,} validation items were not fitted on: their videos are tested")
    return cases


def calibration_saver(folder: Path, fitted_on: EvalSet) -> Callable[[Fit], None]:
    """Checks the model before anything is fitted. Only this step opens a model, and so needs JAX."""
    from jaxstream.weights import load, runs

    checkpoint = fitted_on.options.get("checkpoint", "last") if (folder / runs.RECORD).exists() else "last"
    model = load.open_uncalibrated(folder, checkpoint)
    if fitted_on.summary.weights and not model.has_fingerprint(fitted_on.summary.weights):
        raise UserError(
            f"{option('save')}: the predictions were not made by the weights now in {folder}, so their settings would "
            "not suit it; predict with that model, or save into the one that made them"
        )
    return functools.partial(load.save_calibration, model, folder)
