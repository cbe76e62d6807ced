"""A data set from start to end, on every host: what `predict` runs.

Hosts meet once, at the start, and after that through files: a collective would time out on a slow host.
"""

import functools
import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from jaxstream import console, runtime
from jaxstream.config import Usage
from jaxstream.data.annotations.item import Item
from jaxstream.data.example import Degradation, DegradationKind
from jaxstream.errors import UserError, counted, listing
from jaxstream.evaluation.journal import Journal, flag
from jaxstream.evaluation.journal_upgrade import upgrade
from jaxstream.evaluation.passes import Line, Pass, View, gathered, run_replicas, suited_rows
from jaxstream.evaluation.prediction_files import PREDICTIONS, SUMMARY
from jaxstream.files import Lease, read_json, write_json
from jaxstream.inference.settings import WatchSettings, check_can_score, describe
from jaxstream.weights import runs
from jaxstream.weights.load import open_model
from jaxstream.weights.source import ModelSource

_STORED_MESSAGE = "Said(role={!a}, content={!a}, time={!a}, timespan={!a}, learn={!a})"
"""How a message enters the digest of the data, which an unfinished folder must match to resume."""
_FAILURES_SHOWN = 20
_SECONDS_TO_APPEAR = 90
"""A network disk may hide another host's new file for a minute."""


@dataclass(frozen=True)
class PredictionJob:
    """All that the predictions depend on."""

    model: str
    data: str
    items: Sequence[Item]
    settings: WatchSettings
    degrade: DegradationKind | None
    max_frames: int | None

    def view(self, item: Item, usage: Usage) -> View | None:
        if item.video is None:
            return None
        spoiled = (*item.degradations, *([Degradation(0, math.inf, self.degrade)] if self.degrade else []))
        fps = float(self.settings.fps or item.fps or usage.fps)
        return View(str(item.path), fps, item.source_fps, spoiled, self.max_frames or item.max_frames)

    def options(self, usage: Usage) -> dict[str, Any]:
        """Each option as it takes effect. `fps` is a list if the data sets differ in it."""
        rates = sorted({view.fps for item in self.items if (view := self.view(item, usage))}) or [usage.fps]
        given = self.settings.model_dump(mode="json")
        return (
            given
            | usage.model_dump(mode="json", include=set(given))
            | {"fps": rates if len(rates) > 1 else rates[0], "degrade": self.degrade}
            | {"dtype": runtime.compute_dtype(self.settings.dtype).name, "max_frames": self.max_frames}
        )

    def inputs(self, source: ModelSource, options: dict[str, Any]) -> dict[str, Any]:
        """What a resume must not change, by the name that the user knows."""
        data = hashlib.sha256()
        for item in self.items:
            frames = item.video, item.fps, item.source_fps, item.max_frames, item.degradations
            prompt = ", ".join(_STORED_MESSAGE.format(*message) for message in item.prompt())
            data.update(f"({item.id!a}, [{prompt}], {item.label()!a}, {frames!a})".encode())
        return {
            "MODEL": f"weights {source.fingerprint()}",
            "DATA": f"{len(self.items):,} items, {data.hexdigest()[:16]}",
            "--videos": sorted(str(root.resolve()) for root in {item.root for item in self.items if item.video}),
        } | {flag(name): value for name, value in options.items() if name not in ("chunk", "checkpoint")}


def run(request: PredictionJob, out: Path, batch_size: int | None, most_devices: int | None) -> dict[str, Any]:
    began, journal = time.monotonic(), Journal(out)
    source = open_model(request.model, request.settings.checkpoint)
    usage = request.settings.applied_to(source.usage)
    request = replace(request, items=[replace(item, instruction=usage.instruction) for item in request.items])
    # Without replies too, `evaluate` needs to know which heads would have called for them.
    heads = request.settings.trigger_heads or source.usage.trigger_heads
    options = request.options(usage.model_copy(update={"trigger_heads": heads}))
    inputs = request.inputs(source, options)
    if watched := next((item for item in request.items if item.video), None):
        check_can_score(request.model, bool(source.spec.tower), usage)
        view = request.view(watched, usage)
        console.say(*describe(usage.model_copy(update={"fps": view and view.fps}), request.settings))

    host, hosts, given = jax.process_index(), jax.process_count(), request.settings.given()
    with ExitStack() as stack:
        upgrading = functools.partial(upgrade, journal, inputs, given, source, usage, request.items, request.view)
        start = _agree(journal, inputs, request.items, stack, upgrading)
        plan, *reports = (journal.unfinished / f"{start}-{name}.json" for name in ("done", *range(hosts)))
        done = set(read_json(plan))
        passes = gathered((request.view(x, usage), x) for x in request.items if str(x.id) not in done)
        console.say(f"Items:   {len(request.items):,}" + f", of which {len(done):,} are done" * bool(done))
        share = passes[host::hosts]
        devices = jax.local_devices()[:most_devices][: len(share)]
        rows = batch_size or (suited_rows(share, devices) if share else 0)
        with closing(run_replicas(source, request.settings, share, devices, rows)) as lines:
            journal.record(f"{start}-{host}", _shown(lines, share, len(devices), rows))
        write_json(reports[host], {"devices": len(devices), "batch_size": rows})
        if host:
            _wait(lambda: not plan.exists())
            return read_json(out / SUMMARY)
        _wait(lambda: all(map(Path.exists, reports)))
        hardware = {"device": jax.local_devices()[0].device_kind, "hosts": list(map(read_json, reports))}
        summary = {"model": request.model, "data": request.data, "options": options} | hardware
        summary |= _provenance(request, source)
        return _finish(journal, request.items, done, summary, began)


def _provenance(request: PredictionJob, source: ModelSource) -> dict[str, Any]:
    """What `evaluate` needs in order to tell whether a tested video has shaped the settings or the weights."""
    given, trained = request.settings.given(), runs.read_training_videos(source.history)
    fitted = [
        {"settings": [name for name in fit.settings if name not in given], "videos": fit.videos}
        for fit in source.usage.fitted
    ]
    videos = {(item.video, item.path) for item in request.items if trained}
    return {
        "chosen": sorted({*given, *(name for fit in source.usage.fitted for name in fit.settings)}),
        "fitted": fitted,
        "training_videos": sorted({str(name) for name, path in videos if path and runs.video_digest(path) in trained}),
    }


def _agree(
    journal: Journal, inputs: dict[str, Any], items: Sequence[Item], stack: ExitStack, upgrading: Callable[[], None]
) -> str:
    """The first host takes the folder, and writes down what is done. Gives this start's name."""
    number = 0
    try:
        if runtime.is_first_host():
            stack.enter_context(Lease(journal.folder, "--out"))
            upgrading()
            done, following = journal.claim(inputs, items), journal.next_start()
            write_json(journal.unfinished / f"{following:06d}-done.json", sorted(done))
            number = following
    finally:
        number = runtime.first_hosts(number)
    if not number:
        raise UserError(f"the first host could not take {journal.folder}; its log says why")
    if not _wait((journal.unfinished / f"{number:06d}-done.json").exists, _SECONDS_TO_APPEAR):
        raise UserError(f"--out {journal.folder} is not the first host's; give a folder that all hosts share")
    journal.check(inputs)
    return f"{number:06d}"


def _wait(condition: Callable[[], bool], seconds: float = math.inf) -> bool:
    """An endless wait is safe, as JAX ends this process when another host dies."""
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return met


def _shown(lines: Iterator[Line], share: Sequence[Pass], devices: int, rows: int) -> Iterator[Line]:
    if share:
        console.say(f"Devices: {devices} on this host, with {counted(rows, 'item')} at once on each")
        total = sum(len(one.items) for one in share)
        yield from console.progress(lines, total=total, unit=" items", leave=False)


def _finish(
    journal: Journal, items: Sequence[Item], done: set[str], summary: dict[str, Any], began: float
) -> dict[str, Any]:
    index = journal.index()
    if lost := [item.id for item in items if str(item.id) not in index]:
        raise UserError(f"{journal.unfinished} has lost {len(lost):,} items; run the command again")
    lines = [index[str(item.id)] for item in items]
    journal.merge(lines)
    failures = [
        {"question_id": item.id, "error": line.error}
        for item, line in zip(items, lines, strict=True)
        if line.error is not None
    ]
    fresh = [line for id, line in index.items() if id not in done and line.error is None]
    seconds = time.monotonic() - began
    summary["counts"] = {
        "items": len(items),
        "predicted": len(items) - len(failures),
        "failed": len(failures),
        "resumed": len(done),
        "frames": sum(line.frames for line in lines),
        "replies": sum(line.replies for line in lines),
    }
    summary["speed"] = {
        "seconds": seconds,
        "items_per_second": len(fresh) / seconds,
        "frames_per_second": sum(line.frames for line in fresh) / seconds,
    }
    if not fresh and (journal.folder / SUMMARY).exists():  # the speed is that of the start that did the work
        summary["speed"] = read_json(journal.folder / SUMMARY).get("speed", summary["speed"])
    summary["failures"] = failures
    write_json(journal.folder / SUMMARY, summary)
    journal.clear()
    console.say(f"Predicted {counted(len(fresh), 'item')} in {seconds:.1f} s. Wrote {journal.folder / PREDICTIONS}")
    if failures:
        title = f"{len(failures):,} of {len(items):,} items failed; the same command tries them again:"
        shown = [f"{one['question_id']}: {one['error']}" for one in failures[:_FAILURES_SHOWN]]
        more = [f"and the others in {journal.folder / SUMMARY}"] * (len(failures) > _FAILURES_SHOWN)
        console.say(listing(title, shown + more))
    return summary
