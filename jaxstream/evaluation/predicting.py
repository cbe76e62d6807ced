"""Predicts a data set on every host: settles the inputs, divides the work, and writes the summary.

Hosts meet once, at the start, and after that through files: a collective would time out on a slow host.
"""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from jaxstream import console, runtime
from jaxstream.config import exact
from jaxstream.data.annotations.item import Item
from jaxstream.data.example import Degradation, DegradationKind
from jaxstream.errors import UserError, counted, listing, option
from jaxstream.evaluation.journal import Journal, stored_key
from jaxstream.evaluation.prediction_files import PREDICTIONS, SUMMARY
from jaxstream.evaluation.replicas import default_batch_size, group_by_frames, run_replicas
from jaxstream.files import Lease, read_json, write_json
from jaxstream.inference.settings import WatchSettings, check_can_score, describe
from jaxstream.weights import runs
from jaxstream.weights.load import open_model
from jaxstream.weights.source import ModelSource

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
