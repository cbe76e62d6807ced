"""What `predict` keeps in its folder, so that a kill at any moment loses only the items in progress.

Each start and host appends to a file of its own, so no line follows a torn one and no two writers meet.
"""

import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxstream.data.annotations.item import Item
from jaxstream.errors import UserError, listing
from jaxstream.evaluation.prediction_files import INPUTS, PREDICTIONS, SUMMARY
from jaxstream.files import PARTIAL_SUFFIX, read_object, read_versioned, replacing, write_json

FORMAT = 2
UNFINISHED = "unfinished-predictions"

_SIZES = "video_bytes"


def flag(name: str) -> str:
    """The stored inputs know each option by its flag."""
    return "--" + name.replace("_", "-")


class Kept(NamedTuple):
    """Where an item's line is, and what the summary needs of it. The lines may not all fit in memory."""

    file: Path
    offset: int
    error: str | None
    frames: int
    replies: int


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder, self.unfinished = folder, folder / UNFINISHED

    def claim(self, inputs: Mapping[str, Any], items: Sequence[Item]) -> set[str]:
        """Takes the folder for predictions from `inputs`. Gives the ids of those that it already holds."""
        for name in (PREDICTIONS, SUMMARY):
            if (self.folder / name).exists() and not (self.folder / INPUTS).exists():
                raise UserError(f"{self.folder / name} has no {INPUTS} beside it; give another --out")
        sizes = {path: _size(path) for path in _videos(items)}
        if done := {id for id, kept in self.index().items() if kept.error is None}:
            self.check(inputs)
            sizes |= self._check_videos(_videos(item for item in items if str(item.id) in done), sizes)
        else:
            # With nothing to mix up, a run that failed throughout may be tried with other inputs.
            self.clear()
            for name in (PREDICTIONS, SUMMARY):
                (self.folder / name).unlink(missing_ok=True)
        write_json(self.folder / INPUTS, {"format": FORMAT, **inputs, _SIZES: sizes})
        for leftover in self.folder.glob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink(missing_ok=True)
        return done

    def check(self, inputs: Mapping[str, Any]) -> None:
        stored = read_versioned(self.folder / INPUTS, FORMAT)
        if changes := [
            f"{name}: was {json.dumps(stored.get(name))}, is {json.dumps(value)}"
            for name, value in inputs.items()
            if stored.get(name) != value
        ]:
            title = f"{self.folder} holds predictions from other inputs. Restore them, or give another --out:"
            raise UserError(listing(title, changes))

    def _check_videos(self, watched: set[str], sizes: Mapping[str, int | None]) -> dict[str, int | None]:
        """Gives the sizes that the `watched` videos had then. One that has since gone does no harm."""
        before = {path: x for path, x in read_object(self.folder / INPUTS)[_SIZES].items() if path in watched}
        if replaced := [
            f"{path}: had {size:,} bytes, has {sizes[path]:,}"
            for path, size in before.items()
            if size and sizes[path] not in (None, size)
        ]:
            title = f"{self.folder} holds predictions of videos that have changed. Restore them, or give another --out:"
            raise UserError(listing(title, replaced))
        return before

    def record(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        with (self.unfinished / f"{name}.jsonl").open("x") as file:
            for line in lines:
                file.write(json.dumps(line) + "\n")
                file.flush()

    def files(self) -> list[Path]:
        return list(filter(Path.exists, [self.folder / PREDICTIONS, *sorted(self.unfinished.glob("*.jsonl"))]))

    def index(self) -> dict[str, Kept]:
        """By id: the line that succeeded, or else the latest failure."""
        found: dict[str, Kept] = {}
        for path in self.files():
            with path.open("rb") as file:
                offset = 0
                for text in file:
                    if entry := read_line(text, path, offset):
                        id, kept = entry
                        if id not in found or found[id].error is not None:
                            found[id] = kept
                    offset += len(text)
        return found

    def merge(self, lines: Sequence[Kept]) -> None:
        with replacing(self.folder / PREDICTIONS) as merged:
            for line in lines:
                with line.file.open("rb") as file:
                    file.seek(line.offset)
                    merged.write(file.readline())

    def next_start(self) -> int:
        """A number, from 1, above that of each earlier start whose files remain."""
        return 1 + max((int(path.name[:6]) for path in self.unfinished.glob("[0-9]" * 6 + "*")), default=0)

    def clear(self) -> None:
        shutil.rmtree(self.unfinished, ignore_errors=True)


def _videos(items: Iterable[Item]) -> set[str]:
    return {os.path.realpath(path) for path in {item.path for item in items} if path}


def _size(video: str) -> int | None:
    try:
        return sum(file.stat().st_size for file in (Path(video).iterdir() if Path(video).is_dir() else [Path(video)]))
    except OSError:
        return None


def read_line(text: bytes, path: Path, offset: int) -> tuple[str, Kept] | None:
    """None for a line that a kill or a power cut has torn. Its item is predicted again."""
    try:
        line = json.loads(text)
        replies = sum(message["role"] == "assistant" for message in line.get("model_response_list", ()))
        kept = Kept(path, offset, line.get("error"), len(line.get("debug_data", ())), replies)
        return (str(line["question_id"]), kept) if text.endswith(b"\n") else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
