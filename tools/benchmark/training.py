"""Times training, from video file to weight update, in jaxstream, the PyTorch recipe and tuned PyTorch.

All sides get the same weights, examples, order, precision and number of data workers, and run one after
another. Prefetching hides no decoding: loaders keep reading ahead to the end of the timed steps, and no
side is credited with more frames a second than its workers decode when they run alone.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from jaxstream import cli, console
from jaxstream.data.example import Clip
from jaxstream.data.geometry import FrameGeometry
from jaxstream.data.video import read_clip
from jaxstream.errors import UserError
from jaxstream.recipes import load_config
from jaxstream.training.job import Job, prepare
from jaxstream.training.objective import step_flops
from tools.benchmark import results, weights
from tools.benchmark.decoding import opencv_frames
from tools.benchmark.processes import Machine, workbench
from tools.benchmark.results import Result
from tools.benchmark.sides import SIDES, Task, run_side
from tools.benchmark.workload import CODECS, DEFAULTS, Files, Workload, default_workers, write_inputs


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark training", description=__doc__)

    def add(name: str, text: str, **options: Any) -> None:
        gpu, cpu = (defaults[name] for defaults in DEFAULTS.values())
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, help=f"{text} (default: {gpu} on a GPU, {cpu} on a CPU)", **options)

    add("shape", "the model; smolvlm has its real weights, and the others random ones", choices=weights.NAMES)
    add("resolution", "video heights; cached sides run on the first alone", type=int, nargs="+", metavar="N")
    add("frames", "an example's mean; the recipe's mix of lengths is scaled to it", type=int, metavar="N")
    add("examples_per_step", "examples a step", type=int, metavar="N")
    add("steps", "timed steps", type=int, metavar="N")
    add("warmup_steps", "steps before those", type=int, metavar="N")
    parser.add_argument("--codec", choices=CODECS, default="h264")
    parser.add_argument("--fps", type=float, default=2, help="frames sampled a second (default: 2)")
    parser.add_argument("--sides", choices=SIDES, nargs="+", default=list(SIDES))
    parser.add_argument("--workers", type=int, metavar="N", help="data workers for each side")
    parser.add_argument("--no-compile", action="store_true", help="run tuned PyTorch without torch.compile")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    options = parser.parse_args(argv)
    for name in ("frames", "examples_per_step", "steps", "warmup_steps", "fps"):
        if (value := getattr(options, name)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if (options.workers or 0) < 0:
        parser.error("--workers must be 0 or more")
    if any(height < 18 or height % 2 or height * 16 // 9 % 2 for height in options.resolution or []):
        parser.error("--resolution must give a 16:9 picture with even sides, as 360, 720 and 1080 do")
    for name in options.sides:
        if (first_pass := SIDES[name].first_pass) and first_pass not in options.sides:
            parser.error(f"{name} needs {first_pass} to fill its cache")
    return options


def _supply(side: str, clip: Clip, geometry: FrameGeometry, workers: int) -> float:
    """Frames a second from all workers at once. Both decoders release the interpreter's lock."""
    decode, workers = opencv_frames if side == "recipe" else read_clip, max(1, workers)
    size = geometry.size_for(clip.aspect)
    cv2.setNumThreads(1)
    began = time.perf_counter()
    with ThreadPoolExecutor(workers) as pool:
        frames = sum(pool.map(lambda _: sum(1 for _ in decode(clip, size, resize=geometry.resize)), range(workers)))
    return frames / (time.perf_counter() - began)


def _measure(task: Task, job: Job, workload: Workload, height: int) -> Result:
    measured, startup = run_side(task)
    spec, cached = job.source.spec, SIDES[task.side].first_pass
    timed = job.plan.order[workload.warmup_steps : workload.last_step].ravel()
    sizes, clip = job.sizes[timed], job.examples[job.plan.order[0, 0]].clip
    assert spec.tower and clip
    frames, tokens = sizes[:, 1].sum(), sizes[:, 0]
    if measured.frames != frames:
        raise UserError(f"{task.side} trained on {measured.frames} frames where the plan has {frames}")
    buckets = np.array([bucket.tokens for bucket in job.buckets])
    padded = buckets[buckets.searchsorted(tokens)] if task.side.startswith("jaxstream") else tokens
    tower = 0 if cached else frames * spec.costs_at(job.template.size_of(clip)).tower_flops
    return Result(
        side=task.side,
        height=height,
        measured=measured,
        startup_seconds=startup,
        flops=step_flops(spec, job.config.model.train, sizes).sum() + tower,
        supply=None if cached else _supply(task.side, clip, spec.geometry, workload.workers),
        padding=1 - tokens.sum() / padded.sum(),
    )


def _run_sides(
    names: Sequence[str], files: Files, workload: Workload, height: int, machine: Machine, *, compiled: bool
) -> Iterator[Result]:
    arguments, folder = files.arguments(workload, height), files.data(height).parent
    job, first = prepare(load_config(*arguments), folder, weights=False), None
    for name in names:
        console.say(f"Running {SIDES[name].title} on {height}p")
        first_pass = SIDES[name].first_pass
        own = [
            f"run_dir={folder / name}",
            f"cache.dir={folder / (first_pass or name)}-features",
            "cache.gigabytes=1000",
        ]
        # The examples past the timed steps were never cached, and reading ahead would decode them.
        own += [f"steps={workload.last_step}"] if first_pass else []
        task = Task(
            side=name,
            arguments=(*arguments, *own),
            base=files.base,
            machine=machine,
            warmup_steps=workload.warmup_steps,
            last_step=workload.last_step,
            compiled=compiled,
        )
        result = _measure(task, job, workload, height)
        first = first or result
        ratio = f"; {SIDES[first.side].title} is {first.rate / result.rate:.2f}× that" * (result is not first)
        print(f"- {SIDES[name].title}, {height}p: {result.rate:.2f} frames a second{ratio}", flush=True)
        yield result
        results.check_agreement(first, result, machine.dtype)


def _benchmark(options: argparse.Namespace) -> None:
    with workbench() as (folder, machine):
        chosen: dict[str, Any] = DEFAULTS[machine.platform] | {"workers": default_workers(machine.platform)}
        chosen |= {name: value for name, value in vars(options).items() if value is not None}
        chosen["shape"] = weights.shape_on(machine.platform, chosen["shape"])
        workload = Workload(**{name: chosen[name] for name in Workload.model_fields})
        heights, compiled = list(dict.fromkeys(chosen["resolution"])), not options.no_compile
        console.say(f"Writing the videos in {folder}")
        files = write_inputs(folder, workload, machine.dtype, heights)

        found: list[Result] = []
        sides = [name for name in options.sides if name != "tuned-cached" or not files.base.is_stock]
        for height in heights:
            names = [name for name in SIDES if name in sides and not (found and SIDES[name].first_pass)]
            for result in _run_sides(names, files, workload, height, machine, compiled=compiled):
                found.append(result)
                machine.record(
                    options.json,
                    workload=workload.model_dump() | {"torch_compile": compiled},
                    results=[one.model_dump() | {"frames_per_second": one.rate} for one in found],
                )
    print("", results.table(found, workload, machine, compiled=compiled), sep="\n")


def main(argv: Sequence[str] | None = None) -> None:
    options = _parse(argv)
    cli.run(lambda: _benchmark(options))
