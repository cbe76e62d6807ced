"""Times the loader alone, as it feeds a stand-in for the 7B step on eight cards.

The workers, their queue and the cutting into blocks are the real ones. Each block is copied once, as the driver
copies it to pinned memory, and the step is a wait.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np

from jaxstream import cli
from jaxstream.data.example import Clip
from jaxstream.data.feature_cache import FeatureCache
from jaxstream.data.loader import ClipReader, ClipTable, Loader, affordable_workers
from jaxstream.demo.random_model import SHAPES
from jaxstream.hardware import usable_cores
from jaxstream.model.network import frames_per_block
from jaxstream.training.features import frame_blocks
from tools.benchmark import decoding
from tools.benchmark.processes import processor
from tools.benchmark.workload import CODECS, RECIPE_FRAMES, row_bytes

CARDS = 8
STEP_SECONDS = 0.33
SPEC = SHAPES["7b"]
_BITS = np.dtype(np.uint16)


def feed(reader: ClipReader, steps: int, workers: int) -> tuple[float, ...]:
    """For each step: its seconds, those spent waiting for rows, and this process's CPU seconds."""
    size, pinned = frames_per_block(SPEC, "gpu"), np.ones(2**26, np.uint8)
    with closing(Loader(reader, (1 + steps) * CARDS, workers, 600, CARDS, row_bytes(SPEC, RECIPE_FRAMES[1]))) as loader:
        busy_until = 0.0
        for step in range(1 + steps):
            if step == 1:
                began = np.array([time.perf_counter(), loader.waited, time.process_time()])
            rows = [loader.next() for _ in range(CARDS)]
            for blocks in frame_blocks(rows, CARDS, size, _BITS):
                for block in blocks.frames:
                    pinned[: block.nbytes] = block.view(np.uint8).ravel()
            # The host prepares a batch while the devices work on the one before.
            time.sleep(max(0, busy_until - time.perf_counter()))
            busy_until = time.perf_counter() + STEP_SECONDS
        return tuple((np.array([time.perf_counter(), loader.waited, time.process_time()]) - began) / steps)


def _benchmark(steps: int, wanted: int) -> None:
    assert SPEC.tower
    with tempfile.TemporaryDirectory(prefix="jaxstream-benchmark-") as name:
        folder, fps, longest = Path(name), Fraction(2), RECIPE_FRAMES[1]
        decoding.encode_stretch(folder / "stretch.mp4", CODECS["h264"])
        decoding.repeat(folder / "stretch.mp4", folder / "video.mp4", longest / fps)
        counts = np.linspace(*RECIPE_FRAMES, CARDS).round().astype(int).tolist()
        clips = [Clip(str(folder / "video.mp4"), "video", fps, 0, count) for count in counts]
        table = ClipTable.write(folder, clips, np.tile(np.arange(CARDS), 1 + steps))
        cache = FeatureCache(folder / "features", 10**9, "tower")
        cache.write(cache.entry(clips[0]), np.arange(longest), np.ones((longest, *SPEC.geometry.features), _BITS))
        workers = affordable_workers(wanted, row_bytes(SPEC, longest))
        print(
            f"Hardware: {processor()}, with {workers} data workers.",
            f"Work: {steps} steps of {sum(counts)} frames, each a wait of {STEP_SECONDS} s.",
            "",
            "| rows from | seconds a step | waiting for rows | the trainer's CPU seconds | frames a second |",
            "|---|---|---|---|---|",
            sep="\n",
        )
        for title, source in (("the feature cache", cache), ("360p H.264", None)):
            reader = ClipReader(table, SPEC.geometry, _BITS, source)
            seconds, waited, cpu = feed(reader, steps, workers)
            print(f"| {title} | {seconds:.2f} | {waited:.2f} | {cpu:.2f} | {sum(counts) / seconds:,.0f} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark loader", description=__doc__)
    parser.add_argument("--steps", type=int, default=20, metavar="N", help="default: 20")
    parser.add_argument("--workers", type=int, default=max(2, usable_cores() - 2), metavar="N")
    options = parser.parse_args(argv)
    if options.steps < 1 or options.workers < 0:
        parser.error("--steps must be above 0, and --workers 0 or more")
    cli.run(functools.partial(_benchmark, options.steps, options.workers))
