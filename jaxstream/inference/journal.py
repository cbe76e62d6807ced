"""What `predict` keeps in its folder, so that a kill at any moment loses only the items in progress.

Each start and host appends to a file of its own, so no line follows a torn one and no two writers meet.
"""

import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxstream.data.readers.predictions import PREDICTIONS, SUMMARY
from jaxstream.errors import UserError, listing
from jaxstream.files import PARTIAL_SUFFIX, replacing, write_json
from jaxstream.weights.description import read_versioned

FORMAT = 1
INPUTS = "inputs.json"
UNFINISHED = "unfinished-predictions"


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

    def claim(self, inputs: Mapping[str, Any]) -> set[str]:
        """Takes the folder for predictions from `inputs`. Gives the ids of those that it already holds."""
        for name in (PREDICTIONS, SUMMARY):
            if (self.folder / name).exists() and not (self.folder / INPUTS).exists():
                raise UserError(f"{self.folder / name} has no {INPUTS} beside it; give another --out")
        if done := {id for id, kept in self.index().items() if kept.error is None}:
            self.check(inputs)
        else:
            # With nothing to mix up, a run that failed throughout may be tried with other inputs.
            self.clear()
            for name in (PREDICTIONS, SUMMARY):
                (self.folder / name).unlink(missing_ok=True)
            write_json(self.folder / INPUTS, {"format": FORMAT, **inputs})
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

    def record(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        with (self.unfinished / f"{name}.jsonl").open("x") as file:
            for line in lines:
                file.write(json.dumps(line) + "\n")
                file.flush()

    def index(self) -> dict[str, Kept]:
        """By id: the line that succeeded, or else the latest failure."""
        found: dict[str, Kept] = {}
        for path in filter(Path.exists, [self.folder / PREDICTIONS, *sorted(self.unfinished.glob("*.jsonl"))]):
            with path.open("rb") as file:
                offset = 0
                for text in file:
                    if entry := _read(text, path, offset):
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


def _read(text: bytes, path: Path, offset: int) -> tuple[str, Kept] | None:
    """None for a line that a kill or a power cut has torn. Its item is predicted again."""
    try:
        line = json.loads(text)
        replies = sum(message["role"] == "assistant" for message in line.get("model_response_list", ()))
        kept = Kept(path, offset, line.get("error"), len(line.get("debug_data", ())), replies)
        return (str(line["question_id"]), kept) if text.endswith(b"\n") else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
