"""Conversion of bases, and what it refuses. Needs no torch."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest

from jaxstream import watch
from jaxstream.convert import convert, main
from jaxstream.data.video.write import write_video
from jaxstream.demo.random_model import SHAPES, write_random_base
from jaxstream.errors import UserError
from jaxstream.files import write_json
from jaxstream.train import train
from jaxstream.weights import orbax
from jaxstream.weights.load import open_model, open_start
from jaxstream.weights.tensors import LazyTensor, open_folder, open_safetensors, write_safetensors

SHARD = "model-00001-of-00001.safetensors"
UP = "language_model.model.layers.1.mlp.up_proj.weight"


def bits(tensors):
    return {name: (x.shape, x.dtype, x.read(()).tobytes()) for name, x in tensors.items()}


def edit_json(path, section=None, /, **changes):
    values = json.loads(path.read_text())
    (values[section] if section else values).update(changes)
    path.write_text(json.dumps(values))


def edit_tensors(path, changes):
    """A value of None removes its tensor."""
    arrays = {name: np.array(tensor.read(())) for name, tensor in open_safetensors(path).items()} | changes
    write_safetensors(path, {name: LazyTensor.of(x) for name, x in arrays.items() if x is not None})


@pytest.fixture
def base(tmp_path):
    write_random_base(tmp_path / "base", SHAPES["tiny"], ["a b"], ml_dtypes.bfloat16)
    return tmp_path / "base"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_converted_folder_needs_no_other_files(base, out, monkeypatch):
    monkeypatch.setattr(orbax, "_PART_BYTES", 300_000)
    before = open_model(base)
    expected, fingerprint = bits(before.tensors), before.fingerprint()
    convert(base, out)
    shutil.rmtree(base)
    after = open_start(out.rename(out.with_name("moved")))
    assert len(list(out.with_name("moved").glob("weights/part-*"))) > 1
    assert (after.spec, after.usage, after.fingerprint()) == (before.spec, before.usage, fingerprint)
    assert bits(after.tensors) == expected
    assert after.tokenizer.encode("a b c") == before.tokenizer.encode("a b c")


def test_shards_are_read_from_a_converted_folder(base, out, monkeypatch):
    monkeypatch.setattr(orbax, "_CHUNK_BYTES", 8192)
    name, devices = "decoder.layers.up_proj.weight", np.reshape(jax.devices()[:4], (2, 2))
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("a", "b")), jax.P(None, "a", "b"))
    expected = open_model(base).tensors[name].read(())
    like = jax.ShapeDtypeStruct(expected.shape, np.float32, sharding=sharding)
    np.testing.assert_array_equal(open_model(convert(base, out)).load({name: like})[name], np.float32(expected))


def test_a_random_base_has_every_tensor_of_an_export(base, out):
    assert "image_newline" in open_folder(base)
    assert bits(open_folder(base)) == bits(open_folder(convert(base, out, to="hf")))


def test_dtype_casts_every_weight(base, out):
    convert(base, out, to="hf", dtype="float32")
    assert json.loads((out / "config.json").read_text())["dtype"] == "float32"
    assert {tensor.dtype for tensor in open_folder(out).values()} == {np.dtype("float32")}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"{UP} is missing"),
        ({"extra.weight": np.zeros(2, np.float32)}, "extra.weight is unexpected"),
        ({UP: np.zeros((3, 96), ml_dtypes.bfloat16)}, rf"{UP} has shape \[3, 96\], and should have \[192, 96\]"),
        ({UP: np.zeros((192, 96), np.int8)}, f"{UP} is I8"),
        ({UP: np.zeros((192, 96), np.int64)}, f"{UP} holds integers"),
        ({UP: np.zeros((192, 96), np.float16)}, "up_proj.weight has another dtype"),
    ],
)
def test_bad_tensors_are_refused_by_name(base, out, changes, message):
    edit_tensors(base / SHARD, changes)
    with pytest.raises(UserError, match=message):
        convert(base, out)
    assert list(out.parent.iterdir()) == [base]


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("text_config", "rope_scaling", {"type": "yarn", "factor": 4}),
        ("text_config", "use_sliding_window", True),
        ("text_config", "model_type", "mistral"),
        ("vision_config", "model_type", "clip_vision_model"),
        (None, "vision_feature_layer", -2),
        (None, "quantization_config", {"bits": 4}),
    ],
)
def test_settings_that_are_not_implemented_are_refused_by_name(base, out, section, key, value):
    edit_json(base / "config.json", section, **{key: value})
    with pytest.raises(UserError, match=rf"config\.json: .*{key}.* not implemented"):
        convert(base, out)


UNSUPPORTED = {
    "qwen2_vl": {"model_type": "qwen2_vl"},
    "idefics3": {"model_type": "idefics3"},
    "mistral": {"model_type": "mistral"},
    "gemma3": {"model_type": "gemma3"},
    "llava-1.5-hf": {"model_type": "llava", "text_config": {"model_type": "llama"}},
    "llava-1.5": {"model_type": "llava", "mm_vision_tower": "lab/clip"},
    "none": {"hidden_size": 64},
}


@pytest.mark.parametrize("command", ["convert", "train", "watch"])
@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_base_is_refused_before_its_weights_are_fetched(small, tmp_path, out, capsys, name, command):
    write_json(tmp_path / "lab/model/config.json", UNSUPPORTED[name])
    write_json(tmp_path / "lab/clip/config.json", {"model_type": "clip"})
    write_video(video := tmp_path / "a.mp4", np.zeros((2, 24, 32, 3), np.uint8), 1)

    def download(repository, allow_patterns, **_):
        assert "*.safetensors" not in allow_patterns
        return tmp_path / repository

    commands = {
        "convert": lambda: convert("lab/model", out),
        "train": lambda: train(*small, "model.base=lab/model", f"run_dir={out}"),
        "watch": lambda: watch.main(["lab/model", str(video), "--query", "a ball"]),
    }
    with (
        mock.patch.object(huggingface_hub, "snapshot_download", download),
        pytest.raises((UserError, SystemExit)) as end,
    ):
        commands[command]()
    assert "is not supported. The supported bases: LLaVA-OneVision" in f"{end.value}{capsys.readouterr().err}"


def test_only_a_run_of_format_1_may_have_a_base_without_a_model_type(tmp_path):
    write_random_base(tmp_path, SHAPES["tiny"].replace(tower=None), ["a b"])
    spec = open_model(tmp_path).spec
    edit_json(tmp_path / "config.json", model_type=None)
    assert open_start(tmp_path, whole=False).spec == spec


class Named:
    """This is path-like and no Path, as is the run that `train` returns."""

    def __init__(self, folder):
        self.folder = folder

    def __fspath__(self):
        return str(self.folder)


def test_any_path_like_names_a_folder(base, out):
    assert convert(Named(base), Named(out)) == out
    assert open_model(Named(out)).origin.base == str(base)
    with pytest.raises(UserError, match=f"holds {out}, which this model comes from"):
        convert(Named(out), Named(out), overwrite=True)


def test_importing_and_converting_change_no_logger_or_hook(base, out):
    code = """
import logging, sys, orbax.checkpoint
def state():
    return sys.unraisablehook, [(x.level, list(x.filters)) for x in map(logging.getLogger, ("absl", "asyncio"))]
before = state()
from jaxstream.convert import convert
from jaxstream.weights import checkpoints, load
assert state() == before
folder = convert(*sys.argv[1:])
load.open_model(folder)
saver = checkpoints.Saver(folder, checkpoints.CheckpointSettings(), None)
for step in (1, 2):
    saver.save({"w": load.np.zeros(2)}, checkpoints.Progress(step=step))
    saver.check()
saver.wait()
assert state() == before
"""
    subprocess.run([sys.executable, "-c", code, base, out], check=True)


def test_damaged_files_are_refused(base, out):
    (base / SHARD).write_bytes((base / SHARD).read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{SHARD} is cut off"):
        convert(base, out)
    (base / SHARD).rename(base / "pytorch_model.bin")
    with pytest.raises(UserError, match=f"{SHARD} is missing"):
        convert(base, out)
    (base / "model.safetensors.index.json").unlink()
    with pytest.raises(UserError, match="Pickled weights"):
        convert(base, out)
    (base / "config.json").write_text("[]")
    with pytest.raises(UserError, match=r"config\.json should hold a JSON object"):
        convert(base, out)


def test_a_damaged_converted_folder_is_refused(base, out):
    convert(base, out)
    largest = max((path for path in out.glob("weights/**/*") if path.is_file()), key=lambda p: p.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(UserError, match="does not match its checksum"):
        bits(open_model(out).tensors)
    (out / "jaxstream-checksums.json").unlink()  # format 1 has none
    with pytest.raises(UserError, match="part-000 could not be read"):
        bits(open_model(out).tensors)
    shutil.rmtree(out / "weights")
    with pytest.raises(UserError, match="part-000 could not be read"):
        open_model(out)
    edit_json(out / "jaxstream.json", format=3)
    with pytest.raises(UserError, match="format version 3"):
        open_model(out)


def test_nothing_is_overwritten_unasked(base, out):
    out.mkdir()
    convert(base, out, to="hf")
    with pytest.raises(UserError, match="overwrite=True"):
        convert(base, out)
    with pytest.raises(UserError, match="which this model comes from"):
        convert(out, out, overwrite=True)
    with pytest.raises(UserError, match="not an earlier conversion"):
        convert(out, base, overwrite=True)
    convert(base, out, overwrite=True)
    assert not (out / "config.json").exists()
    assert sorted(out.parent.iterdir()) == [base, out]


def test_an_interrupted_conversion_keeps_the_earlier_one(base, out):
    convert(base, out, to="hf")
    with mock.patch.object(orbax, "write_sliceable", side_effect=KeyboardInterrupt):
        for dest in (out, out.with_name("new")):
            with pytest.raises(KeyboardInterrupt):
                convert(base, dest, overwrite=True)
    assert sorted(out.parent.iterdir()) == [base, out]
    assert open_model(out).fingerprint() == open_model(base).fingerprint()


def test_a_full_disk_is_found_before_writing(base, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="GB free"):
        convert(base, out)


def test_calibration_overrides_usage_and_travels_with_the_model(base, out):
    path = base / "calibration.json"
    path.write_text(json.dumps({"format": 1, "usage": {"threshold": 0.25}, "fitted_on": "x"}))
    assert open_model(convert(base, out, to="hf")).usage.threshold == 0.25
    edit_json(path, usage={"treshold": 1})
    with pytest.raises(UserError, match=r"calibration\.json is not valid:\s+treshold"):
        open_model(base)


def test_a_hub_id_is_fetched_without_code_or_pickled_copies(base, out):
    with mock.patch.object(huggingface_hub, "snapshot_download", return_value=str(base)) as download:
        convert("owner/model", out, to="hf")
    patterns = {pattern for call in download.call_args_list for pattern in call.kwargs["allow_patterns"]}
    assert patterns == {
        "*.json",
        "*.jinja",
        "merges.txt",
        "*.safetensors",
        "non_lora_trainables.bin",
        "mm_projector.bin",
    }
    assert huggingface_hub.ModelCard.load(out / "README.md").data.base_model == ["owner/model"]


@pytest.fixture
def api():
    with mock.patch.object(huggingface_hub, "HfApi", autospec=True) as client:
        client.return_value.repo_exists.return_value = False
        yield client.return_value


def test_uploading_is_explicit_and_private(base, out, api):
    convert(base, out, to="hf")
    assert not api.mock_calls
    for public in (False, True):
        convert(base, out, to="hf", upload="me/model", overwrite=True, public=public)
        api.create_repo.assert_called_with("me/model", private=not public, exist_ok=True)
        assert api.upload_folder.call_args.kwargs["folder_path"] == out
    api.upload_folder.side_effect = OSError("no route")
    with pytest.raises(UserError, match="is whole, but could not be uploaded to me/model: no route"):
        convert(base, out, to="hf", upload="me/model", overwrite=True)


@pytest.mark.parametrize(("private", "message"), [(False, "public=True"), (True, "overwrite=True")])
def test_an_upload_neither_publishes_nor_replaces_unasked(base, out, api, private, message):
    api.repo_exists.return_value = True
    api.model_info.return_value = SimpleNamespace(private=private, siblings=[SimpleNamespace(rfilename="a")])
    with pytest.raises(UserError, match=message):
        convert(base, out, to="hf", upload="me/model")
    assert not out.exists() and not api.upload_folder.called


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--to", "peft"], "nothing trained on it"),
        (["--checkpoint", "best"], "not a run folder"),
        (["--names", "lmms"], "goes with --to peft"),
        (["--public"], "goes with --upload"),
        (["--adapter", "./nowhere"], "neither a folder nor a hub id"),
    ],
)
def test_the_command_reports_mistakes(base, out, capsys, options, message):
    with pytest.raises(SystemExit, match="1"):
        main([str(base), str(out), *options])
    assert message in capsys.readouterr().err


def test_help_imports_no_jax():
    check = "import sys, jaxstream.convert; assert not {'jax', 'huggingface_hub'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
