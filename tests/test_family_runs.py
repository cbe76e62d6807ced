"""Each family through the commands: training on wide and tall videos, GRPO, meshes, conversion and score.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")

import peft
import torch
import transformers
from safetensors.torch import load_file

import jaxstream
from jaxstream import recipes
from jaxstream.convert import convert
from jaxstream.data.video.write import write_video
from jaxstream.predict import predict
from jaxstream.train import train
from jaxstream.training.dry_run import dry_run
from jaxstream.training.job import prepare
from jaxstream.weights.load import open_model
from tests import families
from tests.families import FAMILIES
from tests.score_script import assert_scores_as_watch_does
from tests.small_runs import history, last_arrays

RECIPES = {"smolvlm": "smolvlm", "qwen2_5_vl": "qwen2.5-vl", "qwen3_vl": "qwen3-vl"}


@pytest.fixture(scope="module")
def sheet(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("videos"), []
    for number, size in enumerate([(96, 54), (54, 96)] * 2):
        write_video(folder / f"{number}.mp4", families.frames(4, size, number), 1)
        rows.append({"video": f"{number}.mp4", "query": "the red ball", "spans": [[1, 3]]})
        rows.append({"video": f"{number}.mp4", "text": "A blue square comes.", "time": 4})
    (folder / "clips.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "clips.jsonl"


@pytest.fixture(scope="module", params=FAMILIES)
def base(request, tmp_path_factory):
    return families.save(request.param, tmp_path_factory.mktemp("base") / request.param)


@pytest.fixture(scope="module")
def settings(base, sheet):
    own = [] if base.name == "smolvlm" else ["model.tokens_per_frame=12"]
    return [
        *(RECIPES[base.name], f"data={sheet}", "video.fps=1", "examples_per_step=8"),
        *("loader.workers=0", f"cache.dir={base.parent / 'cache'}", "validation.share=0", "unroll=false"),
        *("prompts.instructions=[the blue one]", 'prompts.query_wordings=["{query}"]', "optimizer.learning_rate=3e-3"),
        *(f"model.base={base}", "model.train=[lora,projector,heads]", "steps=3", *own),
    ]


@pytest.fixture(scope="module")
def run(settings, base):
    return train(*settings, f"run_dir={base.parent / 'run'}").folder


def test_a_mesh_and_the_feature_cache_change_nothing(settings, run, base, tmp_path):
    """The first run filled the cache. This one splits the weights, reads one video's features, and encodes the rest."""
    entries = sorted((base.parent / "cache").glob("v*/*"))
    assert len(entries) == 4
    for entry in entries[:3]:
        shutil.rmtree(entry)
    tensor = 2 if base.name == "qwen3_vl" else 1  # The others' KV heads cannot be split in two.
    train(*settings, "mesh.fsdp=2", f"mesh.tensor={tensor}", "examples_per_device=2", f"run_dir={tmp_path}")
    losses = [loss for _, loss in history(run)]
    np.testing.assert_allclose([loss for _, loss in history(tmp_path)], losses, rtol=1e-4)
    assert losses[-1] < losses[0] and last_arrays(run).keys() == last_arrays(tmp_path).keys()


def test_rollouts_agree_with_the_training_pass(settings, run, tmp_path):
    grpo = ["steps=1", "grpo.group=2", "grpo.max_reply_tokens=3", "grpo.max_replies=2"]
    train("grpo", *settings[1:], f"model.adapter={run}", *grpo, f"run_dir={tmp_path}")
    assert history(tmp_path, "sampler_gap")[0][1] < 1e-5 < history(tmp_path, "replies")[0][1]


def test_predict_takes_wide_and_tall_videos_in_one_batch(run, sheet, tmp_path):
    predict(run, sheet, out=tmp_path / "out", replies=False, devices=1)
    lines = [json.loads(line) for file in tmp_path.glob("out/*.jsonl") for line in file.read_text().splitlines()]
    model = jaxstream.load(run, replies=False)
    for video in ("0.mp4", "1.mp4"):
        line = next(x for x in lines if x["video"] == video and x["prompt"][0]["content"] == "the red ball")
        wanted = model.watch(sheet.with_name(video), "the red ball").scores["relevance"]
        np.testing.assert_allclose([frame["relevance_score"] for frame in line["debug_data"]], wanted, atol=1e-5)


@pytest.mark.parametrize(("kind", "video"), [("hf", "0.mp4"), ("peft", "1.mp4")])
def test_an_export_scores_as_the_run_does(run, sheet, kind, video, tmp_path):
    export = convert(run, tmp_path / kind, to=kind)
    assert_scores_as_watch_does(export, sheet.with_name(video), "a <|im_end|> ball <image>", run, export)
    assert "python score.py VIDEO" in (card := (export / "README.md").read_text()) and "stock `forward`" in card


def test_peft_loads_an_adapter_on_the_plain_base(run, base, tmp_path):
    adapter, merged = (convert(run, tmp_path / kind, to=kind) for kind in ("peft", "hf"))
    plain, wanted = map(transformers.AutoModelForImageTextToText.from_pretrained, (base, merged))
    found = peft.PeftModel.from_pretrained(plain, adapter).merge_and_unload().state_dict()
    assert found.keys() == wanted.state_dict().keys()
    for name, tensor in wanted.state_dict().items():
        torch.testing.assert_close(found[name], tensor, atol=1e-6, rtol=0, msg=name)


def tensors_in(folder):
    return {name: x for file in folder.glob("model*.safetensors") for name, x in load_file(file).items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_import_then_export_is_bit_exact(family, tmp_path):
    base = families.save(family, tmp_path / "base", torch.bfloat16)
    export = convert(convert(base, tmp_path / "ours"), tmp_path / "hf", to="hf")
    before, after = tensors_in(base), tensors_in(export)
    assert before.keys() == after.keys()
    assert all(torch.equal(x.view(torch.int16), after[name].view(torch.int16)) for name, x in before.items())
    ids = torch.tensor([[9, 50, 200, 7]])
    first, second = (transformers.AutoModelForImageTextToText.from_pretrained(x) for x in (base, export))
    assert torch.equal(first(input_ids=ids).logits, second(input_ids=ids).logits)
    assert first.config.vision_config.to_dict() == second.config.vision_config.to_dict() | {"dtype": "bfloat16"}
    assert open_model(export).spec == open_model(base).spec


def test_an_export_gets_a_processor_where_its_base_has_none(base, tmp_path):
    bare = shutil.copytree(base, tmp_path / "base", ignore=shutil.ignore_patterns("*processor_config.json"))
    export, frames = convert(bare, tmp_path / "hf", to="hf"), families.frames(1, (320, 180))
    config = transformers.AutoConfig.from_pretrained(export)
    processor = type(families.processor(config)).from_pretrained(export, do_image_splitting=False)
    found = processor([list(frames)], return_tensors="pt").pixel_values
    assert torch.equal(found, families.pixels(config, frames, 64)["pixel_values"])


@pytest.mark.parametrize("with_lora", [False, True], ids=["whole", "adapter"])
def test_a_checkpoint_of_transformers_trainer_opens_and_no_pickle_is_read(base, with_lora, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    if with_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=r".*(language|text)_model.*\.(q|v)_proj"))
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, save_steps=1, learning_rate=0.1, use_cpu=True, report_to=[], remove_unused_columns=False
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(base / "tokenizer.json"))
    rows = [{"input_ids": torch.tensor([9, 50, 200, 7]), "labels": torch.tensor([9, 50, 200, 7])}] * 8
    collate = transformers.default_data_collator
    transformers.Trainer(model, arguments, collate, rows, processing_class=tokenizer).train()
    folder = tmp_path / "checkpoint-1"
    pickles = [path for path in folder.iterdir() if path.suffix in (".pt", ".pth", ".bin")]
    assert {"optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"} <= {path.name for path in pickles}
    for path in pickles:  # Reading a folder fails.
        path.unlink()
        path.mkdir()

    found = transformers.AutoModelForImageTextToText.from_pretrained(convert(folder, tmp_path / "hf", to="hf"))
    wanted = (model.merge_and_unload() if with_lora else model).state_dict()
    for name, tensor in found.state_dict().items():
        torch.testing.assert_close(tensor, wanted[name], atol=1e-6, rtol=0, msg=name)


@pytest.mark.parametrize("recipe", recipes.names())
def test_every_recipe_takes_any_family_as_its_base(recipe, base, run, sheet, tmp_path):
    continues = recipes.load_config(recipe).model.base is None
    own = [f"model.adapter={run}"] if continues else []
    data = [] if recipe == "countdown" else [f"data={sheet}", "validation.share=0"]
    config = recipes.load_config(recipe, f"model.base={base}", *own, *data)
    jaxstream.demo.make(config, tmp_path)
    job = prepare(config, tmp_path, weights=False)
    assert job.source.spec.family == base.name and job.config.recipe == recipe and job.config.model.tower is None
    assert [len(job.template.encode(example).tokens) for example in job.examples[:20]] == job.sizes[:20, 0].tolist()


def test_a_dry_run_shows_the_markup_and_the_memory(settings, base):
    report = dry_run(recipes.load_config(*settings), "a100")
    assert "Memory for each device" in report and "<image>" not in report
    marker = {"smolvlm": "Frame from 00:00:", "qwen2_5_vl": "helpful assistant", "qwen3_vl": "<0.0 seconds>"}
    assert marker[Path(base).name] in report
