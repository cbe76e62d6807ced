"""Runs the example in docs/extending.md, from the page's own blocks."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from jaxstream import train, watch
from jaxstream.data.video.write import write_video
from jaxstream.demo.random_model import SHAPES, write_random_base
from jaxstream.evaluate import evaluate
from jaxstream.predict import predict
from jaxstream.recipes import load_config
from tests.small_runs import curve, history

PAGE = Path(__file__).resolve().parents[1] / "docs" / "extending.md"
BLOCKS = dict(re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL))
TINY = [
    "model.base=base",
    "model.tower=null",
    "model.pool_stride=2",
    "prompts.system=Watch.",
    'prompts.query_wordings=["{query}"]',
    "steps=40",
    "examples_per_step=8",
    "optimizer.learning_rate=1e-2",
    "loader.workers=0",
    "cache.gigabytes=0",
    "validation.pictures=0",
]


def write_videos(log):
    rng = np.random.default_rng(0)
    for video, *spans in map(str.split, log.splitlines()):
        frames = rng.integers(128, 256, (12, 32, 32, 3), np.uint8)
        for start, end in (map(int, span.split("-")) for span in spans):
            frames[2 * start : 2 * end] //= 8
        write_video(Path("videos", video), frames, 2)


def test_a_head_a_reader_and_a_loss_term_from_outside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in (BLOCKS["python"], BLOCKS["yaml"]):
        Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
    log = BLOCKS["text"] + "".join(f"{n}.mp4 {n % 5}-{n % 5 + 1 + n // 5}\n" for n in range(10))
    Path("lights.log").write_text(log)
    write_videos(log)
    write_random_base(Path("base"), SHAPES["tiny"], ["Watch. Are the lights off?"] * 2)
    training, watching = (shlex.split(line)[3:] for line in BLOCKS["sh"].splitlines())

    run_dir = train.train(*training, *TINY).folder
    losses = [loss for _, loss in history(run_dir, "loss_dark")]
    assert losses[-1] < losses[0] / 2
    assert curve(run_dir, "train/loss_dark")
    assert history(run_dir, "eval_dark_ap")[-1][1] > 0.9

    Path("data.json").write_text(json.dumps([load_config("lights.yaml").data[0] | {"max_examples": 1}]))
    predict(run_dir, "data.json", "predictions")
    assert "dark_ap" in evaluate("plain", "predictions", "data.json").table()

    Path("lights.py").unlink()
    with pytest.raises(SystemExit) as stop:
        watch.main(watching)
    assert not stop.value.code
    lines = list(map(json.loads, Path("scores.jsonl").read_text().splitlines()))
    assert [line["dark"] > 0.5 for line in lines] == [2 <= index / 2 < 5 for index in range(12)]
