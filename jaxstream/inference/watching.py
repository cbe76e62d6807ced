"""Watches one file or live source from start to end, for `watch`, the page and the Python API."""

import functools
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from os import PathLike, fspath
from pathlib import Path

import numpy as np

from jaxstream import console, runtime
from jaxstream.data.video import frames_differ, read_in_stripes
from jaxstream.data.video.container import Container
from jaxstream.data.video.display import Renderer
from jaxstream.data.video.live import LiveSource, is_live
from jaxstream.files import expanded
from jaxstream.hardware import usable_cores
from jaxstream.inference.batch import Seen, Task, run_tasks
from jaxstream.inference.dialogue import FrameResult
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.results import Thumbnails, thumbnail
from jaxstream.inference.session import Session
from jaxstream.inference.settings import WatchSettings, check_can_score
from jaxstream.inference.trigger import TIME_ROUNDING
from jaxstream.weights.load import open_model
from jaxstream.weights.source import ModelSource

Messages = Sequence[tuple[float, str]]
Results = Generator[tuple[int, FrameResult], None, None]
"""Each result comes with the number of its query."""

_SECONDS_BETWEEN_NOTES = 10


def open_to_watch(model: str | PathLike, settings: WatchSettings) -> ModelSource:
    """Refuses a model that has no scores to give, before its weights are read."""
    runtime.start()
    source = open_model(fspath(model), settings.checkpoint)
    check_can_score(fspath(model), bool(source.spec.tower), settings.applied_to(source.usage))
    return source


def open_video(video: str | PathLike) -> Path | None:
    """Gives the path of a file that can be read, or None for a live source."""
    if is_live(fspath(video)):
        return None
    Container(path := expanded(fspath(video))).close()
    return path


def frame_results(
    model: LoadedModel,
    video: Path | str,
    queries: Sequence[str],
    messages: Messages = (),
    thumbnails: Thumbnails | None = None,
    reconnect_seconds: float = 60,
) -> Results:
    """`video` is a file's path, or a live source's name. If it breaks, the error follows the last sound frame."""
    if isinstance(video, Path):
        return _watch_file(model, video, queries, messages, thumbnails)
    source = LiveSource(video, model.usage.frame_rate, reconnect_seconds, console.say)
    return _watch_live(model, source, queries, messages, thumbnails)


def note_late_messages(messages: Messages, reached: float) -> None:
    for at, text in messages:
        if at > reached + TIME_ROUNDING:
            console.say(f"The message at {at:g} s came after the last frame: {text}")


def _watch_file(
    model: LoadedModel, video: Path, queries: Sequence[str], messages: Messages, thumbnails: Thumbnails | None
) -> Results:
    fps, geometry, published = model.usage.frame_rate, model.geometry, model.reads_published_frames
    read = functools.partial(read_in_stripes, video, fps, cores=usable_cores(), fit=geometry.fit)
    # Thumbnails show the video as a player does, so published frames that differ from that cannot serve.
    apart = bool(thumbnails) and published and frames_differ(video, fps)

    def prepare(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return geometry.preprocess(rgb), thumbnail(rgb) if thumbnails and not apart else None

    def frames() -> Iterator[np.ndarray]:
        with closing(read(prepare, published=published)) as prepared, closing(read(thumbnail)) as shown:
            for index, (pixels, small) in enumerate(prepared):
                small = next(shown, None) if apart else small
                if thumbnails and small is not None:
                    thumbnails.add(float(index / fps), small)
                yield pixels

    task = Task(frames(), [[(0, query), *messages] for query in queries], is_preprocessed=True)
    with closing(run_tasks(Engine(model, len(queries)), [task])) as events:
        for event in events:
            if isinstance(event, Seen):
                yield event.conversation, event.moment
            elif event.error:
                raise event.error


def _watch_live(
    model: LoadedModel, source: LiveSource, queries: Sequence[str], messages: Messages, thumbnails: Thumbnails | None
) -> Results:
    session = Session(model, *queries)
    for row in range(len(queries)):
        for at, text in messages:
            session.say(text, at, row)
    session.compile()
    noted, noted_at = 0, time.monotonic()
    published, shown = model.reads_published_frames, Renderer(fit=model.geometry.fit)
    fed = Renderer(published=True) if published else shown
    try:
        for at, picture in source.pictures(published):
            rgb = fed.rgb(picture)
            if thumbnails:
                thumbnails.add(at, shown.rgb(picture) if published and not picture.is_plain else rgb)
            yield from enumerate(session.push(rgb, at))
            if source.dropped > noted and time.monotonic() - noted_at > _SECONDS_BETWEEN_NOTES:
                noted, noted_at = source.dropped, time.monotonic()
                console.say(f"The source is faster than the model: {noted:,} frames dropped so far.")
    finally:
        console.say(f"Dropped {source.dropped:,} frames; reconnected {source.reconnections} times.")
