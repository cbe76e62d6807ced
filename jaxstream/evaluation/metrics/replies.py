"""MAGQA, and the plain format's messages: whether replies come in time and say the right thing."""

from collections.abc import Sequence

import numpy as np

from jaxstream.evaluation.case import Case, Figures, Pair, Scoring
from jaxstream.evaluation.metrics.ranking import f1
from jaxstream.evaluation.metrics.text import meteor, words
from jaxstream.inference.policy import Trigger

LEEWAY_SECONDS = 2
"""How far from its time a reply may come, where the truth gives no span."""


def magqa(case: Case, scoring: Scoring) -> Figures:
    figures = {}
    if case.verdicts is not None:
        ratings = [[case.verdicts[pair] for pair in pairs] or [1] for pairs in pairs_in_span(case)]
        figures["in_span_score"] = float(np.mean([np.mean(rating) for rating in ratings]))
    texts = [reply.text for reply in case.prediction.replies]
    return figures | {"replies": len(texts), "distinct_replies": len(set(texts))} | _timing(case, scoring)


def timed_replies(case: Case, scoring: Scoring) -> Figures:
    likeness = [
        np.mean([meteor(words(reply), words(answer)) for _, answer, reply in pairs] or [0])
        for pairs in pairs_in_span(case)
    ]
    return _timing(case, scoring) | {"reply_meteor": float(np.mean(likeness))}


def text_reply(case: Case) -> Figures:
    replies, answer = case.prediction.replies, words(case.item.replies[-1].text)
    reply = words(replies[-1].text) if replies else None
    return {"text_match": float(reply == answer), "text_meteor": meteor(reply or (), answer)}


def answer_spans(case: Case) -> np.ndarray:
    spans = [
        answer.span or ((answer.time or 0) - LEEWAY_SECONDS, (answer.time or 0) + LEEWAY_SECONDS)
        for answer in case.item.replies
    ]
    return np.array(spans, float).reshape(-1, 2)


def pairs_in_span(case: Case) -> list[list[Pair]]:
    """For each answer, the replies within its span, under the question that then stood."""
    asked, pairs = case.item.prompt(), []
    for answer, (start, end) in zip(case.item.replies, answer_spans(case), strict=True):
        questions = [said.text for said in asked if said is asked[0] or (said.time or 0) <= end] or [""]
        within = [reply for reply in case.prediction.replies if start <= (reply.time or 0) <= end]
        pairs.append([(questions[-1], answer.text, reply.text) for reply in within])
    return pairs


def trigger_times(case: Case, scoring: Scoring, thresholds: Sequence[float]) -> list[np.ndarray] | None:
    """When the stored scores would call for replies at each threshold. None if they lack a head."""
    prediction = case.prediction
    if case.missed:
        return [prediction.times for _ in thresholds]
    if not set(scoring.trigger_heads) <= prediction.scores.keys():
        return None
    trigger, heads = Trigger(scoring, np.array(thresholds)), scoring.trigger_heads
    frames = zip(prediction.times.tolist(), *(prediction.scores[head].tolist() for head in heads), strict=True)
    fires = np.array([trigger(time, dict(zip(heads, scores, strict=True))) for time, *scores in frames])
    return [prediction.times[row] for row in fires.T]


def timing_f1(case: Case, times: np.ndarray) -> float:
    """A hit is an answer's span with a reply of its own. Any further reply is a false alarm."""
    spans, free = answer_spans(case), sorted(times)
    for start, end in spans[np.argsort(spans[:, 1])]:
        if within := [time for time in free if start <= time <= end]:
            free.remove(within[0])
    return float(f1(len(times) - len(free), len(times), len(spans)))


def _timing(case: Case, scoring: Scoring) -> Figures:
    figures = {"reply_F1": timing_f1(case, np.array([reply.time or 0 for reply in case.prediction.replies]))}
    if (times := trigger_times(case, scoring, [scoring.threshold])) is not None:
        figures["trigger_F1"] = timing_f1(case, times[0])
    return figures
