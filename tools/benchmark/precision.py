"""Checks that bf16 computes what float32 does, in training, watching and GRPO, through the device's own kernels.

On a GPU the tests of its attention kernels follow.
"""

import argparse
import functools
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from jaxstream import cli, console
from jaxstream.demo.random_model import SHAPES
from jaxstream.errors import UserError
from jaxstream.weights import load
from tools.benchmark import decoding, watch
from tools.benchmark.jax_side import train_until
from tools.benchmark.processes import ROOT, alone, workbench
from tools.benchmark.workload import Files, Workload, write_inputs

_HEIGHT = 72
_STEPS = 2
"""The first update has rate 0, so both steps see the same weights. Later, bf16 would round small updates away."""
_FRAMES = 12
_WINDOW = 256
"""Long enough for cuDNN to take the window, and short enough for the frames to wrap it."""


class Check(NamedTuple):
    title: str
    tolerance: float
    is_relative: bool = True


CHECKS = {
    "loss": Check("training: each step's loss", 2e-2),
    "grad_norm": Check("training: each step's gradient norm", 5e-2),
    "file": Check("watching: scores of a file", 5e-2, is_relative=False),
    "live": Check("watching: scores of a live stream", 5e-2, is_relative=False),
    "queries": Check("watching: scores for eight queries at once", 5e-2, is_relative=False),
    "sampler_gap": Check("GRPO: the sampler's log-probabilities less the trainer's", 5e-2, is_relative=False),
    "kl": Check("GRPO: the first step's divergence from its own weights", 1e-3, is_relative=False),
}


def _with_trained_lora(part: Callable[..., dict[str, list]], *arguments: Any) -> dict[str, list]:
    """LoRA's B starts at 0, which would hide its forward pass, A's gradient and the merge at load."""
    start = load._new_part

    def new_part(name: str, *rest: Any) -> np.ndarray:
        values = start(name, *rest)
        return np.random.default_rng(0).normal(0, 0.02, values.shape) if name.endswith("lora_B") else values

    with mock.patch.object(load, "_new_part", new_part):
        return part(*arguments)


def _history(files: Files, workload: Workload, name: str, steps: int, *settings: str) -> list[dict[str, Any]]:
    arguments = [*files.arguments(workload, _HEIGHT), f"run_dir={files.folder / name}", "cache.gigabytes=0"]
    return train_until(files.base, [*arguments, f"steps={_STEPS}", *settings], steps)[0]


def training(files: Files, workload: Workload, dtype: str) -> dict[str, list]:
    history = _history(files, workload, dtype, _STEPS, f"model.dtype={dtype}")
    return {name: [entry[name] for entry in history] for name in ("loss", "grad_norm")}


def watching(files: Files, workload: Workload, dtype: str) -> dict[str, list]:
    model = watch.load(files.base, watch.SILENT.model_copy(update={"dtype": dtype, "window": _WINDOW}))
    pictures = list(decoding.scene(_HEIGHT, _FRAMES))
    scores = {
        "file": watch.recorded_scores(model, pictures, 1),
        "live": watch.live_scores(model, pictures),
        "queries": watch.recorded_scores(model, pictures, len(watch.QUERIES)),
    }
    # Uncertainty is the exponential of its head's output, so it is compared as that output.
    return {name: np.c_[np.array(x)[:, :-1], np.log(np.array(x)[:, -1])].tolist() for name, x in scores.items()}


def grpo(files: Files, workload: Workload, dtype: str) -> dict[str, list]:
    """Rollouts differ with the rounding, so each precision's sampler is compared with its own trainer."""
    settings = ["objective=grpo", "model.train=[lora,heads]", "grpo.rewards.timely=1", "checkpoint.best=null"]
    settings += ["grpo.group=2", "grpo.max_replies=2", "grpo.max_reply_tokens=8", f"model.dtype={dtype}"]
    (entry,) = _history(files, workload, f"grpo-{dtype}", 1, *settings)
    return {name: [entry[name]] for name in ("sampler_gap", "kl")}


def difference(check: Check, low: list, high: list) -> float:
    """The largest. A value that is not finite, which the history holds as None, gives NaN."""
    found, wanted = np.array(low, float), np.array(high, float)
    return float(np.max(np.abs(found - wanted) / (np.abs(wanted) if check.is_relative else 1)))


def _compare(shape: str, out: Path | None) -> None:
    with workbench() as (folder, machine):
        sizes = {"frames": 6, "examples_per_step": 2, "warmup_steps": 1, "steps": 1, "workers": 0}
        workload = Workload(shape=shape, codec="h264", fps=2, **sizes)
        files = write_inputs(folder, workload, "bfloat16", [_HEIGHT], watch.QUERIES)
        print(*machine.lines(), f"Work: {shape} shape, in bf16 beside float32.", "", sep="\n")
        print("| | largest difference | limit |\n|---|---|---|", flush=True)
        differences: dict[str, float] = {}
        for part in (training, watching, grpo):
            console.say(f"Comparing {part.__name__}")
            low, high = (alone(_with_trained_lora, part, files, workload, dtype) for dtype in ("bfloat16", "float32"))
            for name in low:
                check = CHECKS[name]
                differences[name] = difference(check, low[name], high[name])
                print(f"| {check.title} | {differences[name]:.2g} | {check.tolerance:g} |", flush=True)
            machine.record(out, differences=differences)
    failed = [CHECKS[name].title for name, found in differences.items() if not found <= CHECKS[name].tolerance]
    if machine.platform == "gpu":
        tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/test_gpu.py"], cwd=ROOT)
        failed += ["the GPU tests"] * bool(tests.returncode)
    if failed:
        raise UserError(f"these failed: {'; '.join(failed)}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark precision", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="quarter", help="default: quarter, whose heads are the 7B's")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    options = parser.parse_args(argv)
    cli.run(functools.partial(_compare, options.shape, options.json))
