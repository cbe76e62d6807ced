"""Profiles one training step from video files, and lists its ten costliest kernels."""

import argparse
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jax.profiler import ProfileData

from jaxstream import cli
from jaxstream.demo.random_model import SHAPES
from jaxstream.errors import UserError
from tools.benchmark.jax_side import train_until
from tools.benchmark.processes import alone, workbench
from tools.benchmark.workload import DEFAULTS, Workload, default_workers, write_inputs

SHOWN = 10
_ENCLOSING = ("while", "call", "conditional")
"""On a CPU these are traced as well as the kernels inside them."""


class Cost(NamedTuple):
    program: str
    kernel: str
    calls: int
    seconds: float


def _gpu_kernels(planes: Sequence[Any]) -> Iterator[tuple[str, str, float]]:
    """A card's other lines repeat its streams' time by operation and by program."""
    for line in (line for plane in planes for line in plane.lines if line.name.startswith("Stream")):
        for event in line.events:
            yield dict(event.stats).get("hlo_module", ""), event.name, event.duration_ns


def _cpu_kernels(planes: Sequence[Any]) -> Iterator[tuple[str, str, float]]:
    """A kernel that is spread over threads has a second event where it ends, often on another thread."""
    started: dict[str, tuple[str, float]] = {}
    events = (event for plane in planes for line in plane.lines for event in line.events)
    for event in sorted(events, key=lambda event: event.start_ns):
        name = event.name.removeprefix("end: ")
        if name == event.name and "hlo_op" in (stats := dict(event.stats)):
            started[name] = stats.get("hlo_module", ""), event.start_ns
        elif name in started and not name.startswith(_ENCLOSING):
            program, start = started.pop(name)
            yield program, name, event.start_ns - start


def costs(profile: ProfileData) -> list[Cost]:
    """The costliest first. Kernels that differ only in their number, as those of unrolled layers do, count as one."""
    cards = [plane for plane in profile.planes if plane.name.startswith("/device:GPU")]
    times = defaultdict(list)
    for program, name, nanoseconds in _gpu_kernels(cards) if cards else _cpu_kernels(list(profile.planes)):
        times[program, re.sub(r"([._]\d+)+$", "", name)].append(nanoseconds / 1e9)
    return sorted((Cost(*key, len(each), sum(each)) for key, each in times.items()), key=lambda cost: -cost.seconds)


def _profile(shape: str | None, out: Path | None) -> None:
    with workbench() as (folder, machine):
        chosen = DEFAULTS[machine.platform] | {"steps": 1, "warmup_steps": 1} | ({"shape": shape} if shape else {})
        (height,) = chosen.pop("resolution")
        workload = Workload(codec="h264", fps=2, workers=default_workers(machine.platform), **chosen)
        files = write_inputs(folder, workload, machine.dtype, [height])
        settings = [f"run_dir={folder / 'run'}", "cache.gigabytes=0", "profile_steps=[2,2]"]
        history, *_ = alone(train_until, files.base, [*files.arguments(workload, height), *settings], 2)
        found = costs(ProfileData.from_file(str(next((folder / "run").rglob("*.xplane.pb")))))
    if not found:
        raise UserError("the profile holds no kernels; on a GPU, JAX's profiler needs CUPTI")
    total, step = sum(cost.seconds for cost in found), history[-1]
    machine.record(out, workload=workload.model_dump(), step=step, kernels=[cost._asdict() for cost in found])
    print(
        *machine.lines(),
        f"Work: {workload.shape} shape in {machine.dtype}; one step of {step['frames']} frames from {height}p, with "
        f"{total:.2f} s in {sum(cost.calls for cost in found):,} kernel calls, some of which may overlap.",
        "",
        "| program | kernel | calls | ms | of all kernels' time |",
        "|---|---|---|---|---|",
        *(
            f"| {cost.program} | `{cost.kernel[:80]}` | {cost.calls} | {1e3 * cost.seconds:.1f} "
            f"| {cost.seconds / total:.1%} |"
            for cost in found[:SHOWN]
        ),
        sep="\n",
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark profile", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, help="default: 7b on a GPU, quarter on a CPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every kernel's time here")
    options = parser.parse_args(argv)
    cli.run(functools.partial(_profile, options.shape, options.json))
