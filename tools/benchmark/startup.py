"""Times `train` from its launch to its first step, on many examples, and follows its memory as it trains.

The model is tiny, so weights and compilation take next to nothing. Every fourth example has a new video.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil

from jaxstream.data.video.write import write_video
from jaxstream.files import write_json
from jaxstream.weights import checkpoints

_EXAMPLES_A_VIDEO = 4
_LINKS_A_FILE = 20_000  # file systems limit a file's hard links


def _write_data(folder: Path, examples: int) -> Path:
    """Half grounding and half captions, each with text of its own."""
    grounding, captions = [], {}
    for number in range(examples // _EXAMPLES_A_VIDEO):
        video = folder / "videos" / f"{number}.mp4"
        if number % _LINKS_A_FILE:
            video.hardlink_to(video.with_stem(str(number - number % _LINKS_A_FILE)))
        else:
            write_video(video, np.zeros((64, 32, 32, 3), np.uint8), 1)
        grounding += [
            {"video_uid": video.name, "query": f"thing {number} {kind}", "timestamps": [[3, 9]]} for kind in "ab"
        ]
        captions[video.name] = {
            kind: [
                {"text": f"a red shape {number} {kind} {t}", "time": t, "timespan": [t - 8, t]} for t in (20, 40, 60)
            ]
            for kind in "ab"
        }
    entries = []
    for kind, content in (("GroundingStreamDataset", grounding), ("DenseVideoCaptioningStreamDataset", captions)):
        write_json(folder / f"{kind}.json", content)
        entries.append(
            {"dataset_cls": kind, "video_root": str(folder / "videos"), "anno_file": str(folder / f"{kind}.json")}
        )
    write_json(folder / "data.json", entries)
    return folder / "data.json"


def _launch(data: Path, run_dir: Path, marks: Sequence[int]) -> tuple[float, list[int]]:
    """Seconds to the first step, and the bytes that the run and its workers hold at each of the steps in `marks`."""
    settings = [
        f"data={data}",
        f"run_dir={run_dir}",
        "steps=null",
        "model.pool_stride=4",
        f"checkpoint.every_steps={marks[0]}",
    ]
    began, held = time.perf_counter(), []
    with subprocess.Popen([sys.executable, "-m", "jaxstream.train", *settings], stderr=subprocess.DEVNULL) as run:
        for mark in marks:
            while not checkpoints.folder_of(run_dir, mark).exists():
                if run.poll() is not None:
                    sys.exit(f"the run ended early; see why with: python -m jaxstream.train {' '.join(settings)}")
                time.sleep(0.05)
            seconds, process = time.perf_counter() - began, psutil.Process(run.pid)
            held.append(sum(each.memory_info().rss for each in [process, *process.children()]))
        run.terminate()
    return seconds, held


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark startup", description=__doc__)
    parser.add_argument("--examples", type=int, nargs="+", default=[40_000, 400_000])
    parser.add_argument("--memory-steps", type=int, default=400, help="to follow memory over, on the first size")
    options = parser.parse_args(argv)
    print("| examples | first start, s | second start, s | memory, GB |\n|---|---|---|---|")
    for examples in options.examples:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            os.environ["JAXSTREAM_CACHE"] = str(folder / "cache")
            data = _write_data(folder, examples)
            first, _ = _launch(data, folder / "first", [1])
            second, held = _launch(data, folder / "second", [1])
            memory = f"{held[0] / 1e9:.2f} at step 1"
            if examples == options.examples[0] and options.memory_steps:
                marks = [options.memory_steps // 4 * quarter for quarter in (1, 2, 3, 4)]
                followed = zip(marks, _launch(data, folder / "third", marks)[1], strict=True)
                memory += "".join(f", {size / 1e9:.2f} at {mark}" for mark, size in followed)
            print(f"| {examples:,} | {first:.0f} | {second:.0f} | {memory} |", flush=True)
