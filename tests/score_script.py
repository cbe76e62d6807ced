"""Runs an export's score.py where neither JAX nor jaxstream can be imported."""

import json
import subprocess
import sys

import numpy as np

import jaxstream

_WITHOUT_JAX = """
import runpy, sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "flax", "jaxstream", "torchvision"]))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def score(export, *arguments):
    command = [sys.executable, "-c", _WITHOUT_JAX, export / "score.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=export.parent)


def assert_scores_as_watch_does(export, video, query, *models):
    ran = score(export, video, query)
    assert ran.returncode == 0, ran.stderr
    lines = [json.loads(line) for line in ran.stdout.splitlines()]
    for model in models:
        result = jaxstream.load(model, replies=False).watch(video, query)
        wanted = {"time": result.times, **result.scores}
        assert [list(line) for line in lines] == [list(wanted)] * len(result)
        worst = max(np.abs([line[name] for line in lines] - values).max() for name, values in wanted.items())
        print(f"score.py is within {worst:.1e} of watch")
        assert worst < 1e-4
