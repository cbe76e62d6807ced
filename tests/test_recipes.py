import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxstream import recipes
from jaxstream.__main__ import COMMANDS
from jaxstream.config import Config
from jaxstream.errors import UserError
from jaxstream.recipes import load_config
from jaxstream.train import Run, main, train
from tests import small_runs


def test_reference_recipes_hold_the_published_values():
    aha, paper, mmduet = (load_config(name) for name in ("aha", "aha-paper", "mmduet"))
    assert [c.examples_per_step for c in (aha, paper, mmduet)] == [8, 8, 128]
    assert [(c.model.lora.rank, c.model.lora.alpha, len(c.model.lora.targets)) for c in (aha, paper, mmduet)] == [
        (8, 16, 4),
        (16, 32, 7),
        (16, 32, 7),
    ]
    assert list(aha.loss.weights.values()) == [0.2, 0.5, 6.0, 0.05, 0.3]
    assert list(paper.loss.weights.values()) == [0.2, 0.5, 8.0, 0.05, 0.1]
    assert aha.loss.log_variance_range == pytest.approx((math.log(1 / (2 * math.pi)), 2))
    assert (paper.loss.log_variance_range, paper.loss.spread_bonus) == ((-4, 1.5), 1e-3)
    assert {name: weight for name, weight in mmduet.loss.weights.items() if weight} == {"text": 1, "joint": 1}
    assert mmduet.model.heads == {"informative": "softmax", "relevance": "softmax", "uncertainty": None}
    assert "lm_head" in paper.model.train and "lm_head" not in mmduet.model.train
    assert not any(c.loader.group_by_length for c in (aha, paper, mmduet))


@pytest.mark.parametrize("name", recipes.names())
def test_a_resolved_config_loads_as_itself(name, tmp_path):
    config = load_config(name, "seed=3")
    (tmp_path / "config.yaml").write_text(recipes.to_yaml(config))
    assert load_config(str(tmp_path / "config.yaml")) == config


def test_a_file_extends_a_recipe_and_arguments_win(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "\ufeffextends: aha\r\nseed: 5\r\nmodel.lora.rank: 4\r\noptimizer: {learning_rate: 1e-4}"
    )
    config = load_config(str(tmp_path / "mine.yaml"), "seed=6", "run_dir=007", "prompts.system=no: [really")
    assert (config.seed, config.model.lora.rank, config.model.lora.alpha) == (6, 4, 16)
    assert (config.optimizer.learning_rate, str(config.run_dir), config.prompts.system) == (1e-4, "007", "no: [really")


def from_file(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mine.yaml").write_text(text, encoding)
    return load_config(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_scalar_is_read_by_the_type_of_its_setting(tmp_path, encoding):
    text = "steps: 0100\nrun_dir: 2024-05-01\nrecipe: 1.10\nunroll: no\nprompts: {instructions: [no, 1:30, 007, café]}"
    config = from_file(tmp_path, text, encoding)
    assert (config.steps, str(config.run_dir), config.recipe, config.unroll) == (100, "2024-05-01", "1.10", False)
    assert config.prompts.instructions == ("no", "1:30", "007", "café")
    assert load_config("profile_steps=[010,020]").profile_steps == (10, 20)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer:\n  clip_norm: 2\nsteps: 5\noptimizer:\n  schedule: linear", "line 4: optimizer is given twice"),
        ("optimizer.clip_norm: 2\noptimizer:\n  clip_norm: 3", "line 2: optimizer.clip_norm is given twice"),
        ("data:\n- {name: a, name: b}", "line 2: data.name is given twice"),
        ("model:\n\tbase: x", "line 2: .*not tabs"),
        ("", "is empty"),
        ("steps: 1:30", "steps='1:30'"),
        ("steps: true", "steps='true'"),
        ("optimizer.learning_rate: on", "learning_rate='on'"),
        ("data: [{options: {strict: no}}]", "line 1: strict: no is ambiguous"),
        ("data: [{options: {every: 010}}]", "line 1: every: 010 is ambiguous"),
        ("prompts.system: !important text", "line 1: the tag !important"),
        ("model: &a {lora: *a}", "inside its own anchor"),
    ],
)
def test_yaml_that_would_be_misread_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        from_file(tmp_path, text)


def test_inline_data_sets_keep_their_numbers_and_may_share_keys(tmp_path):
    text = "data:\n- &a {name: 007, weight: 2}\n- {<<: *a, name: b, options: {x: 1e-3, y: '1e-3', z: false}}"
    config = from_file(tmp_path, text)
    options = {"x": 0.001, "y": "1e-3", "z": False}
    assert config.data == ({"name": "007", "weight": 2}, {"name": "b", "weight": 2, "options": options})
    assert from_file(tmp_path, recipes.to_yaml(config)) == config


def test_a_reader_may_take_an_infinite_option():
    (entry,) = load_config("data=[{frame_fps: 1.000, options: {longest: .inf, least: -.inf}}]").data
    assert entry == {"frame_fps": 1, "options": {"longest": math.inf, "least": -math.inf}}


def test_repeated_arguments_merge_in_their_order():
    blocks = ["optimizer.clip_norm=2", "optimizer={clip_norm: 3, schedule: linear}", "optimizer={weight_decay: 1}"]
    optimizer = load_config(*blocks, "optimizer.clip_norm=4").optimizer
    assert (optimizer.clip_norm, optimizer.schedule, optimizer.weight_decay) == (4, "linear", 1)


RELEASED_COMMANDS = [
    [],
    ["aha", "mesh.fsdp=2"],
    ["aha", "loss.log_variance_range=[-4,1.50]", "loss.weights={text: 0.50}", "seed=01"],
    ["small", "data=some/folder/clips.csv", "steps=200", "optimizer.learning_rate=1e-4", "model.adapter=null"],
    [
        "model.train=[lora,heads]",
        "prompts.system=Décris: tout",
        "data=[{name: a, frame_fps: 0.50}]",
        "seed=1",
        "seed=2",
    ],
]


def test_a_released_command_finds_its_folder(tmp_path, monkeypatch):
    environment = small_runs.released_code(tmp_path / "code")
    monkeypatch.chdir(tmp_path)
    code = f"from jaxstream.recipes import load_config\nfor x in {RELEASED_COMMANDS}: print(load_config(*x).run_dir)"
    released = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).splitlines()
    assert load_config(*RELEASED_COMMANDS[2]).run_dir != Path(released[2])
    for command, folder in zip(RELEASED_COMMANDS, map(Path, released), strict=True):
        folder.mkdir(parents=True)
        assert load_config(*command).run_dir == folder


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (["optimizer.learning_rate=1e-4", "data=clips.csv"], r"aha-data=clips.csv-learning_rate=0.0001"),
        (["model.lora={rank: 4, alpha: 8}", "video.fps=0.5"], r"aha-lora.alpha=8-lora.rank=4-fps=0.5"),
        (["model.train=[lora,heads]", "model.adapter=null"], r"aha-adapter=null-train=lora\+heads"),
        ([f"data=/{'long/' * 40}clips.csv", "seed=2"], r"aha-data=clips.csv-seed=2-\w{8}"),
        (["data=[{anno_file: a/b.json, weight: 3}]"], r"aha-data=b.json\+3-\w{8}"),
        ([f"prompts.system=Say {'so ' * 99}now", "steps=7"], r"aha-system=Say_so\w+\.\.\w+_now-steps=7-\w{8}"),
    ],
)
def test_a_default_name_shows_each_value(settings, name):
    assert re.fullmatch(name, load_config("aha", *settings).run_dir.name)


def test_names_that_lose_something_differ_by_their_hash_and_fit_a_file_system(tmp_path):
    texts = ["a b", "a_b", "a/b", "a-seed=1", "", "x" * 300 + "1" + "x" * 300, "x" * 300 + "2" + "x" * 300, "猫" * 300]
    lists = [["a", "b"], ["a+b"], [], [""], ["猫" * 99] * 40, ["猫" * 99] * 41]
    configs = [load_config(prompts={"system": text}) for text in texts]
    configs += [load_config(prompts={"instructions": members}) for members in lists]
    configs += [
        load_config(prompts={"system": "a"}, seed=1),
        load_config(data="a"),
        load_config(validation={"data": "a"}),
    ]
    for config in configs:
        (tmp_path / config.run_dir.name).mkdir()
    crowded = load_config(prompts=dict.fromkeys(["instructions", "query_wordings"], ("猫" * 99,) * 2), steps=123456)
    assert "steps=123456" in crowded.run_dir.name


def test_no_two_settings_share_a_short_name():
    keys = [key for key, _ in recipes.flatten(Config().model_dump()) if not recipes.is_free(key)]
    assert len({recipes._name_part(key, 1, 64) for key in keys}) == len(keys)


def test_keywords_give_the_config_and_folder_of_the_same_command(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    command = ["data=[{anno_file: a/b.json, frame_fps: 2}]", "steps=200", "optimizer.learning_rate=1e-4"]
    command += [
        f"model.adapter={tmp_path}",
        "model.train=[lora,heads]",
        "model.lora.alpha=8",
        "model.detach_heads=true",
    ]
    assert load_config("small", *command) == load_config(
        recipes.FOLDER / "small.yaml",
        "steps=1",
        data=[{"frame_fps": 2, "anno_file": Path("a/b.json")}],
        steps=np.int64(200),
        optimizer={"learning_rate": 0.0001},
        model={"adapter": Run(tmp_path), "train": ("lora", "heads"), "lora": {"alpha": 8.0}, "detach_heads": True},
    )


def test_the_config_in_a_default_folder_is_taken_for_a_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config("aha", "seed=1")
    config.run_dir.mkdir(parents=True)
    (config.run_dir / "config.yaml").write_text(recipes.to_yaml(config))
    assert load_config(config.run_dir / "config.yaml") == config


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("lr", "optimizer.learning_rate"),
        ("optimizer.lr", "optimizer.learning_rate"),
        ("learning_rate", "optimizer.learning_rate"),
        ("batch_size", "examples_per_step"),
        ("num_train_epochs", "epochs"),
        ("max_steps", "steps"),
        ("output_dir", "run_dir"),
        ("lora_r", "model.lora.rank"),
        ("model", "model.base"),
        ("frame_fps", "video.fps"),
        ("data.frame_fps", "video.fps"),
        ("fps", "video.fps"),
        ("max_num_frames", "video.max_frames"),
    ],
)
def test_a_name_from_elsewhere_points_to_its_key(typed, meant, capsys):
    for arguments, status in (([f"{typed}=2"], 1), ([f"--{typed}", "2"], 2)):
        with pytest.raises(SystemExit, match=str(status)):
            main([*arguments, "--settings"])
        assert capsys.readouterr().err.endswith(f"did you mean {meant}?\n")
    with pytest.raises(UserError, match=f"did you mean {meant}"):
        train(**{typed: 2})


def test_the_recipe_may_be_a_keyword_too():
    assert load_config(recipe="small", data="clips.csv") == load_config("small", data="clips.csv")


def test_a_hint_in_python_shows_the_keyword():
    with pytest.raises(UserError, match=re.escape('model={"lora": {"rank": ...}}')):
        train(lora_r=4)
    assert set(recipes._OTHER_NAMES) <= dict(recipes.flatten(Config().model_dump())).keys()


def test_an_empty_file_is_not_taken_for_the_defaults(tmp_path):
    (tmp_path / "mine.yaml").write_text("# nothing yet\n")
    with pytest.raises(UserError, match=r"mine\.yaml is empty"):
        load_config(str(tmp_path / "mine.yaml"))


def test_a_sweep_gets_separate_folders_and_new_hardware_keeps_its_own():
    folders = {load_config("aha", *more).run_dir for more in ([], ["seed=1"], ["seed=2"], ["data=a/b"], ["data=a_b"])}
    assert len(folders) == 5
    moved = load_config("aha", "mesh.fsdp=2", "seed=1", "loader.workers=3", "cluster.process_id=1")
    assert moved.run_dir == load_config("aha", "seed=1").run_dir


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimizer.learning_rte=1"], "did you mean optimizer.learning_rate"),
        (["learning_rate=1"], "did you mean optimizer.learning_rate"),
        (["modle.base=x"], "did you mean model.base"),
        (["steps=many"], "steps='many'.*integer"),
        (["steps=0"], "steps='0'.*greater than 0"),
        (["optimizer.learning_rate=nan"], "finite"),
        (["model.train=lora"], r"model.train='lora': should be a list"),
        (["model.train=[lora"], "model.train=\\[lora, line 1"),
        (["profile_steps=[5,2]"], "first"),
        (["data=[{max_examples: 1.000}]"], "max_examples: 1.000: the point could mark thousands"),
        (["steps=1.000"], "steps=1.000: the point could mark thousands"),
        (["loss.weights={text: 1, text: 2}"], "loss.weights.text is given twice"),
        (["ahaa"], "did you mean aha"),
        (["qwen2.5vl"], "did you mean qwen2.5-vl"),
        (["aha", "small"], "key=value"),
        (["run_dir=unknown://bucket/run"], "is a URL.*mount the bucket"),
        (["cache.dir=unknown://bucket/cache"], "is a URL"),
        (["."], "is a folder; to resume"),
        (["absent.yaml"], "absent.yaml: No such file"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        load_config(*arguments)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_loads_nothing_heavy(command):
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jaxstream", command, "--help"], capture_output=True, text=True
    )
    assert shown.returncode == 0 and "usage:" in shown.stdout
    loaded = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert not loaded & {"jax", "torch", "transformers", "gradio", "sklearn", "matplotlib"}


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    keys = {
        re.sub(r"^(model\.heads|loss\.weights)\..*", r"\1", key) for key, _ in recipes.flatten(Config().model_dump())
    }
    assert not {key for key in keys if f"`{key}`" not in manual}
