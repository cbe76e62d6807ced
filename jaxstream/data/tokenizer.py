"""Text to ids and back. What a user writes is never read as markup."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers

from jaxstream.data import tokenizer_files
from jaxstream.data.tokenizer_files import FILE, GENERATION, SETTINGS
from jaxstream.errors import UserError
from jaxstream.files import write_json, write_text

START = "<|im_start|>"
END = "<|im_end|>"

_MARKUP = re.compile(r"<\|.*\|>|</?(image|video|tool_call|tool_response)>")
"""Markup that not every tokenizer calls special."""


class Tokenizer:
    def __init__(
        self, backend: tokenizers.Tokenizer, stops: Iterable[int] = (), settings: Mapping[str, Any] | None = None
    ) -> None:
        self._backend = backend
        self.start = self._marker(START)
        self.end = self._marker(END)
        self.stops = tuple(dict.fromkeys([self.end, *stops]))
        """The tokens that end a reply."""
        self.settings = dict(settings or {})
        """Those of tokenizer_config.json, which exports pass on."""
        self.size: int = backend.get_vocab_size(with_added_tokens=True)
        # The same model with only those added tokens that are words, so that no text can spell markup.
        self._plain = tokenizers.Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        special = tokenizer_files.special_texts(self.settings)
        words = {
            id: token
            for id, token in backend.get_added_tokens_decoder().items()
            if not (token.special or token.content in special or id in self.stops or _MARKUP.fullmatch(token.content))
        }
        self._plain.add_tokens(list(words.values()))
        self._word_ids = {self._plain.token_to_id(token.content): id for id, token in words.items()}

    def _marker(self, token: str) -> int:
        found = self._backend.token_to_id(token)
        if found is None:
            raise UserError(
                f"the tokenizer has no {token} token; use a base model with {START} and {END} turns, "
                "such as Qwen2 or SmolLM2-Instruct"
            )
        return found

    @classmethod
    def load(cls, folder: Path) -> Self:
        if (backend := tokenizer_files.read_backend(folder)) is None:
            raise UserError(f"{folder} has no tokenizer: expected {FILE}, or vocab.json with merges.txt")
        tokenizer_files.add_listed_tokens(backend, folder)
        # A converted folder may have its settings and stop tokens only among the files of its base.
        is_described = (folder / SETTINGS).exists() or not (folder / "original" / "config.json").exists()
        return cls._described(backend, folder if is_described else folder / "original", (), {})

    def adapted(self, folder: Path) -> Self:
        """The tokenizer of an adapter for this one's model. What its folder leaves unsaid stays as it is here."""
        backend = tokenizer_files.read_backend(folder) or tokenizers.Tokenizer.from_str(self._backend.to_str())
        tokenizer_files.add_listed_tokens(backend, folder)
        # Another layout of the same base may have more tokens, such as <video>.
        for id, token in sorted(self._backend.get_added_tokens_decoder().items()):
            if id == backend.get_vocab_size() and backend.token_to_id(token.content) is None:
                backend.add_tokens([token])
        stops = [stop for stop in self.stops if backend.id_to_token(stop) == self._backend.id_to_token(stop)]
        return self._described(backend, folder, stops, self.settings)

    @classmethod
    def _described(
        cls, backend: tokenizers.Tokenizer, folder: Path, stops: Iterable[int], settings: Mapping[str, Any]
    ) -> Self:
        stops = [*stops, *tokenizer_files.read_stops(folder, backend)]
        settings = {**settings, **tokenizer_files.read_settings(folder)}
        try:
            return cls(backend, stops, settings)
        except UserError as error:
            raise UserError(f"{folder}: {error}") from None

    def save(self, folder: Path) -> None:
        write_text(folder / FILE, self._backend.to_str())
        if self.settings or self.stops != (self.end,):
            write_json(folder / SETTINGS, self.settings)
            write_json(folder / GENERATION, {"eos_token_id": self.stops})

    def encode(self, text: str) -> list[int]:
        ids = self._plain.encode(text).ids
        return [self._word_ids.get(id, id) for id in ids] if self._word_ids else ids

    def count(self, texts: Sequence[str]) -> list[int]:
        """The number of tokens in each text, found on all cores."""
        batch = 4096  # An encoding is far larger than its text, so few are held at once.
        return [
            len(encoding)
            for first in range(0, len(texts), batch)
            for encoding in self._plain.encode_batch_fast(texts[first : first + batch])
        ]

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=False)
