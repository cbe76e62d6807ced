"""A language model behind an OpenAI-style endpoint rates replies. Each verdict is saved as it comes."""

import hashlib
import http.client
import json
import os
import re
import urllib.error
import urllib.request
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from jaxstream.console import progress
from jaxstream.errors import UserError
from jaxstream.files import read_text
from jaxstream.metrics.case import Pair

KEY_VARIABLE = "JAXSTREAM_JUDGE_KEY"
WAITS = (1, 2, 4, 8, 16, 32)
"""Seconds before each new try."""
TIMEOUT_SECONDS = 120
THREADS = 8

INSTRUCTION = (
    "A model watched a video and replied to a question about it. Compare its reply with the correct answer, "
    "by meaning and not by wording. Give 5 if it says all that the answer says, 4 if it misses a detail, "
    "3 if it gets about half right, 2 if it gets little right or contradicts the answer, and 1 if it gets "
    "nothing right. Write that one digit and nothing else."
)


@dataclass(frozen=True)
class Judge:
    url: str
    """The endpoint up to `/chat/completions`, such as `http://localhost:8000/v1`."""
    model: str
    verdicts: Path

    def rate(self, pairs: Iterable[Pair]) -> dict[Pair, int]:
        """1 to 5 for each pair. Only those without a saved verdict are sent."""
        if not re.match(r"https?://[^/\s]+\S*$", self.url):
            raise UserError(f"--judge {self.url}: should begin with http:// or https://")
        keys = {pair: hashlib.sha256(self._body(pair)).hexdigest() for pair in pairs}
        saved = self._saved()
        if waiting := [pair for pair, key in keys.items() if key not in saved]:
            stop = Event()
            with self.verdicts.open("ab", buffering=0) as file, ThreadPoolExecutor(THREADS) as pool:

                def settle(pair: Pair) -> None:
                    if not stop.is_set():
                        saved[keys[pair]] = rating = self._ask(pair, stop)
                        line = dict(zip(("question", "answer", "reply"), pair, strict=True))
                        line |= {"key": keys[pair], "judge": self.model}
                        file.write(json.dumps(line | {"rating": rating}).encode() + b"\n")

                file.write(b"\n" if saved or file.tell() else b"")  # A kill may have left half a line.
                try:
                    jobs = as_completed([pool.submit(settle, pair) for pair in waiting])
                    for job in progress(jobs, total=len(waiting), desc="Judging", delay=1):
                        job.result()
                finally:
                    stop.set()
        return {pair: saved[key] for pair, key in keys.items()}

    def _saved(self) -> dict[str, int]:
        saved = {}
        for line in read_text(self.verdicts).split("\n") if self.verdicts.exists() else []:
            try:
                verdict = json.loads(line)
                saved[verdict["key"]] = int(verdict["rating"])
            except (ValueError, KeyError, TypeError):
                continue  # Its pair is asked again.
        return saved

    def _body(self, pair: Pair) -> bytes:
        case = "Question: {}\nCorrect answer: {}\nReply: {}".format(*pair)
        messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": case}]
        return json.dumps({"model": self.model, "messages": messages, "temperature": 0}).encode()

    def _ask(self, pair: Pair, stop: Event) -> int:
        url = self.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        request = urllib.request.Request(url, self._body(pair), {"Content-Type": "application/json"})
        if key := os.environ.get(KEY_VARIABLE):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        for wait in (0, *WAITS):
            if stop.wait(wait) and wait:
                break
            try:
                with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                    text = json.load(response)["choices"][0]["message"]["content"]
                if rating := re.fullmatch(r"\D*([1-5])(?:\.0)?(?:\s*(?:/|out of)\s*5)?(?!\.\d)\D*", text):
                    return int(rating[1])
                cause = f"it answered {text[:80]!r}, not a rating of 1 to 5"
            except urllib.error.HTTPError as error:
                with error:
                    cause = f"HTTP {error.code}: {error.read(200).decode(errors='replace')}"
                if error.code in (401, 403):
                    cause += f"; put its key in {KEY_VARIABLE}"
                if error.code < 500 and error.code not in (408, 429):
                    break
            except (OSError, http.client.HTTPException) as error:
                cause = str(getattr(error, "reason", error))
            except (ValueError, LookupError, TypeError):
                cause = "its answer is not a chat completion"
        raise UserError(f"the judge at {url} failed: {cause}. The verdicts so far are kept in {self.verdicts}")
