"""Turns text into ids and back. What a user writes is never read as markup."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers

from jaxstream.errors import UserError
from jaxstream.files import read_object, read_text, write_json, write_text

FILE = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
GENERATION = "generation_config.json"
TEMPLATE = "chat_template.jinja"
ADDED = "added_tokens.json"
SPECIAL = "special_tokens_map.json"

_FAMILIES = {"Qwen2Tokenizer": "qwen2", "GPT2Tokenizer": "gpt2"}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _optional(path: Path) -> dict[str, Any]:
    return read_object(path) if path.exists() else {}


def _read_backend(folder: Path) -> tokenizers.Tokenizer | None:
    """Gives None if the folder has no vocabulary."""
    whole = (folder / FILE).exists()
    if not whole and not ((folder / "vocab.json").exists() and (folder / "merges.txt").exists()):
        return None
    text, family = (read_text(folder / FILE), None) if whole else (None, _family(folder))
    try:
        if text is not None:
            return tokenizers.Tokenizer.from_str(text)
        # This is imported late because it takes seconds. Only it knows the splitting rules of each family.
        from transformers import AutoTokenizer

        options = {"tokenizer_type": family, "trust_remote_code": False, "local_files_only": True}
        return AutoTokenizer.from_pretrained(folder, **options).backend_tokenizer
    except Exception as error:  # tokenizers raises plain Exception.
        raise UserError(f"{folder}: the tokenizer cannot be read: {error}") from None


def _family(folder: Path) -> str | None:
    """Left to itself, transformers takes an lmms-lab config for LLaVA 1.5, whose tokenizer is Llama's."""
    named = str(_optional(folder / SETTINGS).get("tokenizer_class")).removesuffix("Fast")
    is_llama = _optional(folder / "config.json").get("model_type") == "llama"
    return _FAMILIES.get(named, None if is_llama else "qwen2")


def _read_settings(folder: Path) -> dict[str, Any]:
    """Reads tokenizer_config.json with the files that add to it, and without what `tokenizer.json` holds."""
    settings, special = _optional(folder / SETTINGS), _optional(folder / SPECIAL)
    special = {key: [*map(_text, x)] if isinstance(x, list) else _text(x) for key, x in special.items()}
    # As in transformers, the older file wins unless the newer one lists the added tokens.
    settings = special | settings if "added_tokens_decoder" in settings else settings | special
    if (folder / TEMPLATE).exists():
        settings["chat_template"] = read_text(folder / TEMPLATE)
    return {key: value for key, value in settings.items() if key not in ("added_tokens_decoder", "auto_map")}


def _text(token: Any) -> Any:
    """A token is stored as its text, or as an object that holds it."""
    return token.get("content", token) if isinstance(token, dict) else token


def _special_texts(settings: Mapping[str, Any]) -> set[str]:
    """Gives the tokens that the settings call special."""
    texts: list[Any] = []
    for key, value in settings.items():
        if key.endswith("_token"):
            texts.append(value)
        elif key.endswith("_special_tokens") and isinstance(value, list | dict):
            texts += value.values() if isinstance(value, dict) else value
    return {text for text in map(_text, texts) if isinstance(text, str)}


def _add_listed_tokens(backend: tokenizers.Tokenizer, folder: Path) -> None:
    """Adds the tokens that tokenizer_config.json and added_tokens.json list, and `backend` lacks."""
    special, listed = _special_texts(_read_settings(folder)), []
    path = folder / SETTINGS
    try:
        for id, entry in (_optional(path).get("added_tokens_decoder") or {}).items():
            flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
            listed.append((int(id), tokenizers.AddedToken(entry["content"], **flags), path))
        path = folder / ADDED
        for text, id in _optional(path).items():
            listed.append((int(id), tokenizers.AddedToken(text, special=text in special), path))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(f"{path}: each added token should have a text and a whole number as its id") from None
    for id, token, path in sorted(listed, key=lambda entry: entry[0]):
        if backend.token_to_id(token.content) is None:
            backend.add_tokens([token])
        # A tokenizer.json has the last word on ids, as in transformers.
        if (found := backend.token_to_id(token.content)) != id and not (folder / FILE).exists():
            raise UserError(
                f"{path} gives {token.content} the id {id}, and the vocabulary gives it {found}; "
                "save the tokenizer that the model was trained with into this folder"
            )


def _read_stops(folder: Path, backend: tokenizers.Tokenizer) -> list[int]:
    """Gives the ids at which `generate` of transformers stops, and the tokenizer's own end token."""
    path = folder / GENERATION
    if (declared := _optional(path).get("eos_token_id")) is None:
        config = _optional(path := folder / "config.json")
        if (declared := config.get("eos_token_id")) is None:
            declared = (config.get("text_config") or {}).get("eos_token_id")
    stops = [] if declared is None else declared if isinstance(declared, list) else [declared]
    if not all(type(stop) is int for stop in stops):
        raise UserError(f"{path}: eos_token_id = {declared!r} should be a token's id, or a list of them")
    end = _text(_read_settings(folder).get("eos_token"))
    own = backend.token_to_id(end) if isinstance(end, str) else None
    return [stop for stop in (*stops, own) if stop is not None and 0 <= stop < 2**31]


_MARKUP = re.compile(r"<\|.*\|>|</?(image|video|tool_call|tool_response)>")
"""Not every tokenizer calls this markup special."""


class Tokenizer:
    def __init__(
        self, backend: tokenizers.Tokenizer, stops: Iterable[int] = (), settings: Mapping[str, Any] | None = None
    ) -> None:
        self._backend = backend
        self.stops = tuple(dict.fromkeys(stops))
        """The model's files say that these tokens end a reply. Its chat template may add more."""
        self.settings = dict(settings or {})
        """These come from tokenizer_config.json, and exports pass them on."""
        self.size_with_placeholders: int = backend.get_vocab_size(with_added_tokens=True)
        self.size = self.size_with_placeholders
        """The model needs this many embeddings. It needs none for placeholders at the end, which exports may add."""
        while backend.id_to_token(self.size - 1) in ("<image>", "<video>"):
            self.size -= 1
        # This is the same model with only those added tokens that are words, so that no text can spell markup.
        self._plain = tokenizers.Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        special = _special_texts(self.settings)
        added = backend.get_added_tokens_decoder()
        words = {
            id: token
            for id, token in added.items()
            if not (token.special or token.content in special or id in self.stops or _MARKUP.fullmatch(token.content))
        }
        self.markup = [token.content for id, token in added.items() if id not in words and not token.special]
        """These tokens are markup although tokenizer.json does not call them special."""
        self._plain.add_tokens(list(words.values()))
        self._word_ids = {self._plain.token_to_id(token.content): id for id, token in words.items()}

    def marker_id(self, marker: str) -> int:
        if (found := self._backend.token_to_id(marker)) is None:
            raise UserError(
                f"the tokenizer has no {marker} token, which its chat template needs; use a base that was trained "
                "with it, such as Qwen2 or SmolLM2-Instruct"
            )
        return found

    @classmethod
    def load(cls, folder: Path) -> Self:
        if (backend := _read_backend(folder)) is None:
            raise UserError(f"{folder} has no tokenizer: expected {FILE}, or vocab.json with merges.txt")
        _add_listed_tokens(backend, folder)
        # A converted folder may have its settings and stop tokens only among the files of its base.
        if not (folder / SETTINGS).exists() and (folder / "original" / "config.json").exists():
            folder = folder / "original"
        return cls(backend, _read_stops(folder, backend), _read_settings(folder))

    def adapted(self, folder: Path) -> Self:
        """Gives the tokenizer of an adapter for this model. What its folder leaves unsaid stays as it is here."""
        backend = _read_backend(folder) or tokenizers.Tokenizer.from_str(self._backend.to_str())
        _add_listed_tokens(backend, folder)
        # Another layout of the same base may have more tokens, such as <video>.
        for id, token in sorted(self._backend.get_added_tokens_decoder().items()):
            if id == backend.get_vocab_size() and backend.token_to_id(token.content) is None:
                backend.add_tokens([token])
        stops = [stop for stop in self.stops if backend.id_to_token(stop) == self._backend.id_to_token(stop)]
        return type(self)(backend, stops + _read_stops(folder, backend), self.settings | _read_settings(folder))

    def with_markers(self, markers: Iterable[str]) -> Self:
        """Gives a tokenizer that also has these special tokens. Those that are new follow all others."""
        if not (new := [marker for marker in markers if self._backend.token_to_id(marker) is None]):
            return self
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.add_special_tokens(new)
        return type(self)(backend, self.stops, self.settings)

    def save(self, folder: Path) -> None:
        write_text(folder / FILE, self._backend.to_str())
        if self.settings or self.stops:
            write_json(folder / SETTINGS, self.settings)
            write_json(folder / GENERATION, {"eos_token_id": self.stops})

    def encode(self, text: str) -> list[int]:
        ids = self._plain.encode(text).ids
        return [self._word_ids.get(id, id) for id in ids] if self._word_ids else ids

    def count(self, texts: Sequence[str]) -> list[int]:
        """Counts the tokens in each text, on all cores."""
        batch = 4096  # An encoding is far larger than its text, so few are held at once.
        return [
            len(encoding)
            for first in range(0, len(texts), batch)
            for encoding in self._plain.encode_batch_fast(texts[first : first + batch])
        ]

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=False)
