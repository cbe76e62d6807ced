"""One data set: its drafts meet their videos and become conversations, and every loss is counted."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from jaxstream.config import Config
from jaxstream.data.catalog import Finding, survey
from jaxstream.data.conversation import Conversation
from jaxstream.data.prompts import Wordings, draw
from jaxstream.data.readers.source import Draft, Source
from jaxstream.data.readers.timeline import Cut, Timeline, Unusable, exact
from jaxstream.errors import listing

MIN_SAMPLE = 256
"""Under `max_examples`, the fewest drafts to probe at once, so that the share of missing videos is fair."""


class Dataset:
    def __init__(self, source: Source, drafts: Sequence[Draft], config: Config, pinned: Mapping[str, Any]):
        self.name, self.entry = source.name, source.entry
        self.videos: dict[str, Finding] = {}
        self._config = config
        self._wordings = Wordings(config.prompts)
        self._fps = exact(self.entry.frame_fps)
        self._dropped: list[dict[str, str]] = []
        self._skipped = Counter(source.skipped)
        self._cuts: list[Cut] = []
        self._annotated = len(drafts)
        self.examples = self._build(drafts, pinned)

    def _build(self, drafts: Sequence[Draft], pinned: Mapping[str, Any]) -> list[Conversation]:
        ids = _ids(drafts)
        wanted = self.entry.max_examples or len(drafts)
        waiting = list(range(len(drafts)))
        if wanted < len(drafts):
            waiting.sort(key=lambda index: draw(self._config.seed, self.name, ids[index], "sample"))
        built: dict[int, Conversation] = {}
        # In rounds, so that a sample of a large set probes few more videos than it uses.
        while waiting and len(built) < wanted:
            count = max(wanted - len(built), MIN_SAMPLE, len(self.videos) // 4)
            batch, waiting = waiting[:count], waiting[count:]
            self.videos |= survey(self.entry.video_root, (drafts[index].video for index in batch), pinned)
            for index in batch:
                if len(built) < wanted and (example := self._example(ids[index], drafts[index])):
                    built[index] = example
        return [built[index] for index in sorted(built)]

    def _example(self, id: str, draft: Draft) -> Conversation | None:
        video = self.videos[draft.video]
        if isinstance(video, str):
            return None
        try:
            timeline = Timeline(self.name, id, video.duration, self._fps, self._config.seed, self._wordings)
            draft.write(timeline)
            cut = timeline.cut(self.entry.max_num_frames)
            example = timeline.conversation(self.entry.video_root, draft.video)
        except Unusable as cause:
            self._dropped.append(
                {"dataset": self.name, "video": draft.video, "example": id, "cause": str(cause)}
            )
            return None
        if timeline.skipped:
            self._skipped.update(timeline.skipped)
        if cut:
            self._cuts.append(cut)
        return example

    def _missing(self) -> dict[str, str]:
        return {name: found for name, found in self.videos.items() if isinstance(found, str)}

    def left_out(self) -> list[dict[str, str]]:
        videos = [
            {"dataset": self.name, "video": name, "cause": why} for name, why in self._missing().items()
        ]
        return videos + self._dropped

    def problem(self) -> str | None:
        """Why the run cannot go on with this data set, if it cannot."""
        missing, share = self._missing(), self._config.loader.max_missing_share
        if len(missing) > exact(share) * len(self.videos):
            title = (
                f"{self.name}: {len(missing):,} of {len(self.videos):,} videos cannot be used, which is more "
                f"than loader.max_missing_share={share:g}. Check video_root, or raise the share. The first:"
            )
            return listing(title, [f"{self.entry.video_root / n}: {missing[n]}" for n in list(missing)[:5]])
        if not self.examples:
            return listing(f"{self.name}: {self.entry.anno_file} gives no usable example", self.notes())
        return None

    def notes(self) -> list[str]:
        """A line for each way in which the examples hold less than the annotations."""
        lines = []
        if len(self.examples) == self.entry.max_examples and self._annotated > len(self.examples):
            lines.append(f"max_examples took {len(self.examples):,} of {self._annotated:,} examples")
        if missing := self._missing():
            causes = _counted(Counter(cause.partition(":")[0] for cause in missing.values()))
            lines.append(f"videos left out: {len(missing):,} of {len(self.videos):,} ({causes})")
        for cause, count in Counter(example["cause"] for example in self._dropped).items():
            lines.append(f"examples left out: {count:,}, as {cause}")
        if self._skipped:
            lines.append(f"skipped: {_counted(self._skipped)}")
        if self._cuts:
            lost = Cut(*map(sum, zip(*self._cuts, strict=True)))
            lines.append(
                f"max_num_frames={self.entry.max_num_frames} cut {len(self._cuts):,} examples, losing "
                f"{lost.frames:,} frames, {lost.labels:,} labels above 0 and {lost.replies:,} replies"
            )
        return lines

    def fingerprint(self, examples: Sequence[Conversation]) -> bytes:
        """A hash of some of this set's examples and of their videos, with no folder in it."""
        digest = hashlib.sha256()
        for example in examples:
            facts: list[object] = [example.id, example.turns]
            if clip := example.clip:
                video = tuple(self.videos[clip.name])
                facts += [clip.name, video, str(clip.fps), clip.first, clip.count, clip.degradations]
            digest.update(ascii(facts).encode())
            for head, values in sorted(example.labels.items()):
                digest.update(head.encode() + values.tobytes())
        return digest.digest()


def _ids(drafts: Sequence[Draft]) -> list[str]:
    """Numbers examples within their video, so that edits to one video's annotations move no other's draws."""
    seen: Counter[str] = Counter()
    ids = []
    for draft in drafts:
        seen[draft.video] += 1
        ids.append(f"{draft.video}#{seen[draft.video]}")
    return ids


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items())
