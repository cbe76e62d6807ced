"""The 7B `aha` run, described but never loaded, on examples of the reference's greatest length."""

import json
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxstream import recipes
from jaxstream.data.video.write import write_video
from jaxstream.demo.random_model import SHAPES, learn_tokenizer
from jaxstream.files import write_json
from jaxstream.training.job import prepare
from jaxstream.training.planner import Devices, Planner
from jaxstream.training.supervised import SupervisedObjective

TOKENS = 7168
BF16 = jnp.dtype("bfloat16")


def planner(job, card="h100", count=1, **settings):
    job = replace(job, config=job.config.model_copy(update=settings))
    return Planner(job, SupervisedObjective(job), BF16, Devices.of_card(card, count))


def arguments(folder):
    """Settings for a base with a config but no weights, and for 32 examples of 128 frames with captions."""
    base, spec = folder / "base", SHAPES["7b"]
    write_json(base / "config.json", spec.to_config({}, ()))
    learn_tokenizer(["a person cuts an onion"] * 2, 300).save(base)
    write_video(folder / "long.mp4", np.zeros((70, 16, 16, 3), np.uint8), 1)
    captions = [{"text": f"a person cuts an onion {t % 4}", "time": t, "timespan": [t - 2, t]} for t in range(2, 65, 2)]
    write_json(folder / "captions.json", {"long.mp4": {str(number): captions for number in range(32)}})
    entry = {
        "dataset_cls": "DenseVideoCaptioningStreamDataset",
        "video_root": str(folder),
        "anno_file": str(folder / "captions.json"),
    }
    system = "x" * 280  # brings the longest example to the last bucket
    return [f"model.base={base}", f"data={json.dumps([entry])}", f"prompts.system={system}"]


def job(folder, *settings, recipe="aha"):
    return prepare(recipes.load_config(recipe, *arguments(folder), *settings), folder, weights=False)
