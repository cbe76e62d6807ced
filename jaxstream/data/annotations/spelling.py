"""Which spellings of a query, or of a video's path, mean the same. Kept apart, each would zero the other's marks."""

import posixpath
import unicodedata
from collections.abc import Sequence
from pathlib import Path

_PLAIN_PUNCTUATION = str.maketrans("‘’“”‐‑–—", "''\"\"----")


def visible(text: str) -> str:
    """Without zero-width spaces, soft hyphens, direction marks, variation selectors and the like."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(one for one in text if not _is_invisible(one))


def _is_invisible(character: str) -> bool:
    is_control = unicodedata.category(character) in ("Cc", "Cf") and not character.isspace()
    return is_control or "\ufe00" <= character <= "\ufe0f"


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", visible(text)).casefold().split())


def query_key(query: str) -> str:
    return _folded(query).translate(_PLAIN_PUNCTUATION).rstrip(" .!?。") or query


def video_key(root: str, name: str) -> str:
    """`root` is absolute. Names with one key are one video, unless `files_named` finds several."""
    return _folded(posixpath.normpath(posixpath.join(root, name)))


def files_named(root: Path, names: Sequence[str]) -> dict[str, str]:
    """For each spelling, the first that opens the same file. One that opens none joins the first that opens any."""
    first: dict[tuple[int, int], str] = {}
    found = {}
    for name in names:
        try:
            status = (root / name).stat()
        except (OSError, ValueError):
            continue
        found[name] = first.setdefault((status.st_dev, status.st_ino), name)
    return {name: found.get(name) or next(iter(found), names[0]) for name in names}
