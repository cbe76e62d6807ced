"""The base, videos and annotations that every side of the training benchmark gets."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from jaxstream.config import SYSTEM_TEXT, Config, Settings
from jaxstream.data import prompts
from jaxstream.data.example import Example
from jaxstream.data.loader import affordable_workers
from jaxstream.data.plan import make_plan
from jaxstream.demo import shapes
from jaxstream.demo.random_model import SHAPES
from jaxstream.files import write_json
from jaxstream.hardware import usable_cores
from jaxstream.model.spec import ModelSpec
from tools.benchmark import decoding
from tools.benchmark.weights import Base

RECIPE = "aha"
RECIPE_FRAMES = (36, 140)
"""The recipe's shortest and longest examples: 1,900 and 7,000 tokens."""
CODECS = dict(zip(("h264", "hevc", "vp9"), decoding.CASES[1:], strict=True))
DEFAULTS: dict[str, dict[str, Any]] = {
    "gpu": {"shape": "7b", "resolution": [360], "frames": 88, "examples_per_step": 8, "steps": 2, "warmup_steps": 2},
    "cpu": {
        "shape": "quarter",
        "resolution": [720],
        "frames": 32,
        "examples_per_step": 2,
        "steps": 2,
        "warmup_steps": 1,
    },
}

_QUERY = "a textured square drifts over the ground"
_CAPTION = "The camera pans to the right while several squares sway from side to side."
_FRAMES_A_CAPTION = 16


def row_bytes(spec: ModelSpec, frames: int) -> int:
    assert spec.tower
    return frames * 3 * spec.tower.image_size**2


def default_workers(platform: str) -> int:
    """No more than jaxstream has room for at the 7B shape, so that every side gets as many."""
    wanted = max(1, usable_cores() - 2 if platform == "gpu" else usable_cores() // 4)
    return affordable_workers(wanted, row_bytes(SHAPES["7b"], RECIPE_FRAMES[1]))


class Workload(Settings):
    shape: str
    codec: str
    fps: float
    frames: int
    """The mean of an example."""
    examples_per_step: int
    warmup_steps: int
    steps: int
    """Those that are timed."""
    workers: int

    @property
    def last_step(self) -> int:
        return self.warmup_steps + self.steps

    def lengths(self) -> np.ndarray:
        """Each example's frames, in training order: the warm-up, the timed mix, then examples never trained.

        The warm-up takes the mix from its shortest, so one as long as the timed steps runs every compiled shape.
        The last repeat the mix, further than any loader reads ahead. So a loader decodes as much in the
        timed steps as they use, whatever it fetched during the warm-up.
        """
        width, timed = self.examples_per_step, self.steps * self.examples_per_step
        spread = np.linspace(*RECIPE_FRAMES, timed)
        mix = np.maximum(2, np.rint(spread * self.frames / spread.mean())).astype(int)
        spare = width * -(-(4 * self.workers + 8) // width)
        shuffled = np.random.default_rng(0).permutation(mix)
        return np.concatenate([np.resize(mix, self.warmup_steps * width), np.resize(shuffled, timed + spare)])


@dataclass(frozen=True)
class Files:
    """Where a benchmark keeps what it makes."""

    folder: Path
    base: Base

    def data(self, height: int) -> Path:
        return self.folder / f"{height}p" / "data.json"

    def arguments(self, workload: Workload, height: int) -> list[str]:
        return [
            RECIPE,
            f"data={self.data(height)}",
            f"model.base={self.base.folder}",
            f"examples_per_step={workload.examples_per_step}",
            f"loader.workers={workload.workers}",
        ]


def write_inputs(
    folder: Path, workload: Workload, dtype: str, heights: Sequence[int], more_texts: Sequence[str] = ()
) -> Files:
    files = Files(folder, Base(folder / "base", workload.shape, dtype))
    texts = [SYSTEM_TEXT, _QUERY, _CAPTION, *prompts.INSTRUCTIONS, *prompts.QUERY_WORDINGS, *more_texts]
    files.base.write_description(texts)
    for height in heights:
        _write_data(files, workload, height)
    return files


def _write_data(files: Files, workload: Workload, height: int) -> None:
    """Half grounding and half captions. Each example has its own file, so the first pass reuses nothing."""
    folder, lengths = files.data(height).parent, workload.lengths().tolist()
    videos = folder / shapes.VIDEO_FOLDER
    videos.mkdir(parents=True)
    stretch = folder / "stretch.mp4"
    decoding.encode_stretch(stretch, replace(CODECS[workload.codec], height=height))
    grounded, grounding, captions = len(lengths) // 2, [], {}
    for number, place in enumerate(np.argsort(_planned_order(workload, grounded, len(lengths)))):
        name, frames = f"{number:05d}.mp4", lengths[place]
        seconds, original = frames / Fraction(str(workload.fps)), folder / f"{frames}-frames.mp4"
        if not original.exists():
            decoding.repeat(stretch, original, seconds)
        os.link(original, videos / name)
        if number < grounded:
            span = [float(seconds / 4), float(seconds * 3 / 4)]
            grounding.append({"video_uid": name, "query": _QUERY, "timestamps": [span]})
        else:
            times = [end / workload.fps for end in range(frames, 0, -_FRAMES_A_CAPTION)]
            texts = [{"text": f"{_CAPTION} {i}", "time": t, "timespan": [0.8 * t, t]} for i, t in enumerate(times)]
            captions[name] = {"0": texts}
    entries = [entry | {"max_num_frames": max(lengths) + 1} for entry in shapes.datasets(folder, "train", workload.fps)]
    for entry, annotations in zip(entries, (grounding, captions), strict=True):
        write_json(Path(entry["anno_file"]), annotations)
    write_json(files.data(height), entries)


def _planned_order(workload: Workload, grounded: int, count: int) -> np.ndarray:
    """The plan depends on the seed and on each data set's count alone, so lengths can be dealt to suit it."""
    first, second = shapes.KINDS
    examples = [Example(str(i), first if i < grounded else second, None, ()) for i in range(count)]
    config = Config(examples_per_step=workload.examples_per_step)
    return make_plan(examples, dict.fromkeys(shapes.KINDS, 1.0), np.ones((count, 3), int), config).order.ravel()
