"""Puts items beside their predictions, and scores them under a protocol."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jaxstream.errors import UserError, counted
from jaxstream.evaluation.benchmarks import BENCHMARKS, HIGHLIGHT_SETTINGS, TRIGGER_SETTINGS
from jaxstream.evaluation.case import Case, Figures
from jaxstream.evaluation.metrics.frames import uncertainty_metrics
from jaxstream.evaluation.metrics.replies import pairs_in_span
from jaxstream.evaluation.protocol import Protocol
from jaxstream.evaluation.report import Report, summarise

if TYPE_CHECKING:
    from jaxstream.evaluation.judge import Judge


def score(
    name: str,
    cases: Sequence[Case],
    protocol: Protocol,
    notes: Sequence[str] = (),
    degradation: str | None = None,
    judge: Judge | None = None,
    baseline: bool = True,
    seed: int = 0,
) -> Report:
    benchmark, random = BENCHMARKS[name], np.random.default_rng(seed)
    labelled = [case for case in cases if benchmark.suits(case)]
    notes = [*notes, *protocol.notes, *_shortfalls(name, labelled)]
    if len(labelled) < len(cases):
        notes.append(f"left out {counted(len(cases) - len(labelled), 'item')} with no labels for {name}")
    chance = [
        case if case.missed else replace(case, prediction=case.prediction.shuffled(random))
        for case in (labelled if baseline else [])
    ]
    verdicts = None
    if judge:
        verdicts = judge.rate(pair for case in labelled + chance for pairs in pairs_in_span(case) for pair in pairs)
        notes.append(f"the judge is {judge.model}; ratings by different judges do not compare")
    elif name == "magqa":
        notes.append("in_span_score needs --judge and --judge-model")
    if benchmark.note:
        notes.append(benchmark.note)

    def figures(case: Case) -> Figures:
        found = benchmark.score(replace(case, verdicts=verdicts), protocol.of(case))
        if "uncertainty" in case.prediction.scores and "relevance" in case.item.labels:
            found |= uncertainty_metrics(case.prediction.scores, {"relevance": case.labels("relevance")})
        return found

    summary = summarise(labelled, [*map(figures, labelled)], [*map(figures, chance)], seed)
    scored = any(case.prediction.scores for case in cases)
    shown = [one for one in benchmark.settings if scored and ("trigger_F1" in summary or one not in TRIGGER_SETTINGS)]
    if protocol.fit and "trigger_F1" in summary:
        notes.append("only trigger_F1 follows the fitted threshold; predict again for the replies that it gives")
    return Report(
        name,
        protocol.name,
        protocol.description,
        {one: getattr(protocol.scoring, one) for one in shown},
        degradation,
        len(cases),
        {str(case.item.id): str(case.prediction.error) for case in cases if case.missed},
        summary,
        notes,
    )


def check_scores(name: str, cases: Sequence[Case], origin: object) -> None:
    """Refuses predictions that lack what the benchmark ranks."""
    if name == "plain" or HIGHLIGHT_SETTINGS[0] not in BENCHMARKS[name].settings:
        return
    for case in cases:
        prediction = case.prediction
        submitted = name == "qvhighlights" and not (prediction.saliency is None and prediction.windows is None)
        if not (case.missed or submitted or "relevance" in prediction.scores):
            raise UserError(f"{origin}: item {case.item.id} has no relevance_score in debug_data, which {name} needs")


def _shortfalls(name: str, cases: Sequence[Case]) -> list[str]:
    """What the predictions leave uncovered, which the figures alone would not show."""
    notes, short, unseen, unscored = [], 0, 0, set()
    for case in (case for case in cases if not case.missed):
        prediction, labels = case.prediction, case.item.labels
        unscored |= labels.keys() - prediction.scores.keys()
        if len(prediction.times):
            ends = [track.end or case.item.duration or 0 for track in labels.values()]
            ends += [reply.span[0] if reply.span else reply.time or 0 for reply in case.item.replies]
            short += (len(prediction.times) + 1) / prediction.fps + 2 < max(ends, default=0)
        if name == "plain" and "relevance" in labels and "relevance" in prediction.scores:
            unseen += not (case.is_negative or (case.labels("relevance") > 0).any())
    if unseen:
        notes.append(f"no relevance figures for {counted(unseen, 'item')} whose moments cover no predicted frame")
    if short:
        notes.append(f"the frames of {counted(short, 'prediction')} end before the labels do")
    if unscored and name == "plain":
        notes.append(f"some predictions have no scores for the labels of: {', '.join(sorted(unscored))}")
    return notes
