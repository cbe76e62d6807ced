"""Whole runs against their stored curves, so that no change moves the numerics unnoticed.

After a change that is meant to move them, `python -m tests.test_loss_curves` stores the curves again.
"""

import json
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest

from jaxstream.demo.random_model import SHAPES, write_random_base
from jaxstream.train import train
from tests.annotations import lines
from tests.small_runs import history

STORED = Path(__file__).with_name("loss_curves.json")
COMMON = ["loader.workers=0", "cache.gigabytes=0", "prompts.system=Watch.", "model.pool_stride=2", "mesh.data=1"]
COMMON += ["mesh.fsdp=4", "mesh.tensor=2", "validation.share=0.2", "validation.pictures=0"]
RUNS = {
    "supervised": (
        ["aha", "steps=24", "optimizer.learning_rate=1e-2", "optimizer.weight_decay=0.1", "model.lora.dropout=0.2"],
        ["loss", "grad_norm", "learning_rate", "loss_text", "loss_relevance", "tokens", "eval_loss"],
    ),
    "grpo": (
        [
            *["grpo", "steps=6", "examples_per_step=4", "optimizer.learning_rate=3e-3", "optimizer.schedule=linear"],
            *["grpo.group=4", "grpo.max_reply_tokens=4", "grpo.max_replies=3", "validation.at_start=false"],
        ],
        ["loss", "grad_norm", "learning_rate", "reward", "kl", "replies", "tokens"],
    ),
}


def write_inputs(folder):
    """The videos are folders of PNG files, since a codec's output changes with its version."""
    rng, rows = np.random.default_rng(0), []
    for number in range(10):
        (folder / str(number)).mkdir()
        for index, frame in enumerate(rng.integers(0, 256, (6 + number % 3, 32, 32, 3), np.uint8)):
            cv2.imwrite(str(folder / str(number) / f"{index}.png"), frame)
        video = {"video": str(number), "source_fps": 2}
        rows.append(video | {"query": f"thing {number}", "spans": [[number % 2, 2]]})
        rows.append(video | {"query": "what?", "start": 0.5, "end": 2, "time": 1.5, "text": f"caption {number}"})
    (folder / "data.jsonl").write_text(lines(*rows))
    write_random_base(folder / "base", SHAPES["tiny"], ["thing caption what?"] * 2)


def curves(name, folder):
    write_inputs(folder)
    settings, keys = RUNS[name]
    train(*settings, *COMMON, f"data={folder}/data.jsonl", f"model.base={folder}/base", f"run_dir={folder}/run")
    return {key: [float(f"{value:.7g}") for _, value in history(folder / "run", key)] for key in keys}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_follows_its_stored_curves(name, tmp_path):
    found, stored = curves(name, tmp_path), json.loads(STORED.read_text())[name]
    assert found.keys() == stored.keys() and all(stored.values())
    for key, values in stored.items():
        np.testing.assert_allclose(found[key], values, rtol=2e-4, atol=2e-6, err_msg=key)


if __name__ == "__main__":
    import jax

    jax.config.update("jax_num_cpu_devices", 8)
    runs = {}
    for name in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            runs[name] = curves(name, Path(folder))
    STORED.write_text(json.dumps(runs).replace("], ", "],\n  ").replace("}, ", "},\n ") + "\n")
