import shutil
import threading

import jax.numpy as jnp
import numpy as np
import pytest

from jaxstream.config import CheckpointSettings
from jaxstream.errors import UserError
from jaxstream.files import write_json
from jaxstream.weights import checkpoints, formats, orbax
from jaxstream.weights.checkpoints import Progress, Saver


def steps(run_dir):
    return [progress.step for progress in checkpoints.saved(run_dir)]


def test_a_save_returns_before_it_is_on_disk_and_needs_the_arrays_no_longer(tmp_path, monkeypatch):
    may_finish = threading.Event()
    monkeypatch.setattr(formats, "write_json", lambda *given: (may_finish.wait(60), write_json(*given)))
    saver, weights = Saver(tmp_path, CheckpointSettings(), None), jnp.arange(1000.0)
    saver.save({"trained": {"w": weights}}, Progress(step=1))
    weights.delete()  # as the next step's donation would
    assert steps(tmp_path) == []
    may_finish.set()
    saver.wait()
    restored = checkpoints.restore(tmp_path, 1, {"trained": {"w": jnp.zeros(1000)}})
    np.testing.assert_array_equal(restored["trained"]["w"], np.arange(1000))


def test_the_last_and_the_best_stay_and_so_does_a_users_copy(tmp_path):
    saver = Saver(tmp_path, CheckpointSettings(keep=2, best="relevance_ap"), None)
    for step, score in enumerate([0.1, 0.9, 0.5, 0.2, 0.3], 1):
        saver.save({"w": jnp.zeros(1)}, Progress(step=step, validation={"relevance_ap": score}))
        saver.wait()
        if step == 1:
            shutil.copytree(checkpoints.folder_of(tmp_path, 1), tmp_path / "checkpoints" / "step-000001-keep")
    assert steps(tmp_path) == [2, 4, 5] and len(list((tmp_path / "checkpoints").iterdir())) == 4


def test_a_later_format_is_refused(tmp_path):
    marker = checkpoints.folder_of(tmp_path, 1) / checkpoints.MARKER
    write_json(marker, {"format": 3, "step": 1})
    with pytest.raises(UserError, match="format version 3"):
        checkpoints.saved(tmp_path)


def test_an_array_of_zeros_is_not_taken_for_missing(tmp_path):
    saver = Saver(tmp_path, CheckpointSettings(), None)
    saver.save({"trained": {"q_proj.lora_B": jnp.zeros((2, 3))}}, Progress(step=1))
    saver.wait()
    stored = orbax.open_tensors(checkpoints.folder_of(tmp_path, 1) / checkpoints.ARRAYS, "trained")
    np.testing.assert_array_equal(stored["q_proj.lora_B"].read((1,)), np.zeros(3))
