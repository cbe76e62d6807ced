import math

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import average_precision_score

from jaxstream.config import Usage
from jaxstream.evaluation.metrics.frames import frame_metric_names, frame_metrics
from jaxstream.evaluation.metrics.ranking import average_precision, interpolated_ap, spearman
from jaxstream.evaluation.metrics.summaries import top5_ap
from jaxstream.evaluation.metrics.text import cider, meteor, words
from jaxstream.inference.policy import Trigger, highlight_score, smooth


@pytest.mark.parametrize("levels", [3, 10**9])
def test_rankings_agree_with_the_libraries(levels):
    random = np.random.default_rng(0)
    scores, truth = random.integers(levels, size=(10, 40)) / levels, random.integers(4, size=40)
    expected = [average_precision_score(truth > 1, row) for row in scores]
    assert average_precision(truth > 1, scores) == pytest.approx(expected)
    assert [spearman(truth, row) for row in scores] == pytest.approx([spearmanr(truth, row)[0] for row in scores])


def test_worked_precisions():
    positive, scores = np.array([0, 1, 1, 0, 0, 1], bool), -np.arange(6.0)
    assert interpolated_ap(positive, scores) == pytest.approx((2 / 3 + 2 / 3 + 3 / 6) / 3)
    assert top5_ap(positive, scores) == pytest.approx(((0 + 1 / 2) / 2 + (1 / 2 + 2 / 3) / 2) / 2)
    assert top5_ap(np.arange(6) == 5, scores) == 0


def test_frame_metrics():
    scores = {
        "informative": np.array([0.9, 0.8, 0.1, 1.0]),
        "relevance": np.array([0.0, 0.6, 0.5, 0.7]),
        "uncertainty": np.array([0.1, 0.4, 0.2, 0.3]),
    }
    labels = {"informative": np.array([0, 1, 0, np.nan]), "relevance": np.array([0, 0.2, 0.6, 1])}
    assert frame_metrics(scores, labels) == pytest.approx(
        {"informative_ap": 0.5, "relevance_ap": 5 / 6, "relevance_spearman": 0.8, "uncertainty_error_spearman": 1}
    )
    assert set(frame_metrics(scores, labels)) <= set(frame_metric_names(scores))
    for value in (0, 1, np.nan):
        assert frame_metrics(scores, {"informative": np.full(4, value)}) == {}
    assert math.isnan(frame_metrics({"informative": np.full(4, np.nan)}, labels)["informative_ap"])


def test_scores():
    scores = {"informative": 0.5, "relevance": 0.2, "uncertainty": np.array([0.1, 0.5])}
    assert highlight_score(scores, 0.7, 1, -2.9, 0.3) == pytest.approx([0.55, 0.55 + 2.9 * 0.2])
    assert smooth(np.array([3.0, 0, 0, 6]), 1).tolist() == [1.5, 1, 2, 3]
    assert smooth(np.array([3.0, 0]), 9).tolist() == [1.5, 1.5]


def test_a_trigger_with_several_thresholds():
    def fired(thresholds, **settings):
        trigger = Trigger(Usage(**settings), np.array(thresholds))
        frames = enumerate([0.5, 0.5, 0.75, 0.25, 1])
        return np.transpose([trigger(time, {"informative": value}) for time, value in frames]).tolist()

    assert fired([0.5]) == [[0, 0, 1, 0, 1]]
    assert fired([1, 2], trigger="total") == [[0, 0, 1, 0, 1], [0, 0, 0, 0, 1]]
    assert fired([0.1, 0.6], reply_gap=3) == [[1, 0, 0, 1, 0], [0, 0, 1, 0, 0]]


def test_text():
    assert words("Don't add 1/2 of Al's stir-fry, OK?") == (
        "do",
        "n't",
        "add",
        "1/2",
        "of",
        "al",
        "'s",
        "stir-fry",
        "ok",
    )
    cut, fry = words("cut four red onions"), words("fry them in oil")
    assert cider([(cut, cut), (fry, None)]) == pytest.approx(5)
    # Half of the words, one of three pairs, and nothing longer, all of equal weight.
    assert cider([(words("cut four green beans"), cut), (cut, fry)]) == pytest.approx(10 * (1 / 2 + 1 / 3) / 4 / 2)
    assert (meteor(cut, cut), meteor(cut, fry), meteor((), cut)) == (pytest.approx(1), 0, 0)
    precision, recall = 1.6 / 2, 1.6 / 4
    mean = precision * recall / (0.85 * precision + 0.15 * recall)
    assert meteor(words("red onion"), cut) == pytest.approx(mean * (1 - 0.6 * 0.5**0.2))
