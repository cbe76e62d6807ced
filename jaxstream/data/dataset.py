"""One data set: its items meet their videos and become conversations, and every loss is counted."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from jaxstream.config import Config, exact
from jaxstream.data.annotations import Annotations
from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.plain_layout import ALSO_AS_HOURS, AS_HOURS
from jaxstream.data.annotations.timeline import INFORMATIVE, RELEVANCE, Cut, Timeline, Unusable
from jaxstream.data.catalog import Finding, survey
from jaxstream.data.example import Clip, Example, Message, StreamTurn
from jaxstream.data.losses import ROWS_ON_SCREEN, Loss, by_cause, rows_named
from jaxstream.data.prompts import Wordings, draw
from jaxstream.errors import listing

MIN_SAMPLE = 256
"""Under `max_examples`, the fewest items to probe at once, so that the share of missing videos is fair."""


class Dataset:
    def __init__(self, annotations: Annotations, config: Config, pinned: Mapping[str, Any]):
        source, self._kind, items = annotations
        self.name, self.entry = source.name, source.entry
        self.is_plain = self._kind.is_plain
        self.videos: dict[str, Finding] = {}
        self._config = config
        self._wordings = Wordings(config.prompts)
        self._fps = exact(self.entry.frame_fps)
        self._dropped: list[Loss] = []
        self._lost: list[Loss] = []
        self._rows_of_missing: dict[str, list[str]] = defaultdict(list)
        self._skipped = Counter(source.skipped)
        self._cuts: list[Cut] = []
        self._annotated = len(items)
        self._used = self._windowed = 0
        self.examples = self._build(items, pinned)

    def _build(self, items: Sequence[Item], pinned: Mapping[str, Any]) -> list[Example]:
        ids = _ids(items)
        wanted = self.entry.max_examples or len(items)
        waiting = list(range(len(items)))
        if wanted < len(items):
            waiting.sort(key=lambda index: draw(self._config.seed, self.name, ids[index], "sample"))
        built: dict[int, list[Example]] = {}
        # In rounds, so that a sample of a large set probes few more videos than it uses.
        while waiting and len(built) < wanted:
            count = max(wanted - len(built), MIN_SAMPLE, len(self.videos) // 4)
            batch, waiting = waiting[:count], waiting[count:]
            names = [name for index in batch if (name := items[index].video)]
            self.videos |= survey(self.entry.video_root, names, pinned)
            for index in batch:
                if len(built) < wanted and (examples := self._examples(ids[index], items[index])):
                    built[index] = examples
        if any(loss.cause == AS_HOURS for loss in self._dropped):
            # The same fault leaves early times inside a long video, where they would mark the wrong frames.
            for index in [index for index in built if items[index].as_hours]:
                self._windowed -= len(built.pop(index)) > 1
                self._dropped.append(Loss(items[index].video or "", ids[index], ALSO_AS_HOURS, items[index].as_hours))
        self._used = len(built)
        return [example for index in sorted(built) for example in built[index]]

    def _examples(self, id: str, item: Item) -> list[Example]:
        try:
            return self._watched(id, item, item.video) if item.video else [self._text(id, item)]
        except Unusable as cause:
            self._dropped.append(Loss(item.video or "", id, str(cause), cause.places or list(item.places.values())))
            return []

    def _text(self, id: str, item: Item) -> Example:
        if not item.replies:
            raise Unusable("a row of text has no reply to learn")
        opening = [Message("user", item.query)] if item.query else []
        turns = [Message(said.role, said.text, learn=said.learn) for said in item.messages]
        return Example(id, self.name, None, (*opening, *turns))

    def _watched(self, id: str, item: Item, name: str) -> list[Example]:
        video = self.videos[name]
        if isinstance(video, str):
            self._rows_of_missing[name] += item.places.values()
            return []
        if not video.size and not item.source_fps:
            raise Unusable("the video is a folder, and no source_fps gives the rate of its images")
        rate = None if video.size else item.source_fps
        duration = video.duration / rate if rate else video.duration
        timeline = Timeline(self.name, id, duration, self._fps, self._config.seed, self._wordings)
        self._kind.write(item, timeline)
        cut = None if self._kind.windows else timeline.cut(self.entry.max_num_frames)
        path = os.path.join(self.entry.video_root, name)  # noqa: PTH118 - several times faster than Path
        whole = Clip(path, name, self._fps, 0, timeline.frames, item.degradations, rate)
        examples = timeline.conversations(whole, self.entry.max_num_frames)
        self._windowed += len(examples) > 1
        if timeline.skipped:
            self._skipped.update(timeline.skipped)
        self._lost += [Loss(name, id, cause, [place]) for cause, place in timeline.lost]
        if cut:
            self._cuts.append(cut)
        return examples

    def _missing(self) -> dict[str, str]:
        return {name: found for name, found in self.videos.items() if isinstance(found, str)}

    def left_out(self) -> list[dict[str, str]]:
        videos = [Loss(name, "", why, self._rows_of_missing[name]) for name, why in self._missing().items()]
        return [loss.record(self.name) for loss in videos + self._dropped + self._lost]

    def problem(self, resuming: bool) -> str | None:
        """Why the run cannot go on with this data set, if it cannot. A resumed run keeps the examples it began with."""
        missing, share = self._missing(), self._config.loader.max_missing_share
        if len(missing) > exact(share) * len(self.videos):
            title = (
                f"{self.name}: {len(missing):,} of {len(self.videos):,} videos cannot be used, which is more "
                f"than loader.max_missing_share={share:g}. Check video_root, or raise the share. The first:"
            )
            return listing(title, [f"{self.entry.video_root / n}: {missing[n]}" for n in list(missing)[:5]])
        if not self.examples:
            return listing(f"{self.name}: {self.entry.anno_file} gives no usable example", self.notes())
        dropped, tried = len(self._dropped), len(self._dropped) + self._used
        if dropped > exact(share) * tried and not resuming:
            title = (
                f"{self.name}: {dropped:,} of the {tried:,} examples in {self.entry.anno_file} cannot be used, which "
                f"is more than loader.max_missing_share={share:g}. Mend them, or raise the share:"
            )
            return listing(title, by_cause(self._dropped))
        return None

    def notes(self) -> list[str]:
        """A line for each way in which the examples hold less than the annotations."""
        lines = []
        if self._used == self.entry.max_examples and self._annotated > self._used:
            lines.append(f"max_examples took {self._used:,} of {self._annotated:,} examples")
        if self._windowed:
            windows = len(self.examples) - self._used + self._windowed
            lines.append(
                f"max_num_frames={self.entry.max_num_frames} split {self._windowed:,} long examples "
                f"into {windows:,} windows"
            )
        lines += self._headless_labels()
        if missing := self._missing():
            causes = _counted(Counter(cause.partition(":")[0] for cause in missing.values()))
            rows = rows_named([row for rows in self._rows_of_missing.values() for row in rows], ROWS_ON_SCREEN)
            see = f"; see {rows}" if rows else ""
            lines.append(f"videos left out: {len(missing):,} of {len(self.videos):,} ({causes}){see}")
        lines += [f"examples left out: {line}" for line in by_cause(self._dropped)]
        lines += [f"rows not used in full: {line}" for line in by_cause(self._lost)]
        if self._skipped:
            lines.append(f"skipped: {_counted(self._skipped)}")
        if self._cuts:
            lost = Cut(*map(sum, zip(*self._cuts, strict=True)))
            lines.append(
                f"max_num_frames={self.entry.max_num_frames} cut {len(self._cuts):,} examples, losing "
                f"{lost.frames:,} frames, {lost.labels:,} labels above 0 and {lost.replies:,} replies"
            )
        return lines

    def _headless_labels(self) -> list[str]:
        """The data are read before the model, whose own heads are therefore not known yet."""
        model = self._config.model
        named = {head for head, kind in model.heads.items() if kind}
        expected = named | {INFORMATIVE, RELEVANCE} if model.adapter else named
        unknown = sorted({head for example in self.examples for head in example.labels} - expected)
        cause = "as model.heads has no such head"
        if model.adapter or not named:
            cause = f"unless the {'adapter' if model.adapter else 'base'} has their head"
        return [f"labels unused, {cause}: {', '.join(unknown)}"] if unknown else []

    def fingerprint(self, examples: Sequence[Example]) -> bytes:
        """A hash of some of this set's examples and of their videos, with no folder in it."""
        digest = hashlib.sha256()
        for example in examples:
            facts: list[object] = [example.id, *map(_facts, example.turns)]
            if clip := example.clip:
                video = tuple(self.videos[clip.name])
                facts += [clip.name, video, str(clip.fps), clip.first, clip.count, clip.degradations]
                facts += [str(clip.source_fps)] if clip.source_fps else []
            digest.update(ascii(facts).encode())
            for head, values in sorted(example.labels.items()):
                digest.update(head.encode() + values.tobytes())
        return digest.digest()


def _facts(turn: Message | StreamTurn) -> tuple[object, ...]:
    """Spelled out, so that a field added later does not stop earlier runs from resuming."""
    if isinstance(turn, StreamTurn):
        return turn.frames, turn.per_frame
    return turn.role, turn.text, turn.learn, turn.span


def _ids(items: Sequence[Item]) -> list[str]:
    """Numbers examples within their video, so that edits to one video's annotations move no other's draws."""
    seen: Counter[str | None] = Counter()
    ids = []
    for item in items:
        seen[item.video] += 1
        ids.append(f"{item.video or 'text'}#{seen[item.video]}")
    return ids


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items())
