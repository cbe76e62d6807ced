"""Scores the predictions, and reports each metric's mean with an interval and a baseline."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxstream.errors import counted, option
from jaxstream.evaluation.benchmarks import BENCHMARKS, TRIGGER_SETTINGS, Metrics
from jaxstream.evaluation.cases import Case
from jaxstream.evaluation.judge import Judge
from jaxstream.evaluation.metrics.frames import uncertainty_metrics
from jaxstream.evaluation.protocol import EvalSet, ScoringProtocol

RESAMPLES = 1000
UNSCALED = ("spearman", "kendall", "replies", "captions", "in_span_score", "negative_peak")
"""A metric whose name has one of these endings is not a percentage."""


@dataclass(frozen=True)
class MetricSummary:
    value: float
    interval: tuple[float, float] | None
    """The 95% interval comes from resampling whole videos, so a single video has none."""
    random: float | None
    items: int


@dataclass(frozen=True)
class Report:
    """The names of the fields are the keys that `--json` prints."""

    benchmark: str
    protocol: str
    description: str
    settings: Mapping[str, Any]
    degradation: str | None
    items: int
    missing: Mapping[str, str]
    """This says, by id, why an item has no prediction."""
    figures: Mapping[str, MetricSummary]
    notes: Sequence[str]

    def table(self) -> str:
        lines = [f"{self.benchmark}: {counted(self.items, 'item')}", f"protocol: {self.protocol} ({self.description})"]
        if self.settings:
            has_folds = self.protocol in ("cross-validated", "training-set")
            shown = " ".join(f"{name}={_format_setting(value)}" for name, value in self.settings.items())
            lines.append(f"settings fitted on all folds: {shown}" if has_folds else f"settings: {shown}")
        if self.degradation:
            lines.append(f"frames degraded by: {self.degradation}")
        rows = [("metric", "value", "95% interval", "random", "items")]
        for name, metric in self.figures.items():
            form = "{:.3f}" if name.endswith(UNSCALED) else "{:.2f}"
            interval = " to ".join(map(form.format, metric.interval or ()))
            random = "" if metric.random is None else form.format(metric.random)
            rows.append((name, form.format(metric.value), interval, random, f"{metric.items:,}"))
        if self.figures:
            first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
            lines += ["", *("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)]
        notes = list(self.notes)
        if self.missing:
            some = "; ".join(f"{id}: {cause}" for id, cause in list(self.missing.items())[:3])
            count = counted(len(self.missing), "item")
            notes.insert(0, f"no prediction for {count}, counted as missed, such as {some}")
        if notes:
            lines += ["", *(f"note: {note}" for note in notes)]
        return "\n".join(lines)


def _format_setting(value: Any) -> str:
    if isinstance(value, tuple):
        return "+".join(value)
    return f"{value:g}" if isinstance(value, float) else str(value)


def make_report(
    name: str, test: EvalSet, protocol: ScoringProtocol, judge: Judge | None, baseline: bool, seed: int
) -> Report:
    benchmark, cases = BENCHMARKS[name], test.labelled
    rng = np.random.default_rng(seed)
    random_cases = [replace(case, prediction=case.prediction.randomized(rng)) for case in cases if baseline]
    notes = [*test.notes, *_coverage_notes(name, test)]
    verdicts = None
    if judge:
        verdicts = judge.rate(pair for case in cases + random_cases for pairs in case.pairs_in_span() for pair in pairs)
        notes.append(f"the judge is {judge.model}; ratings by different judges do not compare")
    elif name == "magqa":
        notes.append(f"in_span_score needs {option('judge')} and {option('judge_model')}")
    elif name == "youcook2":
        notes.append("SODA_c uses METEOR without synonyms or paraphrases, so it differs from the Java tool's")

    def measure(case: Case) -> Metrics:
        metrics = benchmark.metrics(replace(case, verdicts=verdicts), protocol.settings_for(case))
        if "uncertainty" in case.prediction.scores and "relevance" in case.item.labels:
            metrics |= uncertainty_metrics(case.prediction.scores, case.labels())
        return metrics

    summary = _summarize(cases, [*map(measure, cases)], [*map(measure, random_cases)], seed)
    shown = benchmark.settings if any(case.prediction.scores for case in test.cases) else ()
    if "trigger_F1" not in summary:
        shown = tuple(setting for setting in shown if setting not in TRIGGER_SETTINGS)
    elif protocol.fit:
        notes.append("only trigger_F1 follows the fitted threshold; predict again for the replies that it gives")
    settings = {setting: getattr(protocol.settings, setting) for setting in shown}
    missing = {str(case.item.id): str(case.prediction.error) for case in test.cases if case.missed}
    degrade = test.options.get("degrade")
    return Report(
        name, protocol.name, protocol.description, settings, degrade, len(test.cases), missing, summary, notes
    )


def _coverage_notes(name: str, test: EvalSet) -> Iterator[str]:
    """Says what the predictions leave uncovered, which the metrics alone would not show."""
    short, unseen, unscored = 0, 0, set()
    for case in (case for case in test.labelled if not case.missed):
        prediction, labels = case.prediction, case.item.labels
        unscored |= labels.keys() - prediction.scores.keys()
        if len(prediction.times):
            ends = [track.end or case.item.duration or 0 for track in labels.values()]
            ends += [reply.span[0] if reply.span else reply.time or 0 for reply in case.item.replies]
            short += (len(prediction.times) + 1) / prediction.fps + 2 < max(ends, default=0)
        if name == "plain" and "relevance" in labels and "relevance" in prediction.scores:
            unseen += not (labels["relevance"].is_all_zero or (case.labels() > 0).any())
    if unseen:
        yield f"no relevance metrics for {counted(unseen, 'item')} whose moments cover no predicted frame"
    if short:
        yield f"the frames of {counted(short, 'prediction')} end before the labels do"
    if unscored and name == "plain":
        yield f"some predictions have no scores for the labels of: {', '.join(sorted(unscored))}"
    if unlabelled := len(test.cases) - len(test.labelled):
        yield f"left out {counted(unlabelled, 'item')} with no labels for {name}"


def _summarize(
    cases: Sequence[Case], rows: Sequence[Metrics], baseline: Sequence[Metrics], seed: int
) -> dict[str, MetricSummary]:
    """Averages each metric over the cases that have it. A metric that only misses have was never predicted."""
    answered = [row for case, row in zip(cases, rows, strict=True) if not case.missed]
    names = dict.fromkeys(name for row in sorted(answered, key=len, reverse=True) for name in row)
    if not names:
        return {}
    videos = np.unique([case.video for case in cases], return_inverse=True)[1]
    count = videos.max() + 1
    draws = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), RESAMPLES).astype(float)
    summary = {}
    for name in names:
        scale = 1 if name.endswith(UNSCALED) else 100
        owners = videos[[name in row for row in rows]]
        values = scale * np.array([row[name] for row in rows if name in row], float)
        sums, sizes = (draws @ np.bincount(owners, weights, count) for weights in (values, None))
        low, high = np.percentile(sums[sizes > 0] / sizes[sizes > 0], (2.5, 97.5))
        interval = (float(low), float(high)) if len(set(owners)) > 1 else None
        random = [scale * row[name] for row in baseline if name in row]
        random_mean = float(np.mean(random)) if random else None
        summary[name] = MetricSummary(float(values.mean()), interval, random_mean, len(values))
    return summary
