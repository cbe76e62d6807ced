"""CIDEr, METEOR and SODA_c, without Java. docs/evaluation.md says how close they are to the published tools."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from jaxstream.evaluation.metrics.frames import f1

Tokens = tuple[str, ...]

MAX_NGRAM = 4
LENGTH_SIGMA = 6

# These are METEOR 1.5's parameters for English.
RECALL_WEIGHT, PENALTY_POWER, MAX_PENALTY, CONTENT_WEIGHT, STEM_WEIGHT = 0.85, 0.2, 0.6, 0.75, 0.6
BEAM_SIZE = 40
FUNCTION_WORDS = frozenset(
    re.findall(
        r"\S+",
        """$ ' ( ) : 's 't a about after all also an and are as at be been but by can could first for from had has have
        he her his i if in into is it its last more new no not of on one or other out over people s said she so some
        than that the their there they this time to two up was we were what when which who will with would year years
        you""",
    )
)

_CLITIC = r"'(?:s|re|ve|ll|d|m)\b"
_ACRONYM = r"\b(?:[a-z]\.){2,}"
_WORD = r"\w+(?:(?:[-/']|(?<=\d)[.,:](?=\d))\w+)*"


@functools.lru_cache(maxsize=2**16)
def tokenize(text: str) -> Tokens:
    """Follows pycocoevalcap: `don't` is two tokens and `1/2` is one, and punctuation goes but brackets stay."""
    text = re.sub(rf"(?<=\w)(n't|{_CLITIC})|(?<=\bcan)not\b", r" \g<0>", text.lower().replace("’", "'"))
    return tuple(re.findall(rf"{_CLITIC}|{_ACRONYM}|{_WORD}|[&%$()\[\]{{}}]", text))


def same_words(first: str, second: str) -> bool:
    """Ignores case and punctuation, brackets included."""
    ours, theirs = ([token for token in tokenize(text) if token not in "()[]{}"] for text in (first, second))
    return ours == theirs


def cider(pairs: Sequence[tuple[str, str | None]]) -> float:
    """Returns the mean CIDEr-D of (caption, reference) pairs. A caption with no reference scores 0."""
    counts = [(_ngrams(caption), _ngrams(reference)) for caption, reference in pairs if reference is not None]
    frequency = Counter(ngram for _, reference in counts for order in reference for ngram in order)

    def tf_idf(ngrams: Counter[Tokens]) -> dict[Tokens, float]:
        return {ngram: n * math.log(len(pairs) / max(frequency[ngram], 1)) for ngram, n in ngrams.items()}

    total = 0.0
    for caption, reference in counts:
        gap = caption[1].total() - reference[1].total()
        for ours, theirs in zip(map(tf_idf, caption), map(tf_idf, reference), strict=True):
            if scale := math.hypot(*ours.values()) * math.hypot(*theirs.values()):
                shared = sum(min(ours[ngram], theirs[ngram]) * theirs[ngram] for ngram in ours if ngram in theirs)
                total += shared / scale * math.exp(-(gap**2) / (2 * LENGTH_SIGMA**2))
    return 10 * total / MAX_NGRAM / max(len(pairs), 1)


def dense_cider(matched: np.ndarray, captions: Sequence[str], references: Sequence[str]) -> float:
    """Pairs each caption with every reference that its row of `matched` marks."""
    pairs: list[tuple[str, str | None]] = []
    for caption, row in zip(captions, matched, strict=True):
        pairs += [(caption, reference) for reference in itertools.compress(references, row)] or [(caption, None)]
    return cider(pairs)


def soda_c(ious: np.ndarray, captions: Sequence[str], references: Sequence[str]) -> float:
    """Returns the F-measure of the best matching that keeps the captions and the references in order."""
    gains = np.zeros(ious.shape)
    for ours, theirs in np.argwhere(ious):
        # The published tool gives METEOR the true caption as its hypothesis.
        gains[ours, theirs] = ious[ours, theirs] * meteor(references[theirs], captions[ours])
    best = np.zeros(len(references) + 1)
    for row in gains:
        best[1:] = np.maximum.accumulate(np.maximum(best[1:], best[:-1] + row))
    return f1(best[-1], len(captions), len(references))


def meteor(hypothesis: str, reference: str) -> float:
    """This is METEOR 1.5 with its exact and stem matchers. It knows no synonyms or paraphrases."""
    ours, theirs = _meteor_tokens(hypothesis), _meteor_tokens(reference)
    matches, chunks = _align(ours, theirs)
    if not matches:
        return 0.0
    credit = {(i, j): 1 if ours[i] == theirs[j] else STEM_WEIGHT for i, j in matches.items()}
    precision = sum(x * _weight(ours[i]) for (i, _), x in credit.items()) / sum(map(_weight, ours))
    recall = sum(x * _weight(theirs[j]) for (_, j), x in credit.items()) / sum(map(_weight, theirs))
    is_whole = chunks == 1 and len(matches) == len(ours) == len(theirs)
    penalty = 0 if is_whole else MAX_PENALTY * (chunks / len(matches)) ** PENALTY_POWER
    return precision * recall / (RECALL_WEIGHT * precision + (1 - RECALL_WEIGHT) * recall) * (1 - penalty)


def _align(hypothesis: Tokens, reference: Tokens) -> tuple[dict[int, int], int]:
    """Returns each matched word's position in the reference, and the number of chunks that the matches form.

    As in the tool, a beam search looks for the most exact matches, and then for the fewest chunks.
    """
    ours, theirs = [*map(_stem, hypothesis)], [*map(_stem, reference)]
    beam: list[tuple[int, int, dict[int, int]]] = [(0, 0, {})]
    for j, stem in enumerate(theirs):
        if stem not in ours:
            continue
        candidates = [i for i, other in enumerate(ours) if other == stem]
        is_unambiguous = len(candidates) == theirs.count(stem) == 1
        grown = []
        for exact, chunks, matches in beam:
            for i in candidates:
                if i not in matches:
                    opens_chunk = matches.get(i - 1) != j - 1
                    grown.append((exact + (hypothesis[i] == reference[j]), chunks + opens_chunk, matches | {i: j}))
            if not is_unambiguous:
                grown.append((exact, chunks, matches))
        beam = sorted(grown, key=lambda path: (-path[0], path[1]))[:BEAM_SIZE]
    _, chunks, matches = beam[0]
    return matches, chunks


@functools.lru_cache(maxsize=2**12)
def _ngrams(text: str) -> list[Counter[Tokens]]:
    tokens = tokenize(text)
    return [Counter(tokens[i : i + n] for i in range(len(tokens) - n + 1)) for n in range(1, MAX_NGRAM + 1)]


@functools.lru_cache(maxsize=2**16)
def _meteor_tokens(text: str) -> Tokens:
    """METEOR splits the tokens again at hyphens, slashes, colons and apostrophes, and reads `u.s.` as `us`."""
    text = re.sub(_ACRONYM, lambda found: found[0].replace(".", ""), " ".join(tokenize(text)))
    return tuple(re.findall(r"(?<=[a-z])'[a-z]+|\w+(?:[.,]\w+)*|[^\s-]", text))


@functools.lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    import snowballstemmer  # This loads every language's stemmer, and most benchmarks need none.

    return snowballstemmer.stemmer("english").stemWord(word)


def _weight(word: str) -> float:
    return 1 - CONTENT_WEIGHT if word in FUNCTION_WORDS else CONTENT_WEIGHT
