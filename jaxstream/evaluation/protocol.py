"""Which settings score which item, and where those settings came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxstream.config import validated
from jaxstream.errors import UserError
from jaxstream.evaluation.benchmarks import HIGHLIGHT_SETTINGS, TRIGGER_SETTINGS, Benchmark
from jaxstream.evaluation.calibration import fitted, folds, sweep
from jaxstream.evaluation.case import Case, Scoring
from jaxstream.evaluation.overlap import among, videos_of

if TYPE_CHECKING:
    from jaxstream.evaluation.prediction_files import Recorded


@dataclass(frozen=True)
class Protocol:
    name: str
    description: str
    scoring: Scoring
    """The settings to keep. Under cross-validation they are fitted on all videos, and score none."""
    by_video: Mapping[str, Scoring] = field(default_factory=dict)
    fit: Mapping[str, Any] = field(default_factory=dict)
    """The fitted `settings`, the `videos` and `fps` they were fitted on, and the size of the grid for each target."""
    notes: Sequence[str] = ()

    def of(self, case: Case) -> Scoring:
        return self.by_video.get(case.video, self.scoring)


def scoring_with(*settings: Mapping[str, Any], origin: Path | str = "a setting") -> Scoring:
    return validated(Scoring, {name: value for some in settings for name, value in some.items()}, origin)


def predicted_with(
    benchmark: Benchmark, recorded: Recorded, tested: Sequence[Case], published: bool
) -> tuple[Benchmark, list[str]]:
    """The benchmark with the settings that `predict` used as its defaults, less those fitted on a tested video."""
    options, notes = dict(recorded.options), []
    # Where a benchmark has its own smoothing, a model's stock settings do not displace the way that it is scored.
    chosen = (recorded.chosen or ()) if "smoothing" in benchmark.defaults else options
    scored_with = [] if published or recorded.chosen is None else [x for x in HIGHLIGHT_SETTINGS if x in chosen]
    used = {name: options[name] for name in (*TRIGGER_SETTINGS, *scored_with) if options.get(name, []) != []}
    plain = scoring_with(used).uncalibrated().model_dump() | {"smoothing": benchmark.defaults.get("smoothing", 0)}
    for fit in recorded.fitted:
        if published:
            used = {name: value for name, value in used.items() if name not in fit.settings}
        elif names := [name for name in fit.settings if name in used and name in benchmark.settings]:
            if not (seen := among(tested, fit.videos)):
                continue
            used |= {name: plain[name] for name in names}
            notes.append(
                f"predict's {', '.join(names)} are not used, since they were fitted on {len(seen):,} of these videos"
                + "; the replies did follow them, so figures of replies may be too high" * ("threshold" in names)
            )
    return benchmark._replace(defaults={**benchmark.defaults, **used}), notes


def on_training_videos(protocol: Protocol, trained: int, videos: int) -> Protocol:
    """No choice of settings makes up for weights that have seen the answers."""
    warning = f"THE MODEL WAS TRAINED ON {trained:,} of these {videos:,} videos, so the figures are too high"
    if protocol.name == "cross-validated":
        return replace(protocol, name="training-set", description=f"{warning}; {protocol.description}")
    return replace(protocol, description=f"{protocol.description}; {warning}")


def fixed(benchmark: Benchmark, given: Mapping[str, Any]) -> Protocol:
    return Protocol("fixed", "nothing was fitted here", scoring_with(benchmark.defaults, given))


def calibrated(
    benchmark: Benchmark,
    given: Mapping[str, Any],
    cases: Sequence[Case],
    validation: Sequence[Case] | None,
    published: bool,
    seed: int,
) -> Protocol:
    """Fits the settings that are not `given`: on `validation`, by cross-validation, or on the test set."""
    given = {**given, "threshold_per_query": published}
    start, notes = scoring_with(benchmark.defaults, given), []
    tested = among(validation, videos_of(cases)) if validation else set()
    pool = cases if validation is None else [case for case in validation if case.video not in tested]
    if validation is not None and len(pool) < len(validation):
        if not pool:
            raise UserError("every validation video is also tested; use --calibrate alone to cross-validate")
        notes.append(f"{len(validation) - len(pool):,} validation items were not fitted on: their videos are tested")
    sweeps = [found for search in benchmark.searches if (found := sweep(search, pool, start, given)).totals]
    videos = sorted({video for found in sweeps for video in found.totals})
    if not videos:
        raise UserError("nothing to calibrate on: no item has both labels and frame scores in debug_data")
    settings = fitted(sweeps)
    used = [case for case in pool if any(case.video in found.totals for found in sweeps)]
    rates = {float(f"{float(case.prediction.fps):.3g}") for case in used if len(case.prediction.times) > 1}
    fit = {
        "settings": settings,
        "fps": rates.pop() if len(rates) == 1 else None,
        "searched": {found.target: found.size for found in sweeps},
        "videos": videos_of(used),
    }
    searched = " and ".join(f"{found.size:,} settings for {found.target}" for found in sweeps)
    scoring = scoring_with(dict(start), settings)
    by_video: dict[str, Scoring] = {}
    if published:
        name, description = "published", f"FITTED ON THE TEST SET, so too high: the best of {searched}"
    elif validation is not None:
        name, description = "validation", f"the best of {searched} on {len(videos):,} other videos"
    elif len(videos) < 2:
        raise UserError("cross-validation needs two labelled videos or more; add some, or give --validation")
    else:
        parts = folds(videos, seed)
        name, description = (
            "cross-validated",
            f"{len(parts)} folds by video, each scored with the others' best of {searched}",
        )
        for part in parts:
            by_video |= dict.fromkeys(part, scoring_with(dict(start), fitted(sweeps, without=part)))
    return Protocol(name, description, scoring, by_video, fit, notes)


def saved(
    benchmark: Benchmark,
    given: Mapping[str, Any],
    cases: Sequence[Case],
    path: Path,
    usage: Mapping[str, Any],
    fits: Sequence[Mapping[str, Any]],
) -> Protocol:
    """The `usage` and `fits` that an earlier calibration left in the file `path`."""
    fits = [fit for fit in fits if fit["settings"].keys() & set(benchmark.settings)]
    if seen := {video for fit in fits for video in among(cases, fit["videos"])}:
        raise UserError(
            f"{path} was fitted on {len(seen):,} of these videos, such as {min(seen)}; "
            "score other videos, or use --calibrate to cross-validate"
        )
    settings = [benchmark.defaults, *(fit["settings"] for fit in fits), usage, given]
    return Protocol("saved", f"settings from {path}", scoring_with(*settings, origin=path))
