"""A language model behind an OpenAI-style endpoint rates replies. Each verdict is saved as it comes."""

import hashlib
import json
import os
import re
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from jaxstream.console import progress
from jaxstream.errors import UserError, listing, option
from jaxstream.evaluation.cases import Pair
from jaxstream.files import read_text

KEY_VARIABLE = "JAXSTREAM_JUDGE_KEY"
THREADS = 8
TIMEOUT_SECONDS = 120
RETRIES = 10
"""The client waits as `Retry-After` says, and otherwise for about a minute in all."""
REMINDERS = 2
"""A judge whose answer holds no clear rating is asked this many times for the digit alone."""
MAX_FAILURES = 20
"""A judge that fails on this many pairs before it has rated one will rate none."""

INSTRUCTION = (
    "A model watched a video and replied to a question about it. Compare its reply with the correct answer, "
    "by meaning and not by wording. Give 5 if it says all that the answer says, 4 if it misses a detail, "
    "3 if it gets about half right, 2 if it gets little right or contradicts the answer, and 1 if it gets "
    "nothing right. Write that one digit and nothing else."
)
REMINDER = "Write your rating as one digit from 1 to 5, and nothing else."

_SENT_HEADERS = ("host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent")

Verdict = int | str
"""A verdict is a rating, or the reason why there is none."""


@dataclass(frozen=True)
class Judge:
    url: str
    """The address goes up to `/chat/completions`, as in `http://localhost:8000/v1`."""
    model: str
    verdicts: Path

    def rate(self, pairs: Iterable[Pair]) -> dict[Pair, int]:
        """Returns 1 to 5 for each pair. Only the pairs without a saved rating are sent.

        A pair that gets no rating is an error, which is raised once the others are rated and saved.
        """
        if not re.match(r"https?://[^/\s]+\S*$", self.url):
            raise UserError(f"{option('judge', self.url)}: should begin with http:// or https://")
        keys, saved = {pair: self._key(pair) for pair in pairs}, self._saved_ratings()
        ratings = {pair: saved[key] for pair, key in keys.items() if key in saved}
        failures = []
        if waiting := [pair for pair in keys if pair not in ratings]:
            with self.verdicts.open("ab", buffering=0) as file, closing(self._ask(waiting)) as verdicts:
                file.write(b"\n" if file.tell() else b"")  # A kill may have left half a line.
                for pair, verdict in verdicts:
                    line: dict[str, object] = dict(zip(("question", "answer", "reply"), pair, strict=True))
                    line |= {"key": keys[pair], "judge": self.model}
                    if isinstance(verdict, int):
                        line["rating"] = ratings[pair] = verdict
                    else:
                        line |= {"rating": None, "cause": verdict}
                        failures.append(f"{pair[2][:80]!r}: {verdict}")
                    file.write(json.dumps(line).encode() + b"\n")
                    if len(failures) == MAX_FAILURES and not ratings:
                        break
        if failures:
            title = (
                f"the judge at {self.url} rated {len(ratings):,} of {len(keys):,} replies. Run the command again to "
                f"ask for the rest, or fill in each `rating` that is null in {self.verdicts}. Not rated:"
            )
            more = [f"and {len(failures) - 5:,} more"] if len(failures) > 5 else []
            raise UserError(listing(title, failures[:5] + more))
        return ratings

    def _ask(self, pairs: Sequence[Pair]) -> Generator[tuple[Pair, Verdict], None, None]:
        """Yields verdicts as they come. If the endpoint fails, those under way still come before its error."""
        endpoint = _JudgeEndpoint(self.url.rstrip("/").removesuffix("/chat/completions"), self.model)
        errors: list[UserError] = []

        def ask(pair: Pair) -> tuple[Pair, Verdict] | None:
            try:
                return None if errors else (pair, endpoint.verdict(_messages(pair)))
            except UserError as error:
                errors.append(error)
                return None

        # Unlike an executor, this pool does not wait for its threads, so Ctrl-C need not sit out a Retry-After.
        with endpoint.client, ThreadPool(THREADS) as pool:
            yield from filter(
                None, progress(pool.imap_unordered(ask, pairs), total=len(pairs), desc="Judging", delay=1)
            )
        if errors:
            kept = f"The verdicts so far are kept in {self.verdicts}"
            raise UserError(f"the judge at {self.url} failed: {errors[0]}. {kept}")

    def _key(self, pair: Pair) -> str:
        """The key names a verdict in the file, so it must not change with the way that a request is sent."""
        request = {"model": self.model, "messages": _messages(pair), "temperature": 0}
        return hashlib.sha256(json.dumps(request).encode()).hexdigest()

    def _saved_ratings(self) -> dict[str, int]:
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


class _JudgeEndpoint:
    """Importing `openai` takes a second, so it is imported only once there is something to ask."""

    def __init__(self, url: str, model: str) -> None:
        import openai

        self._model = model
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} has a character that no key has")
        self._sampling: dict[str, Any] = {"temperature": 0}
        transport = openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [self._set_headers]})
        try:
            self.client = openai.OpenAI(
                base_url=url, api_key="unused", timeout=TIMEOUT_SECONDS, max_retries=RETRIES, http_client=transport
            )
        except Exception as error:  # The client lets its transport library's own errors through.
            raise UserError(f"{url} is not a URL: {error}") from None

    def verdict(self, messages: list[Any], reminders: int = REMINDERS) -> Verdict:
        """Raises only if the endpoint fails as a whole, and not if it declines this request, as a filter may."""
        import openai

        sampling = self._sampling
        try:
            completion = self.client.chat.completions.create(model=self._model, messages=messages, **sampling)
            text = completion.choices[0].message.content or ""
        except openai.APIStatusError as error:
            if sampling and error.status_code in (400, 422) and "temperature" in error.response.text.lower():
                self._sampling = {}
                return self.verdict(messages, reminders)
            if error.status_code in (400, 413, 422):
                return self._explain(error.response)
            raise UserError(self._explain(error.response)) from None
        except openai.APIError as error:
            raise UserError(str(error.__cause__ or "") or error.message) from None
        except (ValueError, LookupError, TypeError, AttributeError):  # The client does not validate a response.
            text = None
        if not isinstance(text, str):
            return "its answer is not a chat completion"
        if (rating := parse_rating(text)) or not reminders:
            return rating or f"it answered {text[:80]!r}, which is not one rating of 1 to 5"
        if text.strip():  # Some endpoints refuse an empty message.
            messages = [*messages, {"role": "assistant", "content": text}, {"role": "user", "content": REMINDER}]
        return self.verdict(messages, reminders - 1)

    def _set_headers(self, request: Any) -> None:
        """The client adds OpenAI's credentials from the environment, and this may be someone else's endpoint."""
        for name in [name for name in request.headers if name.lower() not in _SENT_HEADERS]:
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _explain(self, response: Any) -> str:
        text = response.text.replace(self._key, "KEY") if self._key else response.text
        cause = f"HTTP {response.status_code}: {' '.join(text.split())[:200]}".removesuffix(": ")
        if response.status_code in (401, 403):
            return f"{cause}; put its key in {KEY_VARIABLE}"
        if place := response.headers.get("Location"):
            return f"{cause}; it redirects to {place}, so name that address if you trust it with the key"
        if wait := response.headers.get("Retry-After"):
            return f"{cause}; try again later (Retry-After: {wait})"
        return cause


_NUMBER = r"(?<![\w./-])(\d+(?:\.\d+)?)(?: ?(?:/|out of) ?5)?"
# A number that a noun follows counts something, as in "it misses 1 detail". A rating ends its clause.
_RATING = _NUMBER + r"(?= *(?:$|[.,;:!)\]}(–—-](?!\d)|(?:because|since|as|but)\b))"
_LABEL = (
    r"(?:\b(?:rating|score|grade|verdict)(?: is| of)?|^(?:final |my )?answer(?=:)"
    r"|\bI(?: would| will|d|ll)? (?:rate|give|score|say)(?: it| this)?(?: the)?(?: reply)?(?: as)?)[\s:=]*(?:a )?"
)
_HEDGE = r"(?:\b(?:or|maybe|perhaps|possibly|actually),?(?: an?)? |\d (?:to|and|[–-]) )"


def parse_rating(answer: str) -> int | None:
    """Finds a number from 1 to 5 that has a line of its own, is called the rating, or opens the answer.

    It returns None if there is no such number, or if another could be the rating too.
    """
    text = re.sub(r"(?s)\A.*</think>|<think>.*", "", answer)
    text = re.sub(r"""[*_`#"'\[\]\r]""", "", text).strip()

    def find(pattern: str) -> set[float]:
        return set(map(float, re.findall(pattern, text, re.IGNORECASE | re.MULTILINE)))

    ratings = find(rf"^ *{_NUMBER}[.!]? *$") | find(_LABEL + _RATING)
    rivals = find(_HEDGE + _RATING) if ratings else find(_RATING)
    ratings = ratings or find(rf"\A(?!1[.)] ){_RATING}")  # "1. " may open a list.
    if len(ratings) != 1 or not rivals <= ratings or not ratings <= {1, 2, 3, 4, 5}:
        return None
    return int(ratings.pop())
