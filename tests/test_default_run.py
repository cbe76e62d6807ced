"""The command with no arguments, with no network."""

import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from jaxstream.convert import convert
from jaxstream.data.prompts import INSTRUCTIONS
from jaxstream.data.video import read_frames
from jaxstream.demo.shapes import VIDEO_FOLDER
from jaxstream.files import read_json
from jaxstream.inference.batch import Seen, Task, run_tasks
from jaxstream.inference.engine import Engine
from jaxstream.inference.loading import LoadedModel
from tests.score_script import assert_scores_as_watch_does
from tests.small_runs import history


def python(*arguments, folder):
    settings = {"JAX_NUM_CPU_DEVICES": "1", "HF_HUB_OFFLINE": "1", "XLA_FLAGS": ""}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return done


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    return folder, python("-m", "jaxstream.train", folder=folder).stderr


def test_it_learns_to_read_the_query(default):
    run_dir = default[0] / "runs" / "default"
    assert history(run_dir, "eval_relevance_ap")[-1][1] >= 0.9
    # A query's colour shows in a fifth of the frames, and random scores give an AP near 0.3.
    assert history(run_dir, "eval_relevance_ap_shuffled_queries")[-1][1] <= 0.35


def test_the_command_that_it_prints_works(default):
    folder, screen = default
    frames = python(*shlex.split(screen.splitlines()[-1])[1:], folder=folder).stdout.splitlines()
    relevance = [json.loads(line)["relevance"] for line in frames]
    assert len(relevance) == 24 and 4 <= sum(value > 0.5 for value in relevance) <= 6


def test_its_export_scores_as_it_does_without_jax(default):
    pytest.importorskip("torch")
    run = default[0] / "runs" / "default"
    export = convert(run, default[0] / "export", to="hf")
    assert_scores_as_watch_does(export, run / "demo" / VIDEO_FOLDER / "validation-000.mp4", "the red shape", run)


def test_the_python_page_finds_the_red_shape(default):
    page = (Path(__file__).parents[1] / "docs" / "python.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)) + "print(list(result.moments[0][:2]))"
    found = json.loads(python("-c", code, folder=default[0]).stdout.splitlines()[-1])
    events = read_json(default[0] / "runs/default/demo/validation-captions.json")["validation-000.mp4"]["0"]
    assert [found] == [event["timespan"] for event in events if "red" in event["text"]]
    assert (default[0] / "scores.png").exists() and (default[0] / "red.mp4").exists()


def caption_counts(run_dir):
    """The events that get their caption inside their span, all events, and all replies."""
    demo = run_dir / "demo"
    tasks = [
        Task(demo / VIDEO_FOLDER / name, [[(0, INSTRUCTIONS[number % len(INSTRUCTIONS)])]], key=events["0"])
        for number, (name, events) in enumerate(read_json(demo / "validation-captions.json").items())
    ]
    seen = run_tasks(Engine(LoadedModel.load(run_dir), rows=8), tasks)
    replies = [(e.task, e.moment) for e in seen if isinstance(e, Seen) and e.moment.reply]
    hits = [
        any(
            of is task
            and said.reply.text == event["text"]
            and event["timespan"][0] <= said.time <= event["timespan"][1]
            for of, said in replies
        )
        for task in tasks
        for event in task.key
    ]
    return sum(hits), len(hits), len(replies)


def test_most_events_get_their_caption_inside_their_span_and_few_twice(default):
    hits, events, replies = caption_counts(default[0] / "runs" / "default")
    print(f"{hits} of {events} events, from {replies} replies")
    assert hits >= 0.8 * events and replies <= 1.5 * events


def test_a_shape_of_another_colour_gets_a_low_score(default):
    moments, is_red, _ = looped(default[0] / "runs" / "default", default[0], minutes=1)
    scores = np.array([moment.scores["score"] for moment in moments])
    assert scores[~is_red].max() < 0.3 and scores[is_red].min() > 0.5


def looped(run_dir, folder, minutes):
    """The moments of a held-out clip played over and over, which of them show red, and each one's true caption."""
    demo, model = folder / "runs" / "default" / "demo", LoadedModel.load(run_dir)
    frames = list(read_frames(demo / VIDEO_FOLDER / "validation-000.mp4", model.usage.frame_rate))
    events = read_json(demo / "validation-captions.json")["validation-000.mp4"]["0"]
    task = Task(itertools.islice(itertools.cycle(frames), 120 * minutes), [[(0, "the red shape")]])
    moments = [event.moment for event in run_tasks(Engine(model), [task]) if isinstance(event, Seen)]
    shown = [
        next((event["text"] for event in events if event["timespan"][0] <= one.time % 12 < event["timespan"][1]), "")
        for one in moments
    ]
    return moments, np.array(["red" in text for text in shown]), shown


@pytest.mark.parametrize("rewarded", [False, True])
def test_an_hours_last_minute_is_scored_like_its_first(default, rewarded):
    folder, run_dir = default[0], default[0] / "runs" / "default"
    if rewarded:
        settings = ["grpo-demo", f"model.adapter={run_dir}", "run_dir=rewarded", "steps=10"]
        python("-m", "jaxstream.train", *settings, "validation.at_start=false", folder=folder)
    moments, is_red, shown = looped(folder / "rewarded" if rewarded else run_dir, folder, minutes=60)
    for name, minute in (("first", slice(120)), ("last", slice(-120, None))):
        precision = average_precision_score(is_red[minute], [one.scores["score"] for one in moments[minute]])
        right = [one.reply.text == text for one, text in zip(moments[minute], shown[minute], strict=True) if one.reply]
        print(f"{name} minute: AP {precision:.2f}, {sum(right)} of {len(right)} replies right")
        assert precision >= 0.95 and len(right) >= 15 and np.mean(right) >= 0.9
