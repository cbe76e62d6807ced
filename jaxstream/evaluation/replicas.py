"""Runs items on a replica of the model on each of a host's devices, and makes a line of predictions of each item."""

import itertools
import json
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxstream import console
from jaxstream.data.annotations.item import Item
from jaxstream.data.example import Message
from jaxstream.data.video import probe, read_frames
from jaxstream.data.video.transforms import degrade
from jaxstream.errors import UserError, counted
from jaxstream.evaluation.journal import Line
from jaxstream.inference.batch import Failed, Seen, Task, run_tasks
from jaxstream.inference.dialogue import FrameResult
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.settings import WatchSettings
from jaxstream.weights.source import ModelSource

Group = list[Item]
"""These items see the same frames, so they share the work of decoding and of the tower."""

_MOST_QUERIES = 16


def group_by_frames(items: Iterable[Item]) -> list[Group]:
    groups: dict[object, Group] = defaultdict(list)
    for item in items:
        frames = item.path, item.fps, item.source_fps, item.degradations, item.max_frames
        groups[frames if item.video else item].append(item)
    return list(groups.values())


def default_batch_size(groups: Sequence[Group], devices: Sequence[Any]) -> int:
    """Returns a multiple of the most queries on a video, and no more than there is work for."""
    widest = min(max(map(len, groups)), _MOST_QUERIES)
    # Rows reply together for the price of one, but an idle row costs a CPU as much as a busy one.
    wanted = min(4 if devices[0].platform == "cpu" else 8, sum(map(len, groups)) // len(devices))
    return widest * max(1, -(-wanted // widest))


def run_replicas(
    source: ModelSource, settings: WatchSettings, devices: Sequence[Any], groups: Sequence[Group], rows: int, path: Path
) -> None:
    """Adds a line to the new file at `path` as each item ends. An error on one device stops them all."""
    console.say(f"Devices: {len(devices)} on this host, with {counted(rows, 'item')} at once on each")
    by_fps: dict[float, list[Group]] = defaultdict(list)
    for group in groups:
        by_fps[float(group[0].fps or 0)] += (group[first : first + rows] for first in range(0, len(group), rows))
    # All devices draw from the same iterators, so each takes the next video when it has room.
    queues = {fps: iter(waiting) for fps, waiting in by_fps.items()}
    stop, writing = threading.Event(), threading.Lock()

    def work(device: Any) -> None:
        model = LoadedModel.load(source, settings, device)
        for fps, waiting in queues.items():
            at_fps = replace(model, usage=model.usage.model_copy(update={"fps": fps}))
            for line in predict_groups(at_fps, rows, waiting, stop):
                with writing:
                    print(json.dumps(line), file=file, flush=True)
                    bar.update()

    bar = console.progress(total=sum(map(len, groups)), unit=" items", leave=False)
    with bar, path.open("x") as file, ThreadPoolExecutor(len(devices)) as pool:
        try:
            for worker in as_completed([pool.submit(work, device) for device in devices]):
                worker.result()
        finally:
            stop.set()


def predict_groups(model: LoadedModel, rows: int, groups: Iterable[Group], stop: threading.Event) -> Iterator[Line]:
    """Yields each item's line as it ends. The groups are watched at the model's rate, and have at most `rows` items."""
    results: dict[Item, list[FrameResult]] = defaultdict(list)
    errors: dict[Item, UserError] = {}

    def tasks() -> Iterator[Task]:
        for group in groups:
            for item in group:
                try:  # Each is tried alone, so that a bad query does not fail the others on its video.
                    model.dialogue(_prompt(item))
                except UserError as error:
                    errors[item] = error
            if items := [item for item in group if item not in errors]:
                # The next task is drawn while others run, so its video is open when its turn comes.
                video = opener.submit(_open_video, items[0], model) if items[0].video else None
                yield Task(_frames(video) if video else None, list(map(_prompt, items)), (items, video))

    with ThreadPoolExecutor(1) as opener, closing(run_tasks(Engine(model, rows), tasks())) as events:
        for event in events:
            if stop.is_set():
                return
            items, video = event.task.key
            if isinstance(event, Seen):
                results[items[event.conversation]].append(event.moment)
            elif isinstance(event, Failed):
                errors[items[event.conversation]] = event.error
            else:
                for item in items:
                    frames, error = results.pop(item, []), errors.pop(item, event.error)
                    outcome = {"error": str(error)} if error else _prediction(item, frames, video and video.result()[0])
                    yield _line(item) | outcome
    for item, error in errors.items():  # Those that remain were refused before they started.
        yield _line(item) | {"error": str(error)}


def _open_video(item: Item, model: LoadedModel) -> tuple[float, Iterator[np.ndarray]]:
    """Returns the video's duration and its frames, of which the first is already decoded."""
    path, fps, published = str(item.path), model.usage.frame_rate, model.reads_published_frames
    duration = float(probe(path, item.source_fps, published=published).duration)
    fit = None if item.degradations else max(model.geometry.size)  # Degradations act at the source's size.
    decoded = itertools.islice(
        read_frames(path, fps, source_fps=item.source_fps, published=published, fit=fit), item.max_frames
    )
    frames = (degrade(rgb, item.degradations, index, fps) for index, rgb in enumerate(decoded))
    return duration, itertools.chain(list(itertools.islice(frames, 1)), frames)


def _frames(video: Future[tuple[float, Iterator[np.ndarray]]]) -> Iterator[np.ndarray]:
    yield from video.result()[1]


def _prompt(item: Item) -> list[Message]:
    return item.prompt() if item.video else [message._replace(time=0) for message in item.prompt()]


def _as_json(messages: Iterable[Message]) -> list[dict[str, Any]]:
    return [{"role": one.role, "content": one.text, "time": one.time or 0.0} for one in messages]


def _line(item: Item) -> Line:
    prompt = _as_json(item.prompt())
    return {"question_id": item.id, "video": item.video, **item.extra, "prompt": prompt, "label": item.label()}


def _prediction(item: Item, frames: Sequence[FrameResult], duration: float | None) -> Line:
    messages = [message for message in item.prompt() if message.role == "user"]
    messages += [Message("assistant", frame.reply.text, frame.time) for frame in frames if frame.reply]
    if duration is None:
        return {"model_response_list": _as_json(messages), "debug_data": []}
    messages.sort(key=lambda message: message.time or 0)
    scores = [
        {"time": frame.time}
        | {f"{'highlight' if name == 'score' else name}_score": value for name, value in frame.scores.items()}
        for frame in frames
    ]
    return {"video_duration": duration, "model_response_list": _as_json(messages), "debug_data": scores}
