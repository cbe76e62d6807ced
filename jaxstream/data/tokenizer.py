"""Text to ids and back. What a user writes is never read as markup."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import tokenizers

from jaxstream.errors import UserError
from jaxstream.files import read_text, write_text

START = "<|im_start|>"
END = "<|im_end|>"
FILE = "tokenizer.json"


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        # The same model without its added tokens, so that no text can spell one.
        self._plain = tokenizers.Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        self.start = self._marker(START)
        self.end = self._marker(END)
        self.size: int = backend.get_vocab_size(with_added_tokens=True)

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
        backend = _load_backend(folder)
        try:
            return cls(backend)
        except UserError as error:
            raise UserError(f"{folder}: {error}") from None

    def save(self, folder: Path) -> None:
        write_text(folder / FILE, self._backend.to_str())

    def encode(self, text: str) -> list[int]:
        return self._plain.encode(text).ids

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


def _load_backend(folder: Path) -> tokenizers.Tokenizer:
    whole = (folder / FILE).exists()
    if not whole and not ((folder / "vocab.json").exists() and (folder / "merges.txt").exists()):
        raise UserError(f"{folder} has no tokenizer: expected {FILE}, or vocab.json with merges.txt")
    text = read_text(folder / FILE) if whole else None
    try:
        if text is not None:
            return tokenizers.Tokenizer.from_str(text)
        # Imported late because it takes seconds. Only it knows the splitting rules of each family.
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        return loaded.backend_tokenizer
    except Exception as error:  # tokenizers raises plain Exception.
        raise UserError(f"{folder}: the tokenizer cannot be read: {error}") from None
