"""The 7B `aha` run and those of the Qwen-VL recipes, described but never loaded, on examples of 128 frames."""

import json
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxstream import recipes
from jaxstream.data.video.write import write_video
from jaxstream.demo.random_model import learn_tokenizer
from jaxstream.files import write_json
from jaxstream.training.job import prepare
from jaxstream.training.planner import Devices, Planner
from jaxstream.training.supervised import SupervisedObjective
from tools.benchmark.weights import RANDOM

TOKENS = 7168
BF16 = jnp.dtype("bfloat16")


def planner(job, card="h100", count=1, **settings):
    job = replace(job, config=job.config.model_copy(update=settings))
    return Planner(job, SupervisedObjective(job), BF16, Devices.of_card(card, count))


def arguments(folder, shape="7b"):
    """Settings for a base with a config but no weights, and for 32 examples of 128 frames with captions."""
    base, spec = folder / "base", RANDOM[shape]
    write_json(base / "config.json", spec.to_config({}, ()))
    texts = ["a person cuts an onion"] + ([] if shape == "7b" else ["user assistant seconds"])
    learn_tokenizer(texts * 2, 300, type(spec)).save(base)
    write_video(folder / "long.mp4", np.zeros((70, 18, 32, 3), np.uint8), 1)
    captions = [{"text": f"a person cuts an onion {t % 4}", "time": t, "timespan": [t - 2, t]} for t in range(2, 65, 2)]
    write_json(folder / "captions.json", {"long.mp4": {str(number): captions for number in range(32)}})
    entry = {
        "dataset_cls": "DenseVideoCaptioningStreamDataset",
        "video_root": str(folder),
        "anno_file": str(folder / "captions.json"),
    }
    system = "x" * 280  # brings the longest example to the last bucket
    return [f"model.base={base}", f"data={json.dumps([entry])}", f"prompts.system={system}"]


def job(folder, *settings, recipe="aha", shape="7b"):
    return prepare(recipes.load_config(recipe, *arguments(folder, shape), *settings), folder, weights=False)
