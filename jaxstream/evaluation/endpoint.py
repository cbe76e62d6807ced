"""A chat model behind an OpenAI-style endpoint. Importing the client takes a second, so import this late."""

import os
from typing import Any

import openai

from jaxstream.errors import UserError

RETRIES = 10
"""The client waits as `Retry-After` says, and otherwise for about a minute in all."""
TIMEOUT_SECONDS = 120

_HEADERS = ("host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent")


class Declined(UserError):
    """The endpoint works, but not for this request, which a content filter may have stopped."""


class Endpoint:
    def __init__(self, url: str, model: str, key_variable: str) -> None:
        """`url` goes up to `/chat/completions`. The key is read from the environment variable `key_variable`."""
        self._model, self._key_variable = model, key_variable
        self._key = os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{key_variable} has a character that no key has")
        self._takes_temperature = True
        transport = openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [self._set_headers]})
        try:
            self._client = openai.OpenAI(
                base_url=url, api_key="unused", timeout=TIMEOUT_SECONDS, max_retries=RETRIES, http_client=transport
            )
        except Exception as error:  # the client lets its transport library's own errors through
            raise UserError(f"{url} is not a URL: {error}") from None

    def close(self) -> None:
        self._client.close()

    def _set_headers(self, request: Any) -> None:
        """The client adds OpenAI's credentials from the environment, and this may be someone else's endpoint."""
        for name in [name for name in request.headers if name.lower() not in _HEADERS]:
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def answer(self, messages: list[Any]) -> str:
        """At temperature 0, unless the model refuses that."""
        options: dict[str, Any] = {"temperature": 0} if self._takes_temperature else {}
        try:
            completion = self._client.chat.completions.create(model=self._model, messages=messages, **options)
            text = completion.choices[0].message.content or ""
        except openai.APIStatusError as error:
            if options and error.status_code in (400, 422) and "temperature" in error.response.text.lower():
                self._takes_temperature = False
                return self.answer(messages)
            kind = Declined if error.status_code in (400, 413, 422) else UserError
            raise kind(self._cause(error.response)) from None
        except openai.APIError as error:
            raise UserError(str(error.__cause__ or "") or error.message) from None
        except (ValueError, LookupError, TypeError, AttributeError):  # the client does not validate a response
            text = None
        if not isinstance(text, str):
            raise Declined("its answer is not a chat completion")
        return text

    def _cause(self, response: Any) -> str:
        text = response.text.replace(self._key, "KEY") if self._key else response.text
        cause = f"HTTP {response.status_code}: {' '.join(text.split())[:200]}".removesuffix(": ")
        if response.status_code in (401, 403):
            return f"{cause}; put its key in {self._key_variable}"
        if place := response.headers.get("Location"):
            return f"{cause}; it redirects to {place}, so name that address if you trust it with the key"
        if wait := response.headers.get("Retry-After"):
            return f"{cause}; try again later (Retry-After: {wait})"
        return cause
