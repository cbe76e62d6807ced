"""The folder that `predict` writes, kept so that a kill at any moment loses only the items in progress.

Each start and host appends to a file of its own, so no line follows a torn one and no two writers meet.
"""

import functools
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxstream import console
from jaxstream.config import AHA_SCORE, DEFAULT_WINDOW, Usage
from jaxstream.data.annotations.item import Item
from jaxstream.data.chat_template import ChatTemplate
from jaxstream.data.example import Message
from jaxstream.data.video import frames_differ
from jaxstream.errors import UserError, counted, listing, option
from jaxstream.evaluation.cases import INPUTS, PREDICTIONS, SUMMARY
from jaxstream.files import PARTIAL_SUFFIX, read_object, read_versioned, replacing, write_json
from jaxstream.inference.engine import frame_tokens
from jaxstream.inference.moments import highlight_score
from jaxstream.weights.source import ModelSource

FORMAT = 2
UNFINISHED = "unfinished-predictions"

Line = dict[str, Any]
"""A line is an item's entry in the file of predictions."""


def stored_key(name: str) -> str:
    """The stored inputs know each option by its flag."""
    return "--" + name.replace("_", "-")


class IndexEntry(NamedTuple):
    """This says where an item's line is, and what the summary needs of it. The lines may not all fit in memory."""

    file: Path
    offset: int
    error: str | None
    frames: int
    replies: int


class Journal:
    def __init__(self, folder: Path, items: Sequence[Item], inputs: Mapping[str, Any]) -> None:
        """`inputs` holds all that a resume must not change."""
        self.folder, self.unfinished = folder, folder / UNFINISHED
        self.items, self._inputs = {str(item.id): item for item in items}, inputs

    def begin(self) -> int:
        """Takes the folder for these inputs, and lists for all hosts what is done. Returns this start's number."""
        outputs = [path for path in (self.folder / PREDICTIONS, self.folder / SUMMARY) if path.exists()]
        if outputs and not (self.folder / INPUTS).exists():
            raise UserError(f"{outputs[0]} has no {INPUTS} beside it; give another {option('out')}")
        sizes = {path: _size(path) for path in _videos(self.items.values())}
        if done := [id for id, entry in self.index().items() if entry.error is None]:
            self.check_inputs()
            watched = _videos(self.items[id] for id in done if id in self.items)
            before = {
                path: x for path, x in read_object(self.folder / INPUTS)["video_bytes"].items() if path in watched
            }
            changes = [
                f"{path}: had {size:,} bytes, has {sizes[path]:,}"
                for path, size in before.items()
                if size and sizes[path] not in (None, size)  # A video that has since gone does no harm.
            ]
            self._refuse("of videos that have changed", changes)
            sizes |= before
        else:
            # With nothing to mix up, a run that failed throughout may be tried with other inputs.
            self.clear()
            for path in outputs:
                path.unlink()
        write_json(self.folder / INPUTS, {"format": FORMAT, **self._inputs, "video_bytes": sizes})
        for leftover in self.folder.glob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink(missing_ok=True)
        start = 1 + max((int(path.name[:6]) for path in self.unfinished.glob("[0-9]" * 6 + "*")), default=0)
        write_json(self.start_file(start, "done"), done)
        return start

    def start_file(self, start: int, name: str | int) -> Path:
        return self.unfinished / f"{start:06d}-{name}.json"

    def check_inputs(self) -> None:
        stored, changes = read_versioned(self.folder / INPUTS, FORMAT), []
        for key, value in self._inputs.items():
            if stored.get(key) != value:
                name = option(key[2:].replace("-", "_")) if key.startswith("--") else key
                changes.append(f"{name}: was {json.dumps(stored.get(key))}, is {json.dumps(value)}")
        self._refuse("from other inputs", changes)

    def _refuse(self, reason: str, changes: Sequence[str]) -> None:
        if changes:
            title = f"{self.folder} holds predictions {reason}. Restore them, or give another {option('out')}:"
            raise UserError(listing(title, changes))

    def _files(self) -> list[Path]:
        return list(filter(Path.exists, [self.folder / PREDICTIONS, *sorted(self.unfinished.glob("*.jsonl"))]))

    def index(self) -> dict[str, IndexEntry]:
        """Finds for each id the line that succeeded, or else the latest failure."""
        found: dict[str, IndexEntry] = {}
        for path in self._files():
            for id, entry, _ in _read_lines(path):
                if id not in found or found[id].error is not None:
                    found[id] = entry
        return found

    def merge(self) -> dict[str, IndexEntry]:
        """Writes the file of predictions, in the order of the items. Returns the entries that it was made from."""
        index = self.index()
        if lost := self.items.keys() - index.keys():
            raise UserError(f"{self.unfinished} has lost {counted(len(lost), 'item')}; run the command again")
        with replacing(self.folder / PREDICTIONS) as merged:
            for id in self.items:
                with index[id].file.open("rb") as file:
                    file.seek(index[id].offset)
                    merged.write(file.readline())
        return {id: index[id] for id in self.items}

    def clear(self) -> None:
        shutil.rmtree(self.unfinished, ignore_errors=True)

    def upgrade(self, source: ModelSource, usage: Usage, given: Collection[str]) -> None:
        """Takes over a folder of format 1, whose default window and score weights were not the model's own.

        It keeps the lines that the same command would write now. A folder that differs in anything else is left for
        `begin` to refuse. The inputs are written last, and the rest may be done twice, so a kill does no harm.
        """
        path = self.folder / INPUTS
        if not path.exists() or (stored := read_versioned(path, FORMAT))["format"] != 1:
            return
        upgraded = stored | {"format": FORMAT}
        for name, old_default in {"window": DEFAULT_WINDOW, **AHA_SCORE}.items():
            if name not in given and stored.get(stored_key(name)) == old_default:
                upgraded[stored_key(name)] = self._inputs[stored_key(name)]
        if source.has_fingerprint(str(stored.get("MODEL")).removeprefix("weights ")):
            upgraded["MODEL"] = self._inputs["MODEL"]
        if any(upgraded.get(key) != value for key, value in self._inputs.items()):
            return

        template, weights = source.chat_template(usage.system), usage.model_dump(include=set(AHA_SCORE))
        cached_frames_differ = functools.cache(frames_differ)

        def is_stale(item: Item, line: Line, replies: int) -> bool:
            if upgraded["--window"] != stored["--window"] and _context_tokens(line, template, usage) > usage.window:
                return True
            if replies and usage.silent_heads:  # These heads need a context without replies.
                return True
            try:  # Format 1 read every video by the published rule.
                frames = item.path, item.fps, item.source_fps, item.max_frames
                return usage.layout != "published" and cached_frames_differ(*frames)
            except UserError:  # The line of a video that has gone cannot be made again.
                return False

        dropped = set()
        for file in self._files():
            with replacing(file) as new:
                for id, entry, line in _read_lines(file):
                    if self.items[id].video and is_stale(self.items[id], line, entry.replies):
                        dropped.add(id)
                        continue
                    for frame in line.get("debug_data", ()):
                        if "highlight_score" in frame:
                            scores = {head: frame[f"{head}_score"] for head in usage.heads}
                            frame["highlight_score"] = float(highlight_score(scores, **weights))
                    new.write(json.dumps(line | {"video": self.items[id].video}).encode() + b"\n")
        write_json(path, upgraded)
        if dropped:
            console.say(f"Predicting {counted(len(dropped), 'item')} again, which had a wrong context or wrong frames")


def _read_lines(path: Path) -> Iterator[tuple[str, IndexEntry, Line]]:
    """Skips a line that a kill or a power cut has torn, so that its item is predicted again."""
    with path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
                id, frames = str(line["question_id"]), len(line.get("debug_data", ()))
                replies = sum(message["role"] == "assistant" for message in line.get("model_response_list", ()))
            except (ValueError, KeyError, TypeError):
                continue
            if text.endswith(b"\n"):
                yield id, IndexEntry(path, file.tell() - len(text), line.get("error"), frames, replies), line


def _videos(items: Iterable[Item]) -> set[str]:
    return {os.path.realpath(path) for path in {item.path for item in items} if path}


def _size(video: str) -> int | None:
    try:
        return sum(file.stat().st_size for file in (Path(video).iterdir() if Path(video).is_dir() else [Path(video)]))
    except OSError:
        return None


def _context_tokens(line: Line, template: ChatTemplate, usage: Usage) -> int:
    """Returns an upper bound on the tokens that followed the sink."""
    tokens = len(line.get("debug_data", ())) * frame_tokens(template, usage)
    reopening = len(template.before_frame("frame", per_frame=True))
    for message in line.get("model_response_list", ()):
        if usage.keep_replies if message["role"] == "assistant" else message["time"]:
            tokens += len(template.message(Message(message["role"], message["content"]))) + reopening
    return tokens
