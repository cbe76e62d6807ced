"""Predicts a data set: settles the inputs, runs a replica of the model on each device, and writes the summary.

Hosts meet once, at the start, and after that through files: a collective would time out on a slow host.
"""

import hashlib
import itertools
import json
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxstream import console, runtime
from jaxstream.config import exact
from jaxstream.data.annotations.item import Item
from jaxstream.data.example import Degradation, DegradationKind, Message
from jaxstream.data.video import probe, read_frames
from jaxstream.data.video.transforms import degrade
from jaxstream.errors import UserError, counted, listing, option
from jaxstream.evaluation.cases import PREDICTIONS, SUMMARY
from jaxstream.evaluation.prediction_folder import Journal, Line, stored_key
from jaxstream.files import read_json, write_json
from jaxstream.inference.batch import Failed, Seen, Task, run_tasks
from jaxstream.inference.dialogue import FrameResult
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.settings import WatchSettings, check_can_score, describe
from jaxstream.lease import Lease
from jaxstream.weights import runs
from jaxstream.weights.load import open_model
from jaxstream.weights.source import ModelSource

Group = list[Item]
"""These items see the same frames, so they share the work of decoding and of the tower."""

_MOST_QUERIES = 16
_STORED_MESSAGE = "Said(role={!a}, content={!a}, time={!a}, timespan={!a}, learn={!a})"
"""A message enters the digest of the data in this form, which an unfinished folder must match to resume."""
_FAILURES_SHOWN = 20
_SECONDS_TO_APPEAR = 90
"""A network disk may hide another host's new file for a minute."""


def predict_items(
    model: str,
    data: str,
    items: Sequence[Item],
    out: Path,
    settings: WatchSettings,
    degrade: DegradationKind | None,
    max_frames: int | None,
    batch_size: int | None,
    most_devices: int | None,
) -> dict[str, Any]:
    began, source = time.monotonic(), open_model(model, settings.checkpoint)
    usage = settings.applied_to(source.usage)
    items = [replace(item, instruction=usage.instruction) for item in items]
    inputs = _identify(source, items)
    for item in items:  # From here on, an item holds all that decides its frames.
        item.fps = exact(float(settings.fps or item.fps or usage.fps))
        item.max_frames = max_frames or item.max_frames
        if degrade:
            item.degradations = (*item.degradations, Degradation(0, math.inf, degrade))
    rates = [float(item.fps or 0) for item in items if item.video]
    if rates:
        check_can_score(model, bool(source.spec.tower), usage)
        console.say(*describe(usage.model_copy(update={"fps": rates[0]}), settings))
    options = _effective_options(source, settings, sorted(set(rates))) | {"degrade": degrade, "max_frames": max_frames}
    inputs |= {stored_key(name): value for name, value in options.items() if name not in ("chunk", "checkpoint")}

    journal, host, hosts = Journal(out, items, inputs), jax.process_index(), jax.process_count()
    with ExitStack() as stack:
        start = _meet(journal, stack, lambda: journal.upgrade(source, usage, settings.given()))
        plan, *reports = (journal.start_file(start, name) for name in ("done", *range(hosts)))
        done = set(read_json(plan))
        console.say(f"Items:   {len(items):,}" + (f", of which {len(done):,} are done" if done else ""))
        groups = group_by_frames(item for item in items if str(item.id) not in done)[host::hosts]
        devices = jax.local_devices()[:most_devices][: len(groups)]
        rows = batch_size or (default_batch_size(groups, devices) if groups else 0)
        if groups:
            run_replicas(source, settings, devices, groups, rows, reports[host].with_suffix(".jsonl"))
        write_json(reports[host], {"devices": len(devices), "batch_size": rows})
        if not runtime.is_first_host():
            _wait(lambda: not plan.exists())
            return read_json(out / SUMMARY)
        _wait(lambda: all(map(Path.exists, reports)))
        summary = {"model": model, "data": data, "options": options, "device": jax.local_devices()[0].device_kind}
        summary |= {"hosts": list(map(read_json, reports)), **_provenance(source, settings, items)}
        return _finish(journal, summary, done, began)


def _identify(source: ModelSource, items: Sequence[Item]) -> dict[str, Any]:
    """Returns the stored inputs that name the weights and the data, as the annotations give it."""
    digest = hashlib.sha256()
    for item in items:
        frames = item.video, item.fps, item.source_fps, item.max_frames, item.degradations
        prompt = ", ".join(_STORED_MESSAGE.format(*message) for message in item.prompt())
        digest.update(f"({item.id!a}, [{prompt}], {item.label()!a}, {frames!a})".encode())
    return {
        "MODEL": f"weights {source.fingerprint()}",
        "DATA": f"{len(items):,} items, {digest.hexdigest()[:16]}",
        "--videos": sorted(str(root.resolve()) for root in {item.root for item in items if item.video}),
    }


def _effective_options(source: ModelSource, settings: WatchSettings, rates: list[float]) -> dict[str, Any]:
    """Returns each setting as it takes effect. `fps` is a list if the data sets differ in it."""
    options = settings.model_dump(mode="json")
    options |= settings.applied_to(source.usage).model_dump(mode="json", include=set(options))
    # Without replies too, `evaluate` needs to know which heads would have called for them.
    options["trigger_heads"] = list(settings.trigger_heads or source.usage.trigger_heads)
    options["dtype"] = runtime.compute_dtype(settings.dtype).name
    if rates:
        options["fps"] = rates if len(rates) > 1 else rates[0]
    return options


def _meet(journal: Journal, stack: ExitStack, upgrade: Callable[[], None]) -> int:
    """The first host takes the folder until `stack` closes, and every host checks it. Returns this start's number."""
    start = 0
    try:
        if runtime.is_first_host():
            stack.enter_context(Lease(journal.folder, option("out")))
            upgrade()
            start = journal.begin()
    finally:  # The other hosts wait here, so they must also hear of a failure.
        start = runtime.broadcast(start)
    if not start:
        raise UserError(f"the first host could not take {journal.folder}; its log says why")
    if not _wait(journal.start_file(start, "done").exists, _SECONDS_TO_APPEAR):
        raise UserError(f"{option('out', journal.folder)} is not the first host's; give a folder that all hosts share")
    journal.check_inputs()
    return start


def _wait(condition: Callable[[], bool], seconds: float = math.inf) -> bool:
    """An endless wait is safe, as JAX ends this process when another host dies."""
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return met


def _provenance(source: ModelSource, settings: WatchSettings, items: Sequence[Item]) -> dict[str, Any]:
    """Returns what `evaluate` needs in order to tell whether a tested video has shaped the settings or the weights."""
    given, fits, trained = settings.given(), source.usage.fitted, runs.read_training_videos(source.history)
    videos = {(item.video, item.path) for item in items if trained}
    return {
        "chosen": sorted({*given, *(name for fit in fits for name in fit.settings)}),
        "fitted": [{"settings": [x for x in fit.settings if x not in given], "videos": fit.videos} for fit in fits],
        "training_videos": sorted({str(name) for name, path in videos if path and runs.video_digest(path) in trained}),
    }


def _finish(journal: Journal, summary: dict[str, Any], done: set[str], began: float) -> dict[str, Any]:
    entries, path = journal.merge(), journal.folder / SUMMARY
    errors = {journal.items[id].id: entry.error for id, entry in entries.items() if entry.error is not None}
    fresh = [entry for id, entry in entries.items() if id not in done and entry.error is None]
    seconds = time.monotonic() - began
    summary["counts"] = {
        "items": len(entries),
        "predicted": len(entries) - len(errors),
        "failed": len(errors),
        "resumed": len(done),
        "frames": sum(entry.frames for entry in entries.values()),
        "replies": sum(entry.replies for entry in entries.values()),
    }
    summary["speed"] = {
        "seconds": seconds,
        "items_per_second": len(fresh) / seconds,
        "frames_per_second": sum(entry.frames for entry in fresh) / seconds,
    }
    if not fresh and path.exists():  # The speed stays that of the start that did the work.
        summary["speed"] = read_json(path).get("speed", summary["speed"])
    summary["failures"] = [{"question_id": id, "error": error} for id, error in errors.items()]
    write_json(path, summary)
    journal.clear()
    console.say(f"Predicted {counted(len(fresh), 'item')} in {seconds:.1f} s. Wrote {journal.folder / PREDICTIONS}")
    if errors:
        shown = [f"{id}: {error}" for id, error in errors.items()]
        if len(shown) > _FAILURES_SHOWN:
            shown[_FAILURES_SHOWN:] = [f"and the others in {path}"]
        title = f"{len(errors):,} of {len(entries):,} items failed; the same command tries them again:"
        console.say(listing(title, shown))
    return summary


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
    fit = None if item.degradations else model.geometry.fit  # Degradations act at the source's size.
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
