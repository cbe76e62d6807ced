"""Recordings and text prompts through one engine: each takes free rows, and gives them up as it ends."""

import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxstream.data.video import read_frames
from jaxstream.data.video.prefetch import Prefetcher
from jaxstream.data.video.transforms import letterbox
from jaxstream.errors import UserError
from jaxstream.inference.dialogue import FrameResult, TimedText
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel

_MOST_CHUNKS_AHEAD = 4
"""How far one query may run ahead of another on the same video, whose features wait for it meanwhile."""


@dataclass(frozen=True, eq=False)
class Task:
    """One video, and the conversations that share its pass of the tower."""

    video: str | Path | Iterable[np.ndarray] | None
    """A file, or RGB frames at the model's rate. With None, each conversation is a prompt to answer once."""
    conversations: Sequence[Sequence[TimedText]]
    """For each, the user's messages as (seconds, text). There may be no more than the engine has rows."""
    key: Any = None
    """The caller's name for it."""


class Seen(NamedTuple):
    task: Task
    conversation: int
    moment: FrameResult


class Failed(NamedTuple):
    """One conversation has stopped, and the task's others go on."""

    task: Task
    conversation: int
    error: UserError


class Ended(NamedTuple):
    """Follows a task's last moment. After an error, the moments before it still stand."""

    task: Task
    error: UserError | None


def wants_published_frames(model: LoadedModel) -> bool:
    """The published layout reproduces the papers' tables, so it also reads frames as the reference does."""
    return model.usage.layout == "published"


def run_tasks(engine: Engine, tasks: Iterable[Task]) -> Generator[Seen | Failed | Ended, None, None]:
    """Each conversation's moments come in order. Tasks start in order, and may end in any."""
    waiting = iter(tasks)
    running: list[_Running] = []
    task = next(waiting, None)
    try:
        while task or running:
            while task and 0 < len(task.conversations) <= engine.rows.count(None):
                try:
                    running.append(_Running(engine, task))
                except UserError as error:
                    yield Ended(task, error)
                task = next(waiting, None)
            if task and not (running and task.conversations):
                raise ValueError(f"a task takes from 1 to {len(engine.rows)} conversations on this engine")
            _feed(engine, running)
            owners = {row: (one.task, number) for one in running for number, row in enumerate(one.rows)}
            for row, moment in engine.step():
                yield Seen(*owners[row], moment)
            for one in running:
                yield from one.take_failures()
            for one in [one for one in running if one.is_over]:
                running.remove(one)
                one.close()
                yield Ended(one.task, one.error)
    finally:
        for one in running:
            one.close()


def _feed(engine: Engine, running: Sequence["_Running"]) -> None:
    """The frames of all videos share the tower's blocks."""
    wanted = [(one, *frame) for one in running for frame in one.next_frames()]
    if wanted:
        features = engine.model.features([picture for *_, picture in wanted], engine.chunk * len(engine.rows))
        for (one, time, _), feature in zip(wanted, features, strict=True):
            for dialogue in one.dialogues.values():
                dialogue.frames.append((time, feature))


class _Running:
    """A task in its rows, with a thread that decodes its video beside the device's work."""

    def __init__(self, engine: Engine, task: Task) -> None:
        self.task, self._engine = task, engine
        self.error: UserError | None = None
        self.dialogues = dict(enumerate(map(engine.dialogue, task.conversations)))
        """Those that have not failed, by their number in the task."""
        self._read_all = task.video is None
        self._decoded: Prefetcher[np.ndarray] | None = None
        fps = engine.model.usage.frame_rate
        self._times = (float(index / fps) for index in itertools.count())
        if task.video is None:
            for dialogue in self.dialogues.values():
                dialogue.ask()
        else:
            frames, size = task.video, engine.model.image_size
            if isinstance(frames, str | Path):
                frames = read_frames(frames, fps, published=wants_published_frames(engine.model), fit=size)
            fitted = functools.partial(letterbox, size=size)
            self._decoded = Prefetcher(frames, fitted, 2 * engine.chunk * len(self.dialogues))
        self.rows = [place for place, row in enumerate(engine.rows) if row is None][: len(self.dialogues)]
        for row, dialogue in zip(self.rows, self.dialogues.values(), strict=True):
            engine.rows[row] = dialogue

    def next_frames(self) -> Iterator[tuple[float, np.ndarray]]:
        """A chunk for each of the task's rows, so that the tower's blocks are full when the rows are."""
        chunk, held = self._engine.chunk, [len(dialogue.frames) for dialogue in self.dialogues.values()]
        batch = chunk * len(self.rows)
        if self._read_all or min(held) >= chunk or max(held) >= _MOST_CHUNKS_AHEAD * batch:
            return
        assert self._decoded
        try:
            for _ in range(batch):
                yield next(self._times), next(self._decoded)
        except StopIteration:
            self._read_all = True
        except UserError as error:
            self._read_all, self.error = True, error

    def take_failures(self) -> Iterator[Failed]:
        for number, dialogue in list(self.dialogues.items()):
            if dialogue.error:
                del self.dialogues[number]
                yield Failed(self.task, number, dialogue.error)

    @property
    def is_over(self) -> bool:
        return not any(dialogue.is_busy or not self._read_all for dialogue in self.dialogues.values())

    def close(self) -> None:
        for row in self.rows:
            self._engine.rows[row] = None
        if self._decoded:
            self._decoded.close()
