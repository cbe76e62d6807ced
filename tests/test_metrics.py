import math

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import average_precision_score

from jaxstream.config import Usage
from jaxstream.evaluation.metrics.frames import (
    average_precision,
    frame_metric_names,
    frame_metrics,
    interpolated_ap,
    spearman,
    top5_ap,
)
from jaxstream.evaluation.metrics.text import cider, meteor, same_words, tokenize
from jaxstream.inference.moments import highlight_score, smooth
from jaxstream.inference.trigger import Trigger


@pytest.mark.parametrize("levels", [3, 10**9])
def test_rankings_agree_with_the_libraries(levels):
    rng = np.random.default_rng(0)
    scores, truth = rng.integers(levels, size=(10, 40)) / levels, rng.integers(4, size=40)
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
    assert tokenize("Don't add 1/2 of Al's stir-fry, OK?") == (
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
    cut, fry = "cut four red onions", "fry them in oil"
    assert cider([(cut, cut), (fry, None)]) == pytest.approx(5)
    # Half of the words, one of three pairs, and nothing longer, all of equal weight.
    assert cider([("cut four green beans", cut), (cut, fry)]) == pytest.approx(10 * (1 / 2 + 1 / 3) / 4 / 2)
    assert (meteor(cut, cut), meteor(cut, fry), meteor("", cut)) == (pytest.approx(1), 0, 0)
    precision, recall = 1.6 / 2, 1.6 / 4
    mean = precision * recall / (0.85 * precision + 0.15 * recall)
    assert meteor("red onion", cut) == pytest.approx(mean * (1 - 0.6 * 0.5**0.2))
    assert same_words("(B) Four.", "b: four") and not same_words("four", "fours")


# Each row holds a caption, its reference, METEOR with exact and stem matches only, and the full METEOR.
# The values are from pycocoevalcap 1.2 on OpenJDK 11. Both texts went through its `PTBTokenizer`, and then to
# `Cider().compute_score` and `Meteor().compute_score`. The first METEOR is from the jar in that package:
#   java -jar meteor-1.5.jar CAPTIONS REFERENCES -l en -norm -m "exact stem" -w "1.0 0.6"
CAPTIONS = [
    ("cut four red onions", "cut four red onions", 1.000000, 1.000000),
    ("Add the onions to the pan.", "add onion and garlic to a hot pan", 0.205848, 0.163743),
    (
        "pour the sauce over the noodles and mix well",
        "mix the noodles well and pour the sauce over them",
        0.411340,
        0.411340,
    ),
    ("A man is slicing tomatoes on a board.", "the man slices a tomato on the cutting board", 0.263570, 0.221561),
    ("fry the potatoes until golden", "the potato is fried until it is golden", 0.290521, 0.245352),
    ("the dog chases the ball and the cat chases the dog", "the cat chases the ball", 0.430090, 0.430090),
    ("Stir-fry the beef, then add 1/2 cup of water!", "stir fry the beef and add 1/2 cup water", 0.502382, 0.502382),
    ("Don't let the chef's sauce boil.", "the chef doesn't let the sauce boil", 0.396689, 0.396689),
    ("bake at 350 degrees for 2.5 hours", "bake for 2.5 hours at 350 degrees", 0.493527, 0.493527),
    ("A woman quickly opens the door", "a lady opens a door fast", 0.200000, 0.293131),
    ("two kids are playing soccer in the park", "two children play football at a park", 0.153135, 0.339613),
    ("the goalkeeper saves a penalty", "whisk eggs with sugar", 0.000000, 0.000000),
    ("serve", "garnish with parsley and serve on a warm plate with rice and a slice of lemon", 0.043400, 0.043400),
    (
        "He said, \"it's ready\" (finally); we're eating...",
        "he says that it is finally ready and we eat",
        0.234146,
        0.272730,
    ),
    ("season with salt & pepper", "season the chicken with salt and pepper", 0.294930, 0.294930),
    ("mixing the chopped berries carefully", "carefully mix and chop the berry", 0.271480, 0.115523),
    (
        "a person is sitting on a sofa watching TV",
        "someone sits on the couch and watches television",
        0.113222,
        0.197558,
    ),
    ("put the dough in the oven", "place the dough into the oven", 0.318446, 0.392033),
    ("the the the pan", "heat the pan", 0.278931, 0.278931),
    (
        "people walk across the street while cars wait",
        "cars are waiting while people walked across a street",
        0.349554,
        0.406095,
    ),
    ("Sauté the jalapeños in 2 tbsp. of oil", "sauté jalapeños in oil", 0.387096, 0.387096),
    ("a large number of birds fly away", "many birds are flying away", 0.256216, 0.288680),
    ("you cannot see the U.S. flag at 3:30", "you can not see the flag", 0.444940, 0.444940),
    ("The player scores in the last minute", "in the last minute the player scores", 0.532978, 0.532978),
]
MEAN_CIDER = 2.4951109082669003


def test_cider_agrees_with_pycocoevalcap():
    assert cider([row[:2] for row in CAPTIONS]) == pytest.approx(MEAN_CIDER, abs=1e-12)


def test_meteor_agrees_with_the_java_tool_on_exact_and_stem_matches():
    assert [meteor(*row[:2]) for row in CAPTIONS] == pytest.approx([row[2] for row in CAPTIONS], abs=1e-6)


def test_the_gap_to_the_full_meteor_is_the_documented_one():
    ours = 100 * np.array([meteor(*row[:2]) for row in CAPTIONS])
    full = 100 * np.array([row[3] for row in CAPTIONS])
    assert [ours.mean(), full.mean(), np.abs(full - ours).max()] == pytest.approx([32.80, 33.97, 18.65], abs=0.005)
