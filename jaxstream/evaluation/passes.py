"""A data set's items through one engine, those on one video in one pass, and the line that each becomes."""

import itertools
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxstream.data.annotations.item import Item
from jaxstream.data.example import Degradation, Message
from jaxstream.data.video import probe, read_frames
from jaxstream.data.video.transforms import degrade
from jaxstream.errors import UserError
from jaxstream.inference.batch import Failed, Seen, Task, run_tasks
from jaxstream.inference.dialogue import FrameResult
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.settings import WatchSettings
from jaxstream.weights.source import ModelSource

Line = dict[str, Any]
"""An item's entry in the file of predictions."""


class View(NamedTuple):
    """All that decides an item's frames."""

    path: str
    fps: float
    source_fps: Fraction | None
    degradations: tuple[Degradation, ...]
    max_frames: int | None


class Pass(NamedTuple):
    view: View | None
    """None for text alone."""
    items: list[Item]


def gathered(items: Iterable[tuple[View | None, Item]]) -> list[Pass]:
    """Items that see the same frames come together, wherever they stand in the data."""
    groups: dict[View | Item, Pass] = {}
    for view, item in items:
        groups.setdefault(view or item, Pass(view, [])).items.append(item)
    return list(groups.values())


def run_passes(model: LoadedModel, rows: int, passes: Iterable[Pass], stop: threading.Event) -> Iterator[Line]:
    """Each item's line, as it ends. The passes are at the model's rate, with at most `rows` items each."""
    engine = Engine(model, rows)
    refused: list[Line] = []
    moments: dict[Task, dict[int, list[FrameResult]]] = defaultdict(lambda: defaultdict(list))
    errors: dict[Task, dict[int, UserError]] = defaultdict(dict)

    def fits(item: Item) -> bool:
        """Asked of each alone, so that a bad query does not fail the others on its video."""
        try:
            model.dialogue(_messages(item))
        except UserError as error:
            refused.append(_line(item) | {"error": str(error)})
            return False
        return True

    def tasks() -> Iterator[Task]:
        for view, items in passes:
            if items := list(filter(fits, items)):
                # The next task is drawn while others run, so its video is open when its turn comes.
                opened = opener.submit(_open, view, model) if view else None
                yield Task(_frames(opened) if opened else None, list(map(_messages, items)), (items, opened))

    with ThreadPoolExecutor(1) as opener:
        for event in run_tasks(engine, tasks()):
            if stop.is_set():
                return
            if isinstance(event, Seen):
                moments[event.task][event.conversation].append(event.moment)
            elif isinstance(event, Failed):
                errors[event.task][event.conversation] = event.error
            else:
                (items, opened), seen, own = event.task.key, moments.pop(event.task, {}), errors.pop(event.task, {})
                for number, item in enumerate(items):
                    if error := own.get(number, event.error):
                        yield _line(item) | {"error": str(error)}
                    else:
                        yield _line(item) | _outcome(item, seen[number], opened and opened.result().duration)
    yield from refused


class _Opened(NamedTuple):
    duration: float
    frames: Iterator[np.ndarray]


def _open(view: View, model: LoadedModel) -> _Opened:
    fps, published = model.usage.frame_rate, model.reads_published_frames
    fit = None if view.degradations else max(model.geometry.size)  # Degradations act at the source's size.

    def spoiled() -> Iterator[np.ndarray]:
        whole = read_frames(view.path, fps, source_fps=view.source_fps, published=published, fit=fit)
        for index, rgb in enumerate(itertools.islice(whole, view.max_frames)):
            yield degrade(rgb, view.degradations, index, fps)

    duration, frames = float(probe(view.path, view.source_fps, published=published).duration), spoiled()
    return _Opened(duration, itertools.chain(list(itertools.islice(frames, 1)), frames))


def _frames(opened: Future[_Opened]) -> Iterator[np.ndarray]:
    yield from opened.result().frames


def _messages(item: Item) -> list[Message]:
    return item.prompt() if item.video else [one._replace(time=0) for one in item.prompt()]


def _said(message: Message) -> dict[str, Any]:
    return {"role": message.role, "content": message.text, "time": message.time or 0.0}


def _line(item: Item) -> Line:
    prompt = list(map(_said, item.prompt()))
    return {"question_id": item.id, "video": item.video, **item.extra, "prompt": prompt, "label": item.label()}


def _outcome(item: Item, moments: Sequence[FrameResult], duration: float | None) -> Line:
    asked = [one for one in item.prompt() if one.role == "user"]
    replies = [Message("assistant", moment.reply.text, moment.time) for moment in moments if moment.reply]
    if duration is None:
        return {"model_response_list": list(map(_said, asked + replies)), "debug_data": []}
    frames = [
        {"time": moment.time}
        | {f"{'highlight' if name == 'score' else name}_score": x for name, x in moment.scores.items()}
        for moment in moments
    ]
    talk = sorted(map(_said, asked + replies), key=lambda message: message["time"])
    return {"video_duration": duration, "model_response_list": talk, "debug_data": frames}


_MOST_QUERIES = 16
_LEAST_ROWS = {"cpu": 4, "accelerator": 8}
"""Rows reply together for the price of one, but an idle row costs a CPU as much as a busy one."""


def suited_rows(passes: Sequence[Pass], devices: Sequence[Any]) -> int:
    """A multiple of the most queries on a video, and no more than there is work for."""
    widest = min(max(len(one.items) for one in passes), _MOST_QUERIES)
    least = _LEAST_ROWS["cpu" if devices[0].platform == "cpu" else "accelerator"]
    each = sum(len(one.items) for one in passes) // len(devices)
    return widest * max(1, -(-min(least, each) // widest))


def run_replicas(
    source: ModelSource, settings: WatchSettings, passes: Sequence[Pass], devices: Sequence[Any], rows: int
) -> Generator[Line, None, None]:
    """Each item's line, as it ends on any device. An error on one stops them all."""
    by_rate: dict[float | None, deque[Pass]] = defaultdict(deque)
    for view, items in passes:
        by_rate[view.fps if view else None] += (
            Pass(view, items[first : first + rows]) for first in range(0, len(items), rows)
        )
    results: queue.SimpleQueue[Line | BaseException | None] = queue.SimpleQueue()
    stop = threading.Event()

    def work(device: Any) -> None:
        try:
            model = LoadedModel.load(source, settings, device)
            for fps, waiting in by_rate.items():
                at_rate = replace(model, usage=model.usage.model_copy(update={"fps": fps or model.usage.fps}))
                for line in run_passes(at_rate, rows, _drained(waiting, stop), stop):
                    results.put(line)
            results.put(None)
        except BaseException as error:
            results.put(error)

    threads = [threading.Thread(target=work, args=(device,), daemon=True) for device in devices]
    for thread in threads:
        thread.start()
    try:
        for _ in threads:
            while (result := results.get()) is not None:
                if isinstance(result, BaseException):
                    raise result
                yield result
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def _drained(waiting: deque[Pass], stop: threading.Event) -> Iterator[Pass]:
    while not stop.is_set():
        try:
            yield waiting.popleft()
        except IndexError:
            return
