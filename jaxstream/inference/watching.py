"""One file or live source from start to end: what `watch` and the page run."""

import functools
import json
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from jaxstream import console, runtime
from jaxstream.data.video import frames_differ
from jaxstream.data.video.display import Renderer
from jaxstream.data.video.live import LiveSource
from jaxstream.data.video.prefetch import read_in_stripes
from jaxstream.data.video.transforms import letterbox
from jaxstream.errors import UserError, counted
from jaxstream.files import replacing
from jaxstream.hardware import usable_cores
from jaxstream.inference.batch import Seen, Task, run_tasks, wants_published_frames
from jaxstream.inference.dialogue import FrameResult
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.moments import has_highlight_score
from jaxstream.inference.session import Session
from jaxstream.inference.settings import WatchSettings, check_can_score, describe, missing_head
from jaxstream.inference.timeline import Thumbnails, Timeline, thumbnail
from jaxstream.outputs import for_queries
from jaxstream.weights.opening import open_model

Messages = Sequence[tuple[float, str]]
_SECONDS_BETWEEN_NOTES = 10


def load_to_watch(model: str | Path, settings: WatchSettings | None, for_reel: bool = False) -> LoadedModel:
    """Says how the model will watch. One with no scores to give is refused before its weights are read."""
    runtime.start()
    settings = settings or WatchSettings()
    source = open_model(model, settings.checkpoint)
    usage = settings.applied_to(source.usage)
    check_can_score(model, bool(source.spec.tower), usage)
    if for_reel and not has_highlight_score(usage):
        raise missing_head("--reel", "informative or relevance", usage)
    console.say(*describe(usage, settings))
    return LoadedModel.load(source, settings)


def recorded_moments(
    model: LoadedModel,
    video: Path,
    queries: Sequence[str],
    messages: Messages = (),
    thumbnails: Thumbnails | None = None,
) -> Generator[tuple[int, FrameResult], None, None]:
    """Each query's number with its moments. If the video breaks, the error follows the last sound frame."""
    fps, size, published = model.usage.frame_rate, model.image_size, wants_published_frames(model)
    read = functools.partial(read_in_stripes, video, fps, cores=usable_cores(), fit=size)
    # Thumbnails show the video as a player does, so published frames that differ from that cannot serve.
    apart = bool(thumbnails) and published and frames_differ(video, fps)

    def prepare(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return letterbox(rgb, size), thumbnail(rgb) if thumbnails and not apart else None

    def frames() -> Iterator[np.ndarray]:
        with closing(read(prepare, published=published)) as prepared, closing(read(thumbnail)) as shown:
            for index, (picture, small) in enumerate(prepared):
                small = next(shown, None) if apart else small
                if thumbnails and small is not None:
                    thumbnails.add(float(index / fps), small)
                yield picture

    task = Task(frames(), [[(0, query), *messages] for query in queries])
    with closing(run_tasks(Engine(model, len(queries)), [task])) as events:
        for event in events:
            if isinstance(event, Seen):
                yield event.conversation, event.moment
            elif event.error:
                raise event.error


def live_moments(
    model: LoadedModel,
    source: LiveSource,
    queries: Sequence[str],
    messages: Messages = (),
    thumbnails: Thumbnails | None = None,
) -> Generator[tuple[int, FrameResult], None, None]:
    session = Session(model, *queries)
    for row in range(len(queries)):
        for at, text in messages:
            session.say(text, at, row)
    session.compile()
    noted, noted_at = 0, time.monotonic()
    published, shown = wants_published_frames(model), Renderer(fit=model.image_size)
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


@dataclass(frozen=True)
class Outputs:
    lines: Path | None
    """None is standard output."""
    plot: Path | None
    reel: Path | None
    reel_seconds: float


def watch_to_end(
    model: LoadedModel, video: Path | LiveSource, queries: Sequence[str], messages: Messages, outputs: Outputs
) -> None:
    """Writes a line for each moment as it comes. An error or Ctrl-C is raised after the plot and reel."""
    thumbnails = Thumbnails() if outputs.plot else None
    timelines = [Timeline(model.usage) for _ in queries] if outputs.plot or outputs.reel else []
    moments = (
        recorded_moments(model, video, queries, messages, thumbnails)
        if isinstance(video, Path)
        else live_moments(model, video, queries, messages, thumbnails)
    )
    frames, reached, started = 0, 0.0, time.monotonic()
    stop: BaseException | None = None
    with ExitStack() as stack:
        stack.enter_context(closing(moments))
        bar = stack.enter_context(console.progress(unit=" frames", leave=False)) if outputs.lines else None
        file: IO[str] | None = None
        try:
            for number, moment in moments:
                # Opened late, so that a refused query or video leaves an earlier file as it is.
                file = file or (stack.enter_context(outputs.lines.open("w")) if outputs.lines else sys.stdout)
                if timelines:
                    timelines[number].add(moment)
                if number == 0:
                    frames, reached = frames + 1, moment.time
                    if bar is not None:
                        bar.update()
                named = {"query": queries[number]} if len(queries) > 1 else {}
                file.write(json.dumps(named | moment.record()) + "\n")
                file.flush()
        except (UserError, KeyboardInterrupt) as error:
            stop = error
    if frames:
        took = f"{counted(frames, 'frame')} in {time.monotonic() - started:.1f} s"
        console.say(f"Stopped at {reached:.1f} s of the video, after {took}." if stop else f"Watched {took}.")
    console.say(
        *(f"The message at {at:g} s came after the last frame: {text}" for at, text in messages if at > reached)
    )
    for number, (query, timeline) in enumerate(zip(queries, timelines, strict=False)):
        if timeline and outputs.plot and thumbnails:
            path = for_queries(outputs.plot, len(queries))[number]
            with replacing(path) as picture:
                picture.write(timeline.picture(query, thumbnails))
            console.say(f"Wrote {path}")
        if timeline and outputs.reel and isinstance(video, Path):
            path = for_queries(outputs.reel, len(queries))[number]
            console.say(f"Wrote {path} ({timeline.write_reel(video, outputs.reel_seconds, path):.1f} s)")
    if stop:
        raise stop
