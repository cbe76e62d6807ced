"""How alike two captions are, without Java. docs/evaluation.md says where that changes a figure."""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence

Words = tuple[str, ...]

LONGEST_GRAM = 4
LENGTH_SIGMA = 6

# METEOR 1.5's parameters for English.
RECALL_WEIGHT, PENALTY_POWER, MOST_PENALTY, CONTENT_WEIGHT, STEM_WEIGHT = 0.85, 0.2, 0.6, 0.75, 0.6
FUNCTION_WORDS = frozenset(
    re.findall(
        r"\S+",
        """a about after all also an and are as at be been but by can for from had has have he her his i if in
        into is it its more no not of on one or other out over 's she so some than that the their them there
        they this to two up was we were what when which who will with would you""",
    )
)


@functools.lru_cache(maxsize=2**16)
def words(text: str) -> Words:
    """Lower case, without punctuation. As in the Penn Treebank, `don't` is two words and `1/2` one."""
    text = re.sub(r"(?<=\w)(n't|'(?:s|re|ve|ll|d|m))\b", r" \1", text.lower().replace("’", "'"))
    return tuple(re.findall(r"'(?:s|re|ve|ll|d|m)\b|\w+(?:(?:[-/']|(?<=\d)[.,:](?=\d))\w+)*|[&%$]", text))


def cider(pairs: Sequence[tuple[Words, Words | None]]) -> float:
    """Mean CIDEr-D of (caption, reference) pairs, with frequencies from these references. None scores 0."""
    counts = [(_grams(caption), _grams(reference)) for caption, reference in pairs if reference is not None]
    frequency = Counter(gram for _, reference in counts for order in reference for gram in order)

    def weighted(grams: Counter[Words]) -> dict[Words, float]:
        return {gram: n * math.log(len(pairs) / max(frequency[gram], 1)) for gram, n in grams.items()}

    total = 0.0
    for caption, reference in counts:
        gap = caption[1].total() - reference[1].total()
        for ours, theirs in zip(map(weighted, caption), map(weighted, reference), strict=True):
            if scale := math.hypot(*ours.values()) * math.hypot(*theirs.values()):
                shared = sum(min(ours[gram], theirs[gram]) * theirs[gram] for gram in ours if gram in theirs)
                total += shared / scale * math.exp(-(gap**2) / (2 * LENGTH_SIGMA**2))
    return 10 * total / LONGEST_GRAM / max(len(pairs), 1)


@functools.lru_cache(maxsize=2**12)
def _grams(text: Words) -> list[Counter[Words]]:
    return [
        Counter(text[start : start + length] for start in range(len(text) - length + 1))
        for length in range(1, LONGEST_GRAM + 1)
    ]


def meteor(hypothesis: Words, reference: Words) -> float:
    """METEOR 1.5's formula over equal words and equal stems. It knows no synonyms or paraphrases."""
    matches = _align(hypothesis, reference)
    if not matches:
        return 0.0
    credit = {(i, j): 1 if hypothesis[i] == reference[j] else STEM_WEIGHT for i, j in matches}
    precision = sum(x * _weight(hypothesis[i]) for (i, _), x in credit.items()) / sum(map(_weight, hypothesis))
    recall = sum(x * _weight(reference[j]) for (_, j), x in credit.items()) / sum(map(_weight, reference))
    chunks = sum((i - 1, j - 1) not in matches for i, j in matches)
    whole = chunks == 1 and len(matches) == len(hypothesis) == len(reference)
    penalty = 0 if whole else MOST_PENALTY * (chunks / len(matches)) ** PENALTY_POWER
    return precision * recall / (RECALL_WEIGHT * precision + (1 - RECALL_WEIGHT) * recall) * (1 - penalty)


def _align(hypothesis: Words, reference: Words) -> set[tuple[int, int]]:
    """Pairs of positions. Long runs are taken first, which keeps the chunks few."""
    ours, theirs = [*map(_stem, hypothesis)], [*map(_stem, reference)]
    free = {(i, j) for i, word in enumerate(ours) for j, other in enumerate(theirs) if word == other}
    matches: set[tuple[int, int]] = set()
    while free:
        runs: dict[tuple[int, int], int] = {}
        for i, j in sorted(free):
            runs[i, j] = runs.get((i - 1, j - 1), 0) + 1
        i, j = max(runs, key=lambda end: (runs[end], hypothesis[end[0]] == reference[end[1]]))
        length = runs[i, j]
        matches |= {(i - back, j - back) for back in range(length)}
        free = {(a, b) for a, b in free if not (i - length < a <= i or j - length < b <= j)}
    return matches


@functools.lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    return re.sub(r"(?<=\w{3})(?:ing|ed|es|e|(?<!s)s)$", "", re.sub(r"(\w)\1(ing|ed)$", r"\1\2", word))


def _weight(word: str) -> float:
    return 1 - CONTENT_WEIGHT if word in FUNCTION_WORDS else CONTENT_WEIGHT
