"""Runs recordings and text prompts as one continuous batch: each takes free rows, and gives them up as it ends."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxstream.data.example import Message
from jaxstream.data.video import Prefetcher, read_frames
from jaxstream.errors import UserError
from jaxstream.inference.dialogue import FrameResult
from jaxstream.inference.engine import Engine
from jaxstream.inference.scheduler import Request, Scheduler


@dataclass(frozen=True, eq=False)
class Task:
    """One video, and the conversations that share its pass of the tower."""

    video: str | Path | Iterable[np.ndarray] | None
    """This is a file, or RGB frames at the model's rate. With None, each conversation is a prompt to answer once."""
    conversations: Sequence[Sequence[Message | tuple[float, str]]]
    """A user's message may be given as (seconds, text). There may be no more conversations than the engine has rows."""
    key: Any = None
    """This is the caller's name for the task."""
    is_preprocessed: bool = False
    """Whether the frames have already been through the model's `geometry.preprocess`."""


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
    """This follows a task's last result. After an error, the results before it still stand."""

    task: Task
    error: UserError | None


def run_tasks(engine: Engine, tasks: Iterable[Task]) -> Generator[Seen | Failed | Ended, None, None]:
    """Each conversation's results come in order. Tasks start in order, and may end in any."""
    scheduler, waiting = Scheduler(engine), iter(tasks)
    running: dict[Request, _RunningTask] = {}
    task = next(waiting, None)
    try:
        while task or running:
            while task and 0 < len(task.conversations) <= len(scheduler.free_rows):
                try:
                    started = _RunningTask(engine, task)
                except UserError as error:
                    yield Ended(task, error)
                else:
                    running[started.request] = started
                    scheduler.admit(started.request)
                task = next(waiting, None)
            if task and not (running and task.conversations):
                raise ValueError(f"a task takes from 1 to {engine.rows} conversations on this engine")
            for request, number, result in scheduler.step():
                yield Seen(running[request].task, number, result)
            for request, one in list(running.items()):
                yield from one.new_failures()
                if not request.is_busy:
                    scheduler.release(request)
                    running.pop(request).close()
                    yield Ended(one.task, request.error)
    finally:
        for one in running.values():
            one.close()


class _RunningTask:
    """A task's request, with a thread that decodes its video beside the device's work."""

    def __init__(self, engine: Engine, task: Task) -> None:
        model = engine.model
        self.task, self._reported = task, set[int]()
        self.request = Request([model.dialogue(messages) for messages in task.conversations])
        self._decoded: Prefetcher[np.ndarray] | None = None
        if task.video is None:
            for dialogue in self.request.dialogues:
                dialogue.ask()
            return
        frames, fps, geometry = task.video, model.usage.frame_rate, model.geometry
        if isinstance(frames, str | Path):
            frames = read_frames(frames, fps, published=model.reads_published_frames, fit=geometry.fit)
        prepare = np.asarray if task.is_preprocessed else geometry.preprocess
        self._decoded = Prefetcher(frames, prepare, 2 * engine.chunk * len(task.conversations))
        self.request.recording = zip((float(index / fps) for index in itertools.count()), self._decoded, strict=False)

    def new_failures(self) -> Iterator[Failed]:
        for number, dialogue in enumerate(self.request.dialogues):
            if dialogue.error and number not in self._reported:
                self._reported.add(number)
                yield Failed(self.task, number, dialogue.error)

    def close(self) -> None:
        if self._decoded:
            self._decoded.close()
