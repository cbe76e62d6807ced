"""The training benchmark's check that its sides agree, and its table."""

from collections.abc import Sequence

import numpy as np

from jaxstream.config import Settings
from jaxstream.errors import UserError
from tools.benchmark.processes import Machine
from tools.benchmark.sides import SIDES, Measurement
from tools.benchmark.workload import Workload

CHECKED_STEPS = 2
"""The first update has rate 0, so LoRA's B is 0 for two steps, and dropout changes neither's loss."""

_TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}
_OPENCV_TOLERANCE = 1e-3  # its FFmpeg may round colours differently from PyAV's


class Result(Settings):
    side: str
    height: int
    measured: Measurement
    startup_seconds: float
    flops: float
    """Those that the timed steps need, which are the same for every side with the same cache setting."""
    supply: float | None
    """The frames a second that this side's workers decode when nothing else runs."""
    padding: float
    """The fraction of the timed steps' tokens."""

    @property
    def rate(self) -> float:
        """Frames fetched during the warm-up can carry a short run past what its decoders sustain."""
        return min(self.measured.frames / self.measured.seconds, self.supply or np.inf)


def check_agreement(first: Result, other: Result, dtype: str) -> None:
    tolerance = max(_TOLERANCES[dtype], _OPENCV_TOLERANCE * ("recipe" in (first.side, other.side)))
    expected, found = (result.measured.losses[:CHECKED_STEPS] for result in (first, other))
    if not np.allclose(found, expected, rtol=tolerance, atol=0):
        raise UserError(
            f"the sides compute different losses, so their speeds cannot be compared: {first.side} has "
            f"{expected} and {other.side} has {found}, more than {tolerance:g} apart"
        )


def _speed_up(result: Result, baseline: str, results: Sequence[Result]) -> str:
    others = [other for other in results if (other.side, other.height) == (baseline, result.height)]
    return f"{result.rate / others[0].rate:.2f}×" if others else ""


def table(results: Sequence[Result], workload: Workload, machine: Machine, *, compiled: bool) -> str:
    memory = "host" if machine.platform == "cpu" else "device"
    lines = [
        *machine.lines(),
        f"Work: {workload.shape} shape in {machine.dtype}, {workload.codec} at {workload.fps:g} fps; "
        f"timed steps: {workload.steps} of {workload.examples_per_step} examples, "
        f"{results[0].measured.frames} frames in all; data workers: {workload.workers}; "
        f"torch.compile: {'on' if compiled else 'off'}.",
        "",
        "| side | video | frames a second | to the recipe | to tuned | MFU | decoding alone "
        f"| padding | start-up, s | peak {memory} memory, GB | first loss |",
        "|---" * 11 + "|",
    ]
    notes = []
    for result in results:
        side, measured = SIDES[result.side], result.measured
        cells = [
            side.title,
            f"{result.height}p",
            f"{result.rate:.2f}",
            _speed_up(result, "recipe", results),
            _speed_up(result, "tuned-cached" if side.first_pass else "tuned", results),
            f"{result.flops / measured.frames * result.rate / machine.peak_flops:.0%}",
            f"{result.supply:.0f}" if result.supply else "",
            f"{result.padding:.1%}",
            f"{result.startup_seconds:.0f}",
            f"{result.measured.peak_bytes / 1e9:.1f}",
            f"{measured.losses[0]:.5f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
        if result.rate == result.supply:
            ran = measured.frames / measured.seconds
            notes.append(f"{side.title}, {result.height}p: held to its decoders' rate; prefetching gave {ran:.2f}.")
        if measured.late_compilations:
            notes.append(f"{side.title}, {result.height}p: compiled again in the timed steps, so it is understated.")
    notes.append(
        "Start-up runs to the end of the warm-up. It includes compiling, unless an earlier run has cached that."
    )
    return "\n".join([*lines, "", *notes])
