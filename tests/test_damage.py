"""Stored weights that have changed on disk are never used."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from jaxstream.convert import convert
from jaxstream.errors import UserError
from jaxstream.inference.loading import LoadedModel
from jaxstream.train import train
from jaxstream.weights import checkpoints, formats
from jaxstream.weights.load import open_model
from jaxstream.weights.tensors import LazyTensor
from tests.small_runs import assert_same_arrays, history
from tests.test_session import tiny_source


def largest(folder, pattern="**/*"):
    return max((path for path in folder.glob(pattern) if path.is_file()), key=lambda path: path.stat().st_size)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def cut_off(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.fixture(scope="module")
def settings(small):
    return [*small, "checkpoint.every_steps=2"]


@pytest.fixture(scope="module")
def sound(settings, tmp_path_factory):
    return train(*settings, f"run_dir={tmp_path_factory.mktemp('sound') / 'run'}").folder


@pytest.fixture
def run_dir(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "run")


@pytest.mark.parametrize(
    ("harm", "pattern"),
    [(flip_a_bit, "**/*"), (cut_off, "**/*"), (lambda path: path.unlink(), "**/*"), (cut_off, checkpoints.MARKER)],
)
def test_a_run_resumes_from_the_checkpoint_before_a_damaged_one(settings, sound, run_dir, capsys, harm, pattern):
    harm(largest(checkpoints.folder_of(run_dir, 6), pattern))
    train(*settings, f"run_dir={run_dir}")
    screen = capsys.readouterr().err
    assert "step-000006 is damaged" in screen and "from step 4" in screen
    assert_same_arrays(run_dir, sound)
    assert history(run_dir) == history(sound)


def test_nothing_is_deleted_when_no_checkpoint_is_sound(settings, run_dir):
    for step in (4, 6):
        flip_a_bit(largest(checkpoints.folder_of(run_dir, step)))
    with pytest.raises(UserError, match="has no sound checkpoint"):
        train(*settings, f"run_dir={run_dir}")
    assert len(checkpoints.saved(run_dir)) == 2


def test_a_damaged_plan_is_refused(settings, run_dir):
    order = np.load(run_dir / "plan.npy")
    order[-1, 0] ^= 1
    np.save(run_dir / "plan.npy", order)
    with pytest.raises(UserError, match=r"plan\.npy is damaged"):
        train(*settings, f"run_dir={run_dir}")


@pytest.mark.parametrize(("harm", "pattern"), [(flip_a_bit, "**/*"), (cut_off, checkpoints.MARKER)])
def test_a_damaged_checkpoint_is_not_exported(run_dir, tmp_path, harm, pattern):
    harm(largest(checkpoints.folder_of(run_dir, 6), pattern))
    with pytest.raises(UserError, match=r"step-000006 is damaged: .* use another checkpoint: 4"):
        convert(run_dir, tmp_path / "out", to="peft")
    assert not (tmp_path / "out").exists()
    convert(run_dir, tmp_path / "out", to="peft", checkpoint="4")


@pytest.mark.parametrize(("kind", "pattern"), [("jaxstream", "weights/**/*"), ("hf", "model*"), ("peft", "adapter*")])
def test_a_damaged_conversion_is_not_used(sound, tmp_path, kind, pattern):
    folder = convert(sound, tmp_path / "out", to=kind)
    whole = open_model(folder).fingerprint()
    assert kind == "hf" or whole == open_model(sound).fingerprint()  # an hf export has its LoRA merged in
    flip_a_bit(largest(folder, pattern))
    for use in (LoadedModel.load, lambda folder: convert(folder, tmp_path / "again")):
        with pytest.raises(UserError, match="does not match its checksum"):
            use(folder)
    assert not (tmp_path / "again").exists()
    (folder / formats.CHECKSUMS).unlink()  # as the message says to, for a change made on purpose
    LoadedModel.load(folder)


def test_the_fingerprint_covers_each_layer_of_each_tensor():
    source, random = tiny_source(), np.random.default_rng(0)
    found = {source.fingerprint()}
    for name, tensor in source.tensors.items():
        values = tensor.read(()).copy()
        values[-1:].flat[random.integers(values[-1:].size)] += 1
        found.add(replace(source, tensors={**source.tensors, name: LazyTensor.of(values)}).fingerprint())
    assert len(found) == 1 + len(source.tensors)


def test_the_fingerprint_samples_a_large_tensor_from_end_to_end():
    values = np.zeros((4096, 256), np.float32)
    source = replace(tiny_source(), tensors={"lm_head.weight": LazyTensor.of(values)})
    before = source.fingerprint()
    assert source.cast("bfloat16").fingerprint() == before
    values[-32:] = 1
    assert replace(source, tensors={"lm_head.weight": LazyTensor.of(values.copy())}).fingerprint() != before


def test_a_source_and_its_copies_read_each_tensor_once_for_their_fingerprints():
    reads = []
    tensor = LazyTensor.of(np.zeros((4, 4), np.float32)).map(lambda array: reads.append(1) or array)
    source = replace(tiny_source(), tensors={"lm_head.weight": tensor})
    assert replace(source, history=None).has_fingerprint(source.fingerprint()) and len(reads) == 1


def test_stored_fingerprints_keep_their_values():
    """The first is what release 0.1.0 gives. A change to either would stop every stored run from opening."""
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    source = replace(tiny_source(), tensors={"decoder.layers.q_proj.weight": LazyTensor.of(values)})
    assert source.has_fingerprint("5250ea9787731ded") and source.fingerprint() == "2:5737812eeaca4b57"
    assert not source.has_fingerprint("0" * 16)
