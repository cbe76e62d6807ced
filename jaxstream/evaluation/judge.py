"""A language model behind an OpenAI-style endpoint rates replies. Each verdict is saved as it comes."""

import hashlib
import json
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path

from jaxstream.console import progress
from jaxstream.errors import UserError, listing
from jaxstream.evaluation.case import Pair
from jaxstream.evaluation.rating import rating_in
from jaxstream.files import read_text

KEY_VARIABLE = "JAXSTREAM_JUDGE_KEY"
THREADS = 8
REMINDERS = 2
"""How often a judge whose answer holds no clear rating is asked for the digit alone."""
MOST_FAILURES = 20
"""A judge that fails on this many pairs before it has rated one will rate none."""

INSTRUCTION = (
    "A model watched a video and replied to a question about it. Compare its reply with the correct answer, "
    "by meaning and not by wording. Give 5 if it says all that the answer says, 4 if it misses a detail, "
    "3 if it gets about half right, 2 if it gets little right or contradicts the answer, and 1 if it gets "
    "nothing right. Write that one digit and nothing else."
)
REMINDER = "Write your rating as one digit from 1 to 5, and nothing else."

Verdict = int | str
"""A rating, or why there is none."""


@dataclass(frozen=True)
class Judge:
    url: str
    """The endpoint up to `/chat/completions`, such as `http://localhost:8000/v1`."""
    model: str
    verdicts: Path

    def rate(self, pairs: Iterable[Pair]) -> dict[Pair, int]:
        """1 to 5 for each pair. Only those without a saved rating are sent.

        A pair that gets no rating is an error, which is raised once the others are rated and saved.
        """
        if not re.match(r"https?://[^/\s]+\S*$", self.url):
            raise UserError(f"--judge {self.url}: should begin with http:// or https://")
        keys, saved = {pair: self._key(pair) for pair in pairs}, self._saved()
        ratings = {pair: saved[key] for pair, key in keys.items() if key in saved}
        failures = []
        if waiting := [pair for pair in keys if pair not in ratings]:
            with self.verdicts.open("ab", buffering=0) as file, closing(self._verdicts_on(waiting)) as verdicts:
                file.write(b"\n" if file.tell() else b"")  # A kill may have left half a line.
                for pair, verdict in verdicts:
                    file.write(self._line(pair, verdict))
                    if isinstance(verdict, int):
                        ratings[pair] = verdict
                    else:
                        failures.append(f"{pair[2][:80]!r}: {verdict}")
                    if len(failures) == MOST_FAILURES and not ratings:
                        break
        if failures:
            title = (
                f"the judge at {self.url} rated {len(ratings):,} of {len(keys):,} replies. Run the command again to "
                f"ask for the rest, or fill in each `rating` that is null in {self.verdicts}. Not rated:"
            )
            raise UserError(listing(title, failures[:5] + [f"and {len(failures) - 5:,} more"] * (len(failures) > 5)))
        return ratings

    def _verdicts_on(self, pairs: Sequence[Pair]) -> Generator[tuple[Pair, Verdict], None, None]:
        """In the order that they come. If the endpoint fails, those under way still come before its error."""
        from jaxstream.evaluation.endpoint import Declined, Endpoint

        endpoint = Endpoint(self.url.rstrip("/").removesuffix("/chat/completions"), self.model, KEY_VARIABLE)
        faults: list[UserError] = []

        def settle(pair: Pair) -> tuple[Pair, Verdict] | None:
            try:
                return None if faults else (pair, _ask(endpoint.answer, pair))
            except Declined as error:
                return pair, str(error)
            except UserError as error:
                faults.append(error)
                return None

        # Unlike an executor, this pool does not wait for its threads, so Ctrl-C need not sit out a Retry-After.
        with closing(endpoint), ThreadPool(THREADS) as pool:
            settled = pool.imap_unordered(settle, pairs)
            yield from filter(None, progress(settled, total=len(pairs), desc="Judging", delay=1))
        if faults:
            raise UserError(
                f"the judge at {self.url} failed: {faults[0]}. The verdicts so far are kept in {self.verdicts}"
            )

    def _key(self, pair: Pair) -> str:
        """Names a verdict in the file, so it must not change with the way that a request is sent."""
        request = {"model": self.model, "messages": _messages(pair), "temperature": 0}
        return hashlib.sha256(json.dumps(request).encode()).hexdigest()

    def _line(self, pair: Pair, verdict: Verdict) -> bytes:
        line: dict[str, object] = dict(zip(("question", "answer", "reply"), pair, strict=True))
        line |= {"key": self._key(pair), "judge": self.model}
        line |= {"rating": verdict} if isinstance(verdict, int) else {"rating": None, "cause": verdict}
        return json.dumps(line).encode() + b"\n"

    def _saved(self) -> dict[str, int]:
        saved = {}
        for number, line in enumerate(read_text(self.verdicts).split("\n") if self.verdicts.exists() else [], 1):
            try:
                verdict = json.loads(line)
                key, rating = str(verdict["key"]), verdict["rating"]
            except (ValueError, KeyError, TypeError):
                continue  # Its pair is asked again.
            if rating in (1, 2, 3, 4, 5):
                saved[key] = int(rating)
            elif rating is not None:
                raise UserError(f"{self.verdicts}: line {number}: the rating is {rating!r}, and should be 1 to 5")
        return saved


def _messages(pair: Pair) -> list[dict[str, str]]:
    case = "Question: {}\nCorrect answer: {}\nReply: {}".format(*pair)
    return [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": case}]


def _ask(answer: Callable[[list[dict[str, str]]], str], pair: Pair) -> Verdict:
    messages = _messages(pair)
    for _ in range(1 + REMINDERS):
        text = answer(messages)
        if rating := rating_in(text):
            return rating
        if text.strip():  # some endpoints refuse an empty message
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": REMINDER}]
    return f"it answered {text[:80]!r}, which is not one rating of 1 to 5"
