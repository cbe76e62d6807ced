"""Agreement with transformers and PEFT in float32. `pytest -s` prints the worst errors."""

import csv
import json
from contextlib import closing

import jax
import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from jaxstream import sharding
from jaxstream.data.video import read_clip
from jaxstream.data.video.write import write_video
from jaxstream.demo import shapes
from jaxstream.model.backbones.llava_onevision import LMMS
from jaxstream.model.layers import bind
from jaxstream.model.network import StreamingModel
from jaxstream.model.weight_names import TOWER
from jaxstream.recipes import load_config
from jaxstream.train import train
from jaxstream.training.batches import BatchSource
from jaxstream.training.job import prepare
from jaxstream.training.step import Execution, hidden_states
from jaxstream.training.supervised import SupervisedObjective
from jaxstream.weights.hf import open_base
from jaxstream.weights.tensors import LazyTensor, to_files
from tests import hf_models
from tests.closeness import assert_close, error
from tools.reference.loss import example_loss, loss_terms, probability
from tools.reference.model import TorchModel
from tools.reference.trainer import Trainer, as_example, planned_examples, set_trained
from tools.reference.tuned import TunedModel


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A list for each recipe: four examples, and for Aha two more, with many graded scores and with one."""
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for name, frames in {"long": 6, "short": 4, "instant": 1}.items():
        pictures = random.integers(0, 256, (frames, 6, 8, 3), np.uint8).repeat(8, 1).repeat(8, 2)
        write_video(folder / shapes.VIDEO_FOLDER / f"{name}.mp4", pictures, 1)
    events = {
        "long.mp4": [shapes.Event(0, 2, "the red ball", "A ball."), shapes.Event(3, 6, None, "It goes.")],
        "short.mp4": [shapes.Event(1, 4, "a blue square", "A blue square comes.")],
    }
    shapes.write_split(folder, "train", 1, events, random)
    with (folder / "scores.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["youtube_id", "query", "duration", "scores", "quality_dropout", "training_split"])
        rows.writerow(["short", "the red ball", 4, [0.1, 0.9, 0.4, 0.7], [], "train"])
        rows.writerow(["instant", "a square", 1, [0.3], [], "train"])
    binary = shapes.datasets(folder, "train", 1)
    scores = binary[0] | {"name": "scores", "dataset_cls": "HIHD", "anno_file": str(folder / "scores.csv")}
    (folder / "graded.json").write_text(json.dumps([*binary, scores]))
    return {"mmduet": folder / "train.json"} | dict.fromkeys(("aha", "aha-paper"), folder / "graded.json")


def arguments(recipe, data, saved):
    return [
        recipe,
        f"data={data[recipe]}",
        f"model.base={saved.base}",
        f"model.tower={saved.tower or ''}",
        "model.lora.dropout=0",
        "prompts.system=Watch.",
        "loader.workers=0",
        "cache.gigabytes=0",
    ]


def by_file_name(arrays):
    stored = {name: LazyTensor.of(np.asarray(array)) for name, array in arrays.items()}
    return {name: tensor.read(()) for name, tensor in to_files(stored, LMMS).items()}


def new_parts(job, saved):
    """The starting values that no file holds."""
    held = open_base(*saved).tensors
    return {name: tensor.read(()) for name, tensor in job.source.tensors.items() if name not in held}


def reference_for(base, config, start):
    model = TorchModel(base.float(), config.model)
    model.adapt()
    set_trained(model, by_file_name(start))
    return model


def inputs_of(model, conversation, template):
    frames = torch.from_numpy(np.stack(list(read_clip(conversation.clip, hf_models.IMAGE_SIZE))))
    return as_example(conversation, template), model.features(frames)


CASES = {
    "aha, lmms, bilinear": ("aha", "lmms", {}, []),
    "aha-paper, transformers, average": ("aha-paper", "transformers", {}, ["model.pooling=average"]),
    "mmduet, nested, max, tied": ("mmduet", "transformers-nested", {"tied": True}, ["model.pooling=max"]),
    "separate Qwen2 in bf16 files, untied by training, detached heads": (
        "aha",
        "separate",
        {"tied": True, "dtype": torch.bfloat16},
        ["model.detach_heads=true"],
    ),
    "separate Llama, tied, whole decoder, full recomputation": (
        "aha-paper",
        "separate",
        {"family": "llama", "tied": True},
        ["model.train=[decoder,embeddings,projector,heads]", "recompute=full", "loss.spread_bonus=0.1"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_outputs_losses_and_gradients(case, data, tmp_path):
    recipe, layout, kind, settings = CASES[case]
    base, rows = hf_models.random_model(**kind), 4 if recipe == "mmduet" else 6
    # Casting the model rounded RoPE's frequencies too, which loading it from its files would not.
    rotary = base.model.language_model.rotary_emb
    base.model.language_model.rotary_emb = type(rotary)(base.config.text_config)
    saved = hf_models.save(base, tmp_path, layout)
    one_batch = [f"examples_per_step={rows}", f"examples_per_device={rows}"]
    config = load_config(*arguments(recipe, data, saved), *one_batch, *settings)
    job, random = prepare(config, tmp_path), np.random.default_rng(0)
    # B is not 0, so that A has a gradient, and the heads are large enough to reach the variance's limits.
    start = {
        name: random.normal(0, 0.15 if name.startswith("heads.") else 0.05, value.shape).astype(np.float32)
        for name, value in new_parts(job, saved).items()
    }
    weights = {name: np.float32(job.source.tensors[name].read(())) for name in job.step_shapes} | start

    mesh = sharding.make_mesh(sharding.MeshShape(1, 1, 1), jax.devices()[:1])
    execution = Execution(mesh, np.dtype("float32"), "blocked", config.recompute.replace("auto", "named"))
    with closing(BatchSource(job, execution, None, 0, False)) as source:
        (batch,) = (SupervisedObjective(job).batch(loaded, 1, mesh) for loaded in source.training(1))

    def compute(trained, frozen, arrays):
        losses, report = SupervisedObjective(job).loss(frozen | trained, arrays, execution, training=False)
        model = bind(StreamingModel(job.source.spec), frozen | trained)
        hidden = hidden_states(model, execution, arrays["tokens"], arrays["features"])
        return losses.sum(), report | {"losses": losses, "hidden": hidden}

    trained = {name: weights[name] for name in job.trained}
    gradients, ours = jax.device_get(jax.jit(jax.grad(compute, has_aux=True))(trained, weights, batch.arrays))

    model, errors = reference_for(base, config, start), {}
    for row, number in enumerate(batch.examples):
        example, features = inputs_of(model, job.examples[number], job.template)
        outputs = model(example, features)
        terms, total = loss_terms(outputs, example, config.loss), example_loss(outputs, example, config.loss)
        total.backward()
        errors["hidden", row] = error(ours["hidden"][row, : len(example.tokens)], outputs.hidden.detach())
        errors["loss", row] = error(ours["losses"][row], total.detach())
        for name, logits in outputs.heads.items():
            score = logits[:, 0].exp() if name == "uncertainty" else probability(logits)
            errors["head", name, row] = error(ours["scores"][name][row, : len(score)], score.detach())
        for name, values in ours["terms"].items():
            errors["term", name, row] = error(values[row], terms[name].item() if name in terms else 0)
    expected, found = {name: p.grad for name, p in model.trained().items()}, by_file_name(gradients)
    assert found.keys() == expected.keys()
    errors |= {("gradient", name): error(found[name], expected[name]) for name in expected}
    assert all(gradient.any() for gradient in found.values())
    assert all(values.any() for values in ours["terms"].values())
    assert_close(case, errors)


@pytest.mark.parametrize("tied", [False, True])
def test_every_layout_holds_the_same_model(tied, tmp_path):
    base = hf_models.random_model(tied=tied, dtype=torch.float16)
    first, *others = (open_base(*hf_models.save(base, tmp_path / name, name)) for name in hf_models.LAYOUTS)
    assert first.spec.decoder.tied == tied
    assert any(name.startswith(TOWER) for name in first.tensors)
    for other in others:
        assert other.spec == first.spec
        assert all(name.startswith("projector.") for name in first.tensors.keys() - other.tensors.keys())
        for name, tensor in other.tensors.items():
            np.testing.assert_array_equal(tensor.read(()), first.tensors[name].read(()))


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [("aha", []), ("mmduet", ["optimizer.schedule=linear", "optimizer.weight_decay=0.5"])],
    ids=["aha", "mmduet"],
)
def test_ten_optimiser_steps(recipe, settings, data, tmp_path):
    base = hf_models.random_model()
    saved = hf_models.save(base, tmp_path / "base")
    # Each example thrice, so that an epoch fills a step of eight, one for each virtual device.
    listed = json.loads(data[recipe].read_text())
    (tmp_path / "data.json").write_text(json.dumps([entry | {"weight": 3} for entry in listed]))
    settings = [*settings, f"data={tmp_path / 'data.json'}", "model.pool_stride=14"]
    run = [f"run_dir={tmp_path / 'run'}", "steps=10", "examples_per_step=8", "optimizer.learning_rate=1e-3"]
    everything = [*arguments(recipe, data, saved), *run, *settings, "optimizer.warmup_share=0.15"]
    history = json.loads((train(*everything).folder / "trainer_state.json").read_text())["log_history"]

    config = load_config(*everything)
    model = reference_for(base, config, new_parts(prepare(config, tmp_path), saved))
    trainer, (conversations, template), errors = Trainer(model, config, 10), planned_examples(config), {}
    assert len(history) == 10
    for step, entry in enumerate(history):
        loss, norm = trainer.step(inputs_of(model, each, template) for each in conversations[8 * step :][:8])
        errors["loss", step] = error(entry["loss"], loss)
        errors["gradient norm", step] = error(entry["grad_norm"], norm)
    assert max(entry["grad_norm"] for entry in history) > config.optimizer.clip_norm
    assert_close(f"ten steps of {recipe}", errors)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_tuned_pytorch_computes_what_the_reference_does(dtype, tolerance, data, tmp_path):
    saved = hf_models.save(hf_models.random_model(), tmp_path)
    config = load_config(*arguments("aha", data, saved), "examples_per_step=6")
    start, (conversations, template) = (new_parts(prepare(config, tmp_path), saved), planned_examples(config))
    results = []
    for kind, precision in ((TorchModel, torch.float32), (TunedModel, dtype)):
        model = kind.load(saved.base, config.model, precision)
        model.adapt()
        set_trained(model, by_file_name(start))
        if kind is TunedModel:
            model.speed_up(compiled=False)
        trainer = Trainer(model, config, 1, fused=kind is TunedModel)
        results.append(trainer.step(inputs_of(model, each, template) for each in conversations))
    (loss, norm), tuned = results
    errors = {("loss",): error(tuned[0], loss), ("gradient norm",): error(tuned[1], norm)}
    assert_close(f"tuned PyTorch in {dtype}", errors, tolerance)
