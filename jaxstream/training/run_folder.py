"""The files that describe a run, and the check that a resumed run is still the same run."""

import json
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash

from jaxstream import console, recipes, runtime
from jaxstream.config import DEMO, Cluster, Config, Usage
from jaxstream.data.corpus import FIRST_VIDEOS_FORMAT, VIDEOS_FORMAT, how_to_continue
from jaxstream.errors import UserError, listing
from jaxstream.files import read_json, read_versioned, replacing, write_json, write_text
from jaxstream.lease import Lease
from jaxstream.training.job import Job
from jaxstream.weights import checkpoints, runs

FORMAT = 2
RECORD = "run.json"
PLAN = "plan.npy"
VIDEOS = "videos.json"
LEFT_OUT = "left-out.jsonl"

_SHARING_SECONDS = 6  # gcsfuse remembers for five seconds that a file was absent.

_KEEPS_POOLING = ("model.pooling", "auto")


@contextmanager
def held(run_dir: Path) -> Iterator[Callable[[], None]]:
    """The first host takes the folder's lease. Yields a function that raises if another process has taken it since.

    A run whose data or model is refused leaves no new folder behind.
    """
    is_first_host = runtime.is_first_host()
    is_new = is_first_host and not run_dir.exists()
    try:
        with Lease(run_dir) if is_first_host else nullcontext() as lease:
            if lease:
                _claim(run_dir)
            # In JAX 0.12.1, CPU hosts that reach a collective from different lines wait on each other for ever.
            _check_shared(run_dir)
            yield lease.check if lease else lambda: None
    finally:
        if is_new and {path.name for path in run_dir.glob("*")} - {DEMO} == {RECORD}:
            shutil.rmtree(run_dir)


def _claim(run_dir: Path) -> None:
    """Marks the folder as a run's, unless that would overwrite something else."""
    if (run_dir / RECORD).exists():
        read_versioned(run_dir / RECORD, FORMAT)
        return
    for name in (runs.CONFIG, PLAN, VIDEOS, runs.STATE, runs.RECORD, checkpoints.FOLDER):
        if (run_dir / name).exists():
            raise UserError(
                f"{run_dir} is not a jaxstream run, and its {name} would be overwritten; set another run_dir"
            )
    write_json(run_dir / RECORD, {"format": FORMAT})


def _check_shared(run_dir: Path) -> None:
    """Each host writes its own part of a checkpoint, and would wait in vain for the others' on a disk of its own.

    The first host leaves a file under a new name, about which no file system's cache can hold a stale answer.
    """
    if jax.process_count() == 1:
        return
    probe = run_dir / f".shared-{runtime.broadcast(secrets.randbits(31))}"
    if runtime.is_first_host():
        write_text(probe, "")
    try:
        runtime.broadcast(0)  # The other hosts look only once the file is there.
        deadline = time.monotonic() + _SHARING_SECONDS
        while not (is_seen := probe.exists()) and time.monotonic() < deadline:
            time.sleep(0.2)
        apart = np.flatnonzero(~runtime.all_gather(np.array(is_seen)))
    finally:
        if runtime.is_first_host():
            probe.unlink()
    if len(apart):
        raise UserError(
            f"run_dir={run_dir} is not one folder for all hosts: process {apart[0]} cannot see a file that process 0 "
            "wrote there. Set run_dir to a folder that every host mounts, on NFS or in a bucket "
            "(`gcsfuse --implicit-dirs BUCKET FOLDER`)"
        )


def pinned_videos(run_dir: Path) -> Any:
    return read_versioned(run_dir / VIDEOS, VIDEOS_FORMAT)


def _identity(job: Job, dtype: object) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "settings": _fixed_settings(job.config) | {"model.dtype": str(dtype)},
        "model": job.start_fingerprint,
        "data": job.corpus.fingerprints,
    }


def check_hosts_agree(job: Job, dtype: object) -> None:
    """Compares all that the hosts must have in common to take the same steps, and to validate and save together.

    This also waits until every host has read the folder, before the first host writes to it.
    """
    together = job.config.model_dump_json(include={"mesh", "recompute", "unroll", "examples_per_device", "checkpoint"})
    schedule = len(job.examples), job.config.validation.every_steps, job.config.validation.at_start
    facts = json.dumps([_identity(job, dtype), together, schedule]).encode() + job.plan.order.tobytes()
    digest = np.frombuffer(xxhash.xxh3_128_digest(facts), np.int32)
    if (runtime.all_gather(digest) != digest).any():
        raise UserError(
            "the hosts differ in their settings, model or examples. Each needs the same arguments and files; "
            "--dry-run on each shows the videos that it cannot read"
        )


def _fixed_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that may not change on resume. Paths may, since their contents have fingerprints."""
    settings = recipes.flatten(config.model_dump(mode="json"))
    return {key: value for key, value in settings if not recipes.is_free(key) and not recipes.is_path(key)}


def resumed(job: Job, dtype: object) -> Job:
    """Returns the job with the plan that the run began with, or raises with all that would change the run."""
    run_dir = job.config.run_dir
    before, now = read_json(run_dir / RECORD), _identity(job, dtype)
    old = _fixed_settings(Config()) | before["settings"]  # An earlier release had fewer settings.
    changes = [
        f"{key} was {json.dumps(old.get(key))}, and is now {json.dumps(now['settings'].get(key))}"
        for key in old | now["settings"]
        if old.get(key) != now["settings"].get(key) and (key, now["settings"].get(key)) != _KEEPS_POOLING
    ]
    if before["model"] != now["model"] and not job.start.has_fingerprint(before["model"]):
        changes.append("the weights of model.base, model.tower or model.adapter are not the same")
    if not changes:
        differing = [name for name in before["data"] | now["data"] if before["data"].get(name) != now["data"].get(name)]
        if differing and job.corpus.videos["format"] == FIRST_VIDEOS_FORMAT and job.corpus.plain & set(differing):
            raise UserError(
                f"{run_dir} cannot resume, because the examples of {' and '.join(differing)} are not the same. Unless "
                "you have changed the annotations, its labels were wrong: the release that began it trained some "
                f"marks as negatives, or lost them. {how_to_continue(run_dir)}"
            )
        changes = [f"the examples of {name} are not the same" for name in differing]
    if changes:
        raise UserError(listing(f"{run_dir} holds another run. Set a new run_dir, or undo these changes:", changes))
    try:
        order = np.load(run_dir / PLAN, allow_pickle=False)
    except (ValueError, EOFError):
        order = None
    if order is None or before.get("plan", _checksum(order)) != _checksum(order):  # Format 1 has none.
        raise UserError(
            f"{run_dir / PLAN} is damaged; restore it, or continue in a new run with model.adapter={run_dir}"
        )
    return replace(job, plan=replace(job.plan, order=order))


def _checksum(order: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(order.tobytes())


def describe(job: Job, given: Config, dtype: object, usage: Usage) -> None:
    """Writes what the run is. `given` is its config with `demo` still unexpanded, which can be run again."""
    run_dir, model = job.config.run_dir, job.config.model
    base, tower, adapter = (
        place and runs.recorded_place(place, run_dir) for place in (model.base, model.tower, model.adapter)
    )
    record = runs.ModelRecord(
        base=str(base),
        tower=tower,
        adapter=adapter,
        fingerprint=job.start_fingerprint,
        whole=job.whole,
        spec=job.source.spec,
        usage=usage,
        best_metric=job.config.checkpoint.best,
    )
    write_json(run_dir / runs.RECORD, record.model_dump(mode="json"))
    write_text(run_dir / runs.CONFIG, recipes.to_yaml(given.replace(cluster=Cluster())))
    write_text(run_dir / VIDEOS, json.dumps(job.corpus.videos))
    write_text(run_dir / LEFT_OUT, "".join(json.dumps(item) + "\n" for item in job.corpus.left_out))
    if job.corpus.left_out:
        console.say(f"What was left out is listed in {run_dir / LEFT_OUT}")
    names = {(example.dataset, example.clip.name) for example in job.corpus.train if example.clip}
    own_videos = runs.video_digests(job.corpus.videos["train"], names)
    runs.write_training_videos(run_dir, own_videos | runs.read_training_videos(job.start.history))
    with replacing(run_dir / PLAN) as file:
        np.save(file, job.plan.order, allow_pickle=False)
    write_json(run_dir / RECORD, _identity(job, dtype) | {"plan": _checksum(job.plan.order)})
