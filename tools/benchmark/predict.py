"""Times predict beside a loop of watch, on short videos with three queries each.

python -m tools.benchmark predict [--shape tiny|quarter|7b] [--videos N] [--frames N]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from jaxstream import cli, console
from jaxstream.config import SYSTEM_TEXT, ModelSettings, Usage
from jaxstream.data.video.write import write_video
from jaxstream.demo.random_model import SHAPES
from jaxstream.errors import UserError
from jaxstream.evaluation.cases import read_predictions
from jaxstream.hardware import usable_cores
from jaxstream.inference.settings import WatchSettings
from jaxstream.predict import predict
from jaxstream.watch import watch
from tools.benchmark import decoding

QUERIES = [f"find the square that drifts past marker {number}" for number in range(3)]
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}


@dataclass(frozen=True)
class Work:
    folder: Path
    videos: int

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return [(f"{number}.mp4", query) for number in range(self.videos) for query in QUERIES]

    def data(self) -> Path:
        path = self.folder / f"{self.videos}.jsonl"
        path.write_text("".join(json.dumps({"video": v, "query": q}) + "\n" for v, q in self.pairs))
        return path


def prepare(work: Work, shape: str, frames: int) -> None:
    from jaxstream.demo.random_model import write_random_base
    from jaxstream.weights import orbax
    from jaxstream.weights.hf import open_base
    from jaxstream.weights.load import with_new_parts

    write_random_base(work.folder / "base", SHAPES[shape], [SYSTEM_TEXT, *QUERIES])
    source = with_new_parts(open_base(work.folder / "base"), ModelSettings(), seed=0)
    source = replace(source, usage=Usage(heads=tuple(ModelSettings().heads)))
    (work.folder / "model").mkdir()
    orbax.write(source, orbax.tensors_of(source), work.folder / "model")
    pictures = list(decoding.scene(360, frames))
    for number in range(work.videos):
        write_video(work.folder / f"{number}.mp4", np.roll(pictures, number, 0), 2, {"preset": "veryfast"})


def _command(name: str, *arguments: object) -> None:
    line = [sys.executable, "-m", f"jaxstream.{name}", *map(str, arguments), "--no-replies"]
    ended = subprocess.run(line, capture_output=True, text=True, check=False)
    if ended.returncode:
        raise UserError(f"{name} failed:\n{ended.stderr}")


def measure(work: Work, as_commands: bool) -> tuple[float, float]:
    """The seconds of the loop and of predict. Each runs once untimed, so neither pays for compilation."""
    model, silent = work.folder / "model", WatchSettings(replies=False)
    out = Path(tempfile.mkdtemp(dir=work.folder))
    console.silence()

    def loop(pairs: Sequence[tuple[str, str]]) -> None:
        for number, (video, query) in enumerate(pairs):
            if as_commands:
                _command("watch", model, work.folder / video, "--query", query, "--out", out / f"{number}")
            else:
                watch(model, work.folder / video, query, settings=silent, out=out / f"{number}")

    def batch(name: str) -> None:
        if as_commands:
            _command("predict", model, work.data(), "--out", out / name, "--devices", 1)
        else:
            predict(model, work.data(), out / name, settings=silent, devices=1)

    loop(work.pairs[:1])
    batch("warm")
    seconds = _timed(lambda: loop(work.pairs)), _timed(lambda: batch("timed"))
    _check_agreement(out)
    return seconds


def _timed(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _check_agreement(out: Path) -> None:
    tolerance = TOLERANCES[json.loads((out / "timed" / "summary.json").read_text())["options"]["dtype"]]
    for number, (id, prediction) in enumerate(read_predictions(out / "timed").items()):
        watched = [json.loads(line)["relevance"] for line in (out / f"{number}").read_text().splitlines()]
        if not np.allclose(prediction.scores["relevance"], watched, rtol=0, atol=tolerance):
            raise UserError(f"predict and watch differ on {id}, so their speeds cannot be compared")


def compare(shape: str, videos: int, command_videos: int, frames: int) -> None:
    # A process for each stage, so that none holds an accelerator while a command needs it.
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        pool.submit(prepare, Work(Path(folder), max(videos, command_videos)), shape, frames).result()
        print(f"{shape} model, {frames} frames a video, 3 queries each, one device, {usable_cores()} cores\n")
        print("| run as | videos | loop of watch, s | predict, s | speed-up |\n|---|---|---|---|---|")
        for name, count in {"commands": command_videos, "functions": videos}.items():
            loop, batch = pool.submit(measure, Work(Path(folder), count), name == "commands").result()
            print(f"| {name} | {count} | {loop:.2f} | {batch:.2f} | {loop / batch:.1f}× |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark predict", description=__doc__)
    add = parser.add_argument
    add("--shape", choices=[name for name, spec in SHAPES.items() if spec.tower], default="tiny")
    add("--videos", type=int, default=16, metavar="N", help="for the functions (default: 16)")
    add("--command-videos", type=int, default=2, metavar="N", help="for the commands (default: 2)")
    add("--frames", type=int, default=20, metavar="N", help="in each video (default: 20)")
    options = vars(parser.parse_args(argv))
    if min(options[name] for name in ("videos", "command_videos", "frames")) < 1:
        parser.error("each count must be 1 or more")
    cli.run(lambda: compare(**options))


if __name__ == "__main__":
    main()
