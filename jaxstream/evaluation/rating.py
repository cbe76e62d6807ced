"""Finds the rating in a judge's answer, and never guesses one."""

import re

_NUMBER = r"(?<![\w./-])(\d+(?:\.\d+)?)(?: ?(?:/|out of) ?5)?"
# A number that a noun follows counts something, as in "it misses 1 detail".
_ENDS_CLAUSE = r"(?= *(?:$|[.,;:!)\]}(–—-](?!\d)|(?:because|since|as|but)\b))"
_LABEL = (
    r"(?:\b(?:rating|score|grade|verdict)(?: is| of)?|^(?:final |my )?answer(?=:)"
    r"|\bI(?: would| will|d|ll)? (?:rate|give|score|say)(?: it| this)?(?: the)?(?: reply)?(?: as)?)[\s:=]*(?:a )?"
)
_HEDGE = r"(?:\b(?:or|maybe|perhaps|possibly|actually),?(?: an?)? |\d (?:to|and|[–-]) )"

_FLAGS = re.IGNORECASE | re.MULTILINE
_ALONE = re.compile(rf"^ *{_NUMBER}[.!]? *$", _FLAGS)
_LABELLED = re.compile(_LABEL + _NUMBER + _ENDS_CLAUSE, _FLAGS)
_HEDGED = re.compile(_HEDGE + _NUMBER + _ENDS_CLAUSE, _FLAGS)
_ANYWHERE = re.compile(_NUMBER + _ENDS_CLAUSE, _FLAGS)
_LEADING = re.compile(rf"\A(?!1[.)] ){_NUMBER}{_ENDS_CLAUSE}", _FLAGS)  # "1. " may open a list


def rating_in(answer: str) -> int | None:
    """A number from 1 to 5 that has a line of its own, is called the rating, or opens the answer.

    None if there is no such number, or if another could be the rating too.
    """
    text = re.sub(r"(?s)\A.*</think>|<think>.*", "", answer)
    text = re.sub(r"""[*_`#"'\[\]\r]""", "", text).strip()

    def found(*patterns: re.Pattern[str]) -> set[float]:
        return {float(number) for pattern in patterns for number in pattern.findall(text)}

    ratings = found(_ALONE, _LABELLED)
    rivals = found(_HEDGED) if ratings else found(_ANYWHERE)
    ratings = ratings or found(_LEADING)
    if len(ratings) != 1 or not rivals <= ratings or not ratings <= {1, 2, 3, 4, 5}:
        return None
    return int(ratings.pop())
