"""Times watching beside a frame-by-frame PyTorch loop, and checks that a long stream costs no more.

python -m tools.benchmark.watch [--shape quarter|7b|tiny] [--frames N] [--long-frames N] [--cpu-seconds]
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from jaxstream import console
from jaxstream.config import SYSTEM_TEXT, ModelSettings, Usage
from jaxstream.data.conversation import Clip
from jaxstream.data.video import read_clip
from jaxstream.data.writing import write_video
from jaxstream.errors import UserError
from jaxstream.inference.settings import WatchSettings
from jaxstream.model.spec import SHAPES
from tools.benchmark import decoding, results, sides

QUERIES = [f"find the square that drifts past marker {number}" for number in range(8)]
USAGE = Usage(heads=("informative", "relevance", "uncertainty"))
SILENT = WatchSettings(replies=False, max_reply_tokens=64)
CHECKED_FRAMES = 6
REPLIES = 3
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}


@dataclass(frozen=True)
class Work:
    folder: Path
    shape: str
    frames: int
    dtype: str
    cpu_seconds: bool

    @property
    def clip(self) -> Clip:
        return Clip(str(self.folder / "video.mp4"), "video", Fraction(2), 0, self.frames)

    @property
    def size(self) -> int:
        return SHAPES[self.shape].tower.image_size  # type: ignore[union-attr]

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


def _with_heads(source: Any, **settings: Any) -> Any:
    from jaxstream.weights.initial import with_new_parts

    return replace(with_new_parts(source, ModelSettings(**settings), seed=0), usage=USAGE)


def prepare(work: Work) -> None:
    import jax.numpy as jnp
    from safetensors.numpy import save_file

    from jaxstream.weights.base import open_base
    from jaxstream.weights.initial import write_random_base
    from jaxstream.weights.names import LMMS, to_files

    write_random_base(work.folder / "base", SHAPES[work.shape], [SYSTEM_TEXT, *QUERIES], jnp.dtype(work.dtype))
    base = open_base(work.folder / "base")
    new = {name: tensor for name, tensor in _with_heads(base).tensors.items() if name not in base.tensors}
    save_file({name: x.read(()) for name, x in to_files(new, LMMS).items()}, work.folder / "new.safetensors")
    write_video(work.clip.path, decoding.scene(360, work.frames), work.clip.fps, {"preset": "veryfast"})


def ours(work: Work) -> Measured:
    from jaxstream.inference.batch import Seen, Task, run_tasks
    from jaxstream.inference.engine import Engine
    from jaxstream.inference.loading import LoadedModel
    from jaxstream.inference.session import Session
    from jaxstream.weights.base import open_base

    pictures, began = list(read_clip(work.clip, work.size)), time.perf_counter()
    model = LoadedModel.load(_with_heads(open_base(work.folder / "base")), SILENT)

    def recorded(video: Any, queries: int) -> list[list[float]]:
        task = Task(video, [[(0, query)] for query in QUERIES[:queries]])
        seen = (event for event in run_tasks(Engine(model, queries), [task]) if isinstance(event, Seen))
        return [[event.moment.scores[head] for head in USAGE.heads] for event in seen]

    def live(count: int) -> int:
        session = Session(model, QUERIES[0])
        return sum(len(session.push(picture)) for picture in pictures[:count])

    def replies(count: int) -> int:
        answers = run_tasks(engine, [Task(None, [[(0, query)]]) for query in QUERIES[:count]])
        return sum(len(e.moment.reply.tokens) for e in answers if isinstance(e, Seen) and e.moment.reply)

    scores = recorded(pictures[:CHECKED_FRAMES], 1)
    startup, engine = time.perf_counter() - began, Engine(model, chunk=1)
    recorded(pictures[:1], len(QUERIES)), live(1), replies(1)
    rates = {
        "file": work.rate(lambda: len(recorded(work.clip.path, 1))),
        "live": work.rate(lambda: live(work.frames)),
        "queries": work.rate(lambda: len(recorded(work.clip.path, len(QUERIES)))),
        "replies": work.rate(lambda: replies(REPLIES)),
    }
    return Measured(scores, rates, startup)


def theirs(work: Work) -> Measured:
    import torch
    import transformers
    from safetensors.numpy import load_file

    from jaxstream.data.tokenizer import Tokenizer
    from tools.reference.model import StreamingModel
    from tools.reference.stream import Stream
    from tools.reference.trainer import set_trained

    pictures, began = list(read_clip(work.clip, work.size)), time.perf_counter()
    dtype, device = getattr(torch, work.dtype), "cpu" if work.dtype == "float32" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError("JAX has an accelerator and PyTorch has none; install PyTorch with CUDA")
    transformers.logging.set_verbosity_error()
    model = StreamingModel.load(work.folder / "base", ModelSettings(), dtype, device)
    model.adapt()
    set_trained(model, load_file(work.folder / "new.safetensors"))
    for parameter in model.eval().parameters():
        parameter.data = parameter.data.to(dtype)
    tokenizer = Tokenizer.load(work.folder / "base")

    def stream(query: str) -> Stream:
        started = Stream(model, tokenizer, SILENT.applied_to(USAGE), SILENT)
        started.say(query)
        return started

    def watched(frames: Any) -> list[list[float]]:
        return [list(scores.values()) for scores in stream(QUERIES[0]).watch(frames, [])]

    scores = watched(pictures[:CHECKED_FRAMES])
    startup = time.perf_counter() - began
    rates = {
        "file": work.rate(lambda: len(watched(decoding.opencv_frames(work.clip, work.size)))),
        "live": work.rate(lambda: len(watched(pictures))),
        "replies": work.rate(lambda: sum(len(stream(query).reply()) for query in QUERIES[:REPLIES])),
    }
    return Measured(scores, rates | {"queries": rates["file"]}, startup)


def long_stream(work: Work, frames: int) -> list[str]:
    """The tiny model, with a reply every hundred frames or so."""
    from jaxstream.inference.loading import LoadedModel
    from jaxstream.inference.session import Session
    from jaxstream.weights.initial import learn_tokenizer, random_tensors
    from jaxstream.weights.source import Source

    spec = SHAPES["tiny"]
    source = Source(spec, random_tensors(spec), learn_tokenizer([SYSTEM_TEXT, *QUERIES], 512))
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


def _alone(function: Callable, *arguments: Any) -> Any:
    """In a process of its own, which has the device to itself."""
    console.say(f"Running {function.__name__}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report(work: Work, machine: sides.Machine, jax_side: Measured, torch_side: Measured) -> list[str]:
    wanted = np.array(torch_side.scores)
    error = np.max(np.abs(jax_side.scores - wanted) / np.maximum(1, wanted))
    if not error <= TOLERANCES[work.dtype]:
        raise UserError(f"the sides' scores are {error:.2g} apart, so their speeds cannot be compared")
    titles = {
        "file": "frames of a file",
        "live": "frames of one live stream",
        "queries": "frames × queries, eight queries on one file",
        "replies": "reply tokens, with the prompt's time",
    }
    rows = [(title, jax_side.rates[name], torch_side.rates[name]) for name, title in titles.items()]
    return [
        f"Hardware: {results.hardware(machine)}.",
        f"Versions: {', '.join(f'{name} {version}' for name, version in results.versions().items())}.",
        f"Work: {work.shape} shape in {work.dtype}; {work.frames} frames of 360p H.264 stored at 2 a second. "
        f"Scores agree within {error:.1g}.",
        "",
        f"| each {'CPU ' * work.cpu_seconds}second | jaxstream | PyTorch loop | ratio |",
        "|---|---|---|---|",
        *(f"| {title} | {a:.1f} | {b:.1f} | {a / b:.2f}× |" for title, a, b in rows),
        "",
        "The loop watches the file once for each query, so its rate for eight is its rate for one.",
        f"Start-up, to the first scores: {jax_side.startup:.0f} s and {torch_side.startup:.0f} s.",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark watch", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, help="default: 7b on an accelerator, quarter on a CPU")
    parser.add_argument("--frames", type=int, help="of the file (default: 960 or 96)")
    parser.add_argument("--long-frames", type=int, default=50_000, help="of the tiny model; 0 skips it")
    parser.add_argument("--cpu-seconds", action="store_true", help="time by CPU use, on a busy machine")
    options = parser.parse_args(argv)

    if options.cpu_seconds:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # PyTorch's threads would count their spinning

    def command() -> None:
        with tempfile.TemporaryDirectory() as folder:
            machine = sides.find_machine(Path(folder))
            shape, frames = ("quarter", 96) if machine.platform == "cpu" else ("7b", 960)
            frames = max(CHECKED_FRAMES, options.frames or frames)
            work = Work(Path(folder), options.shape or shape, frames, machine.dtype, options.cpu_seconds)
            _alone(prepare, work)
            print(*report(work, machine, _alone(ours, work), _alone(theirs, work)), sep="\n", flush=True)
            if options.long_frames >= 5:
                print("", *_alone(long_stream, work, options.long_frames), sep="\n")

    try:
        command()
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
