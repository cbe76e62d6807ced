"""Times watching beside a frame-by-frame PyTorch loop, and checks that a long stream costs no more."""

import argparse
import functools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from jaxstream import cli, console
from jaxstream.config import SYSTEM_TEXT, ModelSettings, Usage
from jaxstream.data.example import Clip
from jaxstream.data.geometry import COMMON_ASPECT
from jaxstream.data.video import read_frames
from jaxstream.data.video.write import write_video
from jaxstream.demo.random_model import SHAPES, learn_tokenizer, random_tensors
from jaxstream.errors import UserError
from jaxstream.inference.batch import Seen, Task, run_tasks
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.session import Session
from jaxstream.inference.settings import WatchSettings
from jaxstream.weights.hf import open_base
from jaxstream.weights.load import with_new_parts
from jaxstream.weights.source import ModelSource
from tools.benchmark import decoding, weights
from tools.benchmark.processes import Machine, alone, workbench
from tools.benchmark.weights import Base

QUERIES = [f"find the square that drifts past marker {number}" for number in range(8)]
USAGE = Usage(heads=("informative", "relevance", "uncertainty"))
SILENT = WatchSettings(replies=False, max_reply_tokens=64)
TALKING = WatchSettings(threshold=-1, reply_gap=4, max_reply_tokens=32)
"""The model replies to every eighth frame."""
CHECKED_FRAMES = 6
REPLIES = 3
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}


@dataclass(frozen=True)
class Work:
    folder: Path
    base: Base
    machine: Machine
    frames: int
    cpu_seconds: bool

    @property
    def clip(self) -> Clip:
        return Clip(str(self.folder / "video.mp4"), "video", Fraction(2), 0, self.frames)

    def pictures(self) -> list[np.ndarray]:
        return list(read_frames(self.clip.path, self.clip.fps))

    def rate(self, run: Callable[[], int]) -> float:
        """`run` says how many things it did."""
        clock = time.process_time if self.cpu_seconds else time.perf_counter
        start = clock()
        return run() / (clock() - start)


class Measured(NamedTuple):
    scores: list[list[float]]
    """Of the first frames, which lie within the window."""
    rates: dict[str, float]
    startup: float
    said: int
    """The replies to the file had this many tokens."""


def _with_heads(source: ModelSource, **settings: Any) -> ModelSource:
    return replace(with_new_parts(source, ModelSettings(**settings), seed=0), usage=USAGE)


def load(base: Base, settings: WatchSettings) -> LoadedModel:
    with base.in_place_of_files():
        return LoadedModel.load(_with_heads(open_base(base.folder)), settings)


def recorded_scores(model: LoadedModel, video: Any, queries: int) -> list[list[float]]:
    task = Task(video, [[(0, query)] for query in QUERIES[:queries]])
    seen = (event for event in run_tasks(Engine(model, queries), [task]) if isinstance(event, Seen))
    return [[event.moment.scores[head] for head in USAGE.heads] for event in seen]


def live_scores(model: LoadedModel, pictures: Sequence[np.ndarray]) -> list[list[float]]:
    session = Session(model, QUERIES[0])
    return [[moment.scores[head] for head in USAGE.heads] for picture in pictures for moment in session.push(picture)]


def ours(work: Work) -> Measured:
    pictures, began = work.pictures(), time.perf_counter()
    model, said = load(work.base, SILENT), []

    def talk(video: Any) -> int:
        talking = replace(model, settings=TALKING, usage=TALKING.applied_to(USAGE))
        events = run_tasks(Engine(talking), [Task(video, [[(0, QUERIES[0])]])])
        results = [event.moment for event in events if isinstance(event, Seen)]
        said[:] = [token for result in results if result.reply for token in result.reply.tokens]
        return len(results)

    def replies(count: int) -> int:
        answers = run_tasks(engine, [Task(None, [[(0, query)]]) for query in QUERIES[:count]])
        return sum(len(e.moment.reply.tokens) for e in answers if isinstance(e, Seen) and e.moment.reply)

    scores = recorded_scores(model, pictures[:CHECKED_FRAMES], 1)
    startup, engine = time.perf_counter() - began, Engine(model, chunk=1)
    recorded_scores(model, pictures[:1], len(QUERIES)), live_scores(model, pictures[:1]), replies(1)
    talk(pictures[:1])
    rates = {
        "file": work.rate(lambda: len(recorded_scores(model, work.clip.path, 1))),
        "live": work.rate(lambda: len(live_scores(model, pictures))),
        "queries": work.rate(lambda: len(recorded_scores(model, work.clip.path, len(QUERIES)))),
        "replies": work.rate(lambda: replies(REPLIES)),
        "talking": work.rate(lambda: talk(work.clip.path)),
    }
    return Measured(scores, rates, startup, len(said))


def theirs(work: Work) -> Measured:
    import torch

    from tools.reference.model import TorchModel
    from tools.reference.stock import StockModel, StockStream
    from tools.reference.stream import Stream

    pictures, began = work.pictures(), time.perf_counter()
    kind, said = StockModel if work.base.is_stock else TorchModel, []
    model = work.base.torch_model(kind, ModelSettings(), 0, work.machine.torch_device)
    for parameter in model.eval().parameters():
        parameter.data = parameter.data.to(getattr(torch, work.base.dtype))
    template = open_base(work.base.folder, weights=False).chat_template(USAGE.system)
    geometry = template.geometry
    decoded = functools.partial(decoding.opencv_frames, work.clip, geometry.size_for(COMMON_ASPECT), geometry.resize)

    def stream(query: str, settings: WatchSettings = SILENT) -> Stream | StockStream:
        usage = settings.applied_to(USAGE)
        stock = work.base.is_stock
        started = (
            StockStream(model, template, usage, settings)
            if stock
            else Stream(model, template.tokenizer, usage, settings)
        )
        started.say(query)
        return started

    def watched(frames: Any) -> list[list[float]]:
        return [list(scores.values()) for scores in stream(QUERIES[0]).watch(frames, [])]

    def talk() -> int:
        results = list(stream(QUERIES[0], TALKING).watch(decoded(), []))
        said[:] = [token for result in results for token in result.get("reply", ())]
        return len(results)

    scores = watched(map(geometry.preprocess, pictures[:CHECKED_FRAMES]))
    startup = time.perf_counter() - began
    rates = {
        "file": work.rate(lambda: len(watched(decoded()))),
        "live": work.rate(lambda: len(watched(map(geometry.preprocess, pictures)))),
        "replies": work.rate(lambda: sum(len(stream(query).reply()) for query in QUERIES[:REPLIES])),
        "talking": work.rate(talk),
    }
    return Measured(scores, rates | {"queries": rates["file"]}, startup, len(said))


def long_stream(work: Work, frames: int) -> list[str]:
    """The tiny model, with a reply every hundred frames or so."""
    spec = SHAPES["tiny"]
    source = ModelSource(spec, random_tensors(spec), learn_tokenizer([SYSTEM_TEXT, *QUERIES], 512))
    source = _with_heads(source, pool_stride=2)
    settings = WatchSettings(trigger="total", threshold=50, max_reply_tokens=8)
    session = Session(LoadedModel.load(source, settings), QUERIES[0])
    session.compile()
    pictures, fifth = np.random.default_rng(0).integers(0, 256, (64, 32, 32, 3), np.uint8), frames // 5
    lines = ["| frames of the tiny model | ms a frame | resident memory, MB |", "|---|---|---|"]
    for part in range(1, 6):
        rate = work.rate(lambda: sum(len(session.push(pictures[index % 64])) for index in range(fifth)))
        lines.append(f"| to {part * fifth:,} | {1000 / rate:.2f} | {psutil.Process().memory_info().rss / 1e6:.1f} |")
    return lines


def report(work: Work, jax_side: Measured, torch_side: Measured) -> list[str]:
    wanted = np.array(torch_side.scores)
    error = np.max(np.abs(jax_side.scores - wanted) / np.maximum(1, wanted))
    if not error <= TOLERANCES[work.base.dtype]:
        raise UserError(f"the sides' scores are {error:.2g} apart, so their speeds cannot be compared")
    titles = {
        "file": "frames of a file",
        "live": "frames of one live stream",
        "queries": "frames × queries, eight queries on one file",
        "replies": "reply tokens, with the prompt's time",
        "talking": "frames of a file, with a reply to every eighth",
    }
    rows = [(title, jax_side.rates[name], torch_side.rates[name]) for name, title in titles.items()]
    return [
        *work.machine.lines(),
        f"Work: {work.base.shape} shape in {work.base.dtype}; {work.frames} frames of 360p H.264 stored at 2 a second. "
        f"Scores agree within {error:.1g}.",
        "",
        f"| each {'CPU ' * work.cpu_seconds}second | jaxstream | PyTorch loop | ratio |",
        "|---|---|---|---|",
        *(f"| {title} | {a:.1f} | {b:.1f} | {a / b:.2f}× |" for title, a, b in rows),
        "",
        "The loop watches the file once for each query, so its rate for eight is its rate for one.",
        f"The replies to the file had {jax_side.said} and {torch_side.said} tokens.",
        f"Start-up, to the first scores: {jax_side.startup:.0f} s and {torch_side.startup:.0f} s.",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark watch", description=__doc__)
    parser.add_argument("--shape", choices=weights.NAMES, help="default: 7b on a GPU, quarter on a CPU")
    parser.add_argument("--frames", type=int, help="of the file (default: 960 or 96)")
    parser.add_argument("--long-frames", type=int, default=50_000, help="of the tiny model; 0 skips it")
    parser.add_argument("--cpu-seconds", action="store_true", help="time by CPU use, on a busy machine")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    options = parser.parse_args(argv)

    if options.cpu_seconds:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # PyTorch's threads would count their spinning

    def command() -> None:
        with workbench() as (folder, machine):
            shape, frames = ("quarter", 96) if machine.platform == "cpu" else ("7b", 960)
            base = Base(folder / "base", weights.shape_on(machine.platform, options.shape or shape), machine.dtype)
            work = Work(folder, base, machine, max(CHECKED_FRAMES, options.frames or frames), options.cpu_seconds)
            base.write_description([SYSTEM_TEXT, *QUERIES])
            write_video(work.clip.path, decoding.scene(360, work.frames), work.clip.fps, {"preset": "veryfast"})
            measured: dict[str, Measured] = {}
            for title, side in (("jaxstream", ours), ("PyTorch loop", theirs)):
                console.say(f"Running {title}")
                measured[title] = alone(side, work)
                console.say("  " + ", ".join(f"{name} {rate:.1f}/s" for name, rate in measured[title].rates.items()))
                machine.record(options.json, **{name: one._asdict() for name, one in measured.items()})
            print(*report(work, *measured.values()), sep="\n", flush=True)
            if options.long_frames >= 5:
                print("", *alone(long_stream, work, options.long_frames), sep="\n")

    cli.run(command)


if __name__ == "__main__":
    main()
