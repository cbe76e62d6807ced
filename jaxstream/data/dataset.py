"""Turns the items of one data set into training examples, and counts everything that is left out on the way."""

import functools
import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from jaxstream.config import Config, exact
from jaxstream.data.annotations import Annotations
from jaxstream.data.annotations.item import Item
from jaxstream.data.annotations.labels import INFORMATIVE, RELEVANCE, ExampleBuilder, Unusable
from jaxstream.data.example import Clip, Example, Message, StreamTurn
from jaxstream.data.left_out import LeftOut, also_as_hours, by_cause, check_scores, check_times, see_rows
from jaxstream.data.probing import ProbeResult, probe_videos
from jaxstream.data.prompts import Wordings, draw
from jaxstream.errors import listing

DEFAULT_FPS = 2
DEFAULT_MAX_FRAMES = 128

MIN_SAMPLE = 256
"""Under `max_examples`, at least this many items are probed at once, so that the fraction of missing videos is fair."""


class Dataset:
    def __init__(self, annotations: Annotations, config: Config, pinned: Mapping[str, Any], need_stretch: bool):
        source, self.format, self._items = annotations
        self.name = source.name
        self.entry = source.entry
        self.videos: dict[str, ProbeResult] = {}
        self._config = config
        self._wordings = Wordings(config.prompts)
        self._fps = exact(self.entry.frame_fps or config.video.fps or self.format.fps or DEFAULT_FPS)
        self._max_frames = self.entry.max_num_frames or config.video.max_frames or DEFAULT_MAX_FRAMES
        self.max_frames_key = "max_num_frames" if self.entry.max_num_frames else "video.max_frames"
        """The key with which the user changes this set's frame limit."""
        self._dropped: list[LeftOut] = []
        self._partly_used: list[LeftOut] = []
        self._rows_of_missing: dict[str, list[str]] = defaultdict(list)
        self._skipped = Counter(source.skipped)
        self._truncations: list[tuple[int, int, int]] = []
        self._built = self._build(pinned, need_stretch)
        self.examples = [example for item in self._items for example in self._built.get(item, ())]

    def _build(self, pinned: Mapping[str, Any], need_stretch: bool) -> dict[Item, list[Example]]:
        waiting = self._items
        wanted = self.entry.max_examples or len(waiting)
        if wanted < len(waiting):
            waiting = sorted(waiting, key=lambda item: draw(self._config.seed, self.name, item.rng_key, "sample"))
        built: dict[Item, list[Example]] = {}
        # Videos are probed in rounds, so that a sample of a large set probes few more than it uses.
        while waiting and len(built) < wanted:
            count = max(wanted - len(built), MIN_SAMPLE, len(self.videos) // 4)
            batch, waiting = waiting[:count], waiting[count:]
            names = [item.video for item in batch if item.video]
            self.videos |= probe_videos(self.entry.video_root, names, pinned, need_stretch)
            for item in batch:
                if len(built) < wanted and (examples := self._examples(item)):
                    built[item] = examples
        suspect = also_as_hours(built, self._dropped)
        self._dropped += suspect.values()
        return {item: examples for item, examples in built.items() if item not in suspect}

    def _examples(self, item: Item) -> list[Example]:
        try:
            return self._video_examples(item, item.video) if item.video else [self._text_example(item)]
        except Unusable as cause:
            self._dropped.append(LeftOut(item.video, item.id, str(cause), cause.places or list(item.places.values())))
            return []

    def _text_example(self, item: Item) -> Example:
        if not item.replies:
            raise Unusable("a row of text has no reply to learn")
        opening = [Message("user", item.query)] if item.query else []
        turns = [Message(message.role, message.text, learn=message.learn) for message in item.messages]
        return Example(str(item.id), self.name, None, (*opening, *turns), rng_key=item.rng_key)

    def _video_examples(self, item: Item, name: str) -> list[Example]:
        video = self.videos[name]
        if isinstance(video, str):
            self._rows_of_missing[name] += item.places.values()
            return []
        if not video.size and not item.source_fps:
            raise Unusable("the video is a folder, and no source_fps gives the rate of its images")
        image_rate = None if video.size else item.source_fps
        duration = video.duration / image_rate if image_rate else video.duration
        item_draw = functools.partial(draw, self._config.seed, self.name, item.rng_key)
        builder = ExampleBuilder(duration, self._fps, item_draw, self._wordings)
        if not builder.frames:
            key = "frame_fps" if self.entry.frame_fps else "video.fps"
            raise Unusable(f"the video is shorter than one frame at this {key}")
        if self.format.is_plain:
            check_times(item, duration, self._fps)
            builder.lost += check_scores(item, duration)
        self.format.lay_out(item, builder)
        truncation = None if self.format.windows else builder.truncate(self._max_frames)
        windows = list(builder.windows(self._max_frames))
        if truncation:
            self._truncations.append(truncation)
        if builder.skipped:
            self._skipped.update(builder.skipped)
        self._partly_used += [LeftOut(name, item.id, cause, [place]) for cause, place in builder.lost]
        path = os.path.join(self.entry.video_root, name)  # noqa: PTH118 - several times faster than Path
        examples = []
        for frames, turns, labels in windows:
            suffix = f"@{frames.start}" if len(windows) > 1 else ""
            clip = Clip(path, name, self._fps, frames.start, len(frames), item.degradations, image_rate, video.aspect)
            id, rng_key = f"{item.id}{suffix}", item.rng_key + suffix
            examples.append(Example(id, self.name, clip, turns, labels, builder.query, rng_key=rng_key))
        return examples

    def _missing_videos(self) -> list[LeftOut]:
        causes = {name: found for name, found in self.videos.items() if isinstance(found, str)}
        return [LeftOut(name, "", cause, self._rows_of_missing[name]) for name, cause in causes.items()]

    def left_out(self) -> list[dict[str, str]]:
        return [one.record(self.name) for one in self._missing_videos() + self._dropped + self._partly_used]

    def problem(self, resuming: bool) -> str | None:
        """Says why the run cannot go on with this data set. A resumed run keeps the examples that it began with."""
        missing = self._missing_videos()
        fraction = self._config.loader.max_missing_share
        too_many = f"cannot be used, which is more than loader.max_missing_share={fraction:g}"
        if len(missing) > exact(fraction) * len(self.videos):
            title = f"{self.name}: {len(missing):,} of {len(self.videos):,} videos {too_many}."
            first = [f"{self.entry.video_root / str(one.video)}: {one.cause}" for one in missing[:5]]
            return listing(f"{title} Check video_root, or raise that limit. The first:", first)
        if not self.examples:
            return listing(f"{self.name}: {self.entry.anno_file} gives no usable example", self.notes())
        tried = len(self._dropped) + len(self._built)
        if len(self._dropped) > exact(fraction) * tried and not resuming:
            title = f"{self.name}: {len(self._dropped):,} of the {tried:,} examples in {self.entry.anno_file}"
            return listing(f"{title} {too_many}. Fix them, or raise that limit:", by_cause(self._dropped))
        return None

    def notes(self) -> list[str]:
        """Returns a line for each way in which the examples hold less than the annotations."""
        lines = []
        limit = f"{self.max_frames_key}={self._max_frames}"
        if len(self._built) == self.entry.max_examples and len(self._items) > len(self._built):
            lines.append(f"max_examples took {len(self._built):,} of {len(self._items):,} examples")
        if windows := [len(examples) for examples in self._built.values() if len(examples) > 1]:
            lines.append(f"{limit} split {len(windows):,} long examples into {sum(windows):,} windows")
        lines += self._labels_without_a_head()
        if missing := self._missing_videos():
            causes = _list_counts(Counter(one.cause.partition(":")[0] for one in missing))
            lines.append(f"videos left out: {len(missing):,} of {len(self.videos):,} ({causes}){see_rows(missing)}")
        lines += [f"examples left out: {line}" for line in by_cause(self._dropped)]
        lines += [f"rows not used in full: {line}" for line in by_cause(self._partly_used)]
        if self._skipped:
            lines.append(f"skipped: {_list_counts(self._skipped)}")
        if self._truncations:
            frames, labels, replies = map(sum, zip(*self._truncations, strict=True))
            lost = f"{frames:,} frames, {labels:,} labels above 0 and {replies:,} replies"
            lines.append(f"{limit} cut {len(self._truncations):,} examples, losing {lost}")
        return lines

    def _labels_without_a_head(self) -> list[str]:
        """The data are read before the model, so the model's own heads are not known yet."""
        model = self._config.model
        named = {head for head, kind in model.heads.items() if kind}
        expected = named | {INFORMATIVE, RELEVANCE} if model.adapter else named
        unknown = sorted({head for example in self.examples for head in example.labels} - expected)
        cause = "as model.heads has no such head"
        if model.adapter or not named:
            cause = f"unless the {'adapter' if model.adapter else 'base'} has their head"
        return [f"labels unused, {cause}: {', '.join(unknown)}"] if unknown else []

    def fingerprint(self, examples: Sequence[Example]) -> bytes:
        """Hashes some of this set's examples and their videos. No folder enters the hash."""
        digest = hashlib.sha256()
        for example in examples:
            # Each field is spelled out, so that one added later does not stop earlier runs from resuming.
            facts: list[object] = [example.rng_key]
            for turn in example.turns:
                if isinstance(turn, StreamTurn):
                    facts.append((turn.frames, turn.per_frame))
                else:
                    facts.append((turn.role, turn.text, turn.learn, turn.span))
            if clip := example.clip:
                video = self.videos[clip.name]
                assert not isinstance(video, str)
                facts += [clip.name, video.identity, str(clip.fps), clip.first, clip.count, clip.degradations]
                if clip.source_fps:
                    facts.append(str(clip.source_fps))
            digest.update(ascii(facts).encode())
            for head, values in sorted(example.labels.items()):
                digest.update(head.encode() + values.tobytes())
        return digest.digest()


def _list_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items())
