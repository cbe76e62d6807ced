"""A step's result must not depend on how it is cut into batches or spread over devices."""

from contextlib import closing
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstream.sharding import MeshShape
from jaxstream.training.batches import BatchSource
from jaxstream.training.job import prepare
from jaxstream.training.planner import Devices, Memory, Planner
from jaxstream.training.supervised import SupervisedObjective
from tests import small_runs

EVERYTHING = "model.train=[lora,projector,heads,lm_head,embeddings,decoder]"


def first_step(settings, mesh=(1, 1, 1), rows=8, recompute="named", dtype="float32", unroll=False, train=EVERYTHING):
    """The stepper, the state and the sums of the first step, with LoRA's B moved off zero."""
    config = small_runs.config(settings, train, "examples_per_step=16", f"examples_per_device={rows}")
    job = prepare(config, config.run_dir)
    if rows == 1 and mesh == (1, 1, 1):  # short examples get less padding here than in the whole step
        job = replace(job, buckets=(replace(job.buckets[0], tokens=int(np.median(job.sizes[:, 0]))), *job.buckets))
    objective, mesh = SupervisedObjective(job), MeshShape(*mesh)
    devices = jax.devices()[: np.prod(mesh)]
    stepper = Planner(job, objective, jnp.dtype(dtype), Devices.present()).stepper(mesh, recompute, unroll, devices)
    frozen, trained = job.source.load(stepper.frozen), job.source.load(stepper.state.trained)
    trained = {name: x + 0.03 * name.endswith("lora_B") for name, x in trained.items()}
    sums, labelled = stepper.zero_sums(), []
    with closing(BatchSource(job, stepper.execution, None, 0, False)) as source:
        for loaded in source.training(1):
            batch = objective.batch(loaded, 1, stepper.execution.mesh)
            sums, _ = stepper.accumulate(sums, trained, frozen, batch.arrays)
            counts = sum(np.isfinite(labels).sum(axis=1) for labels in batch.arrays["labels"].values())
            labelled += counts[batch.examples >= 0].tolist()
    assert {0, 1} < set(labelled)
    return stepper, stepper.fresh_state(trained), sums


def total(sums):
    return jax.tree.map(lambda x: np.asarray(x).sum(axis=0), sums)


@pytest.fixture(scope="module")
def whole(small):
    return total(first_step(small, rows=16)[2])


def assert_close(sums, whole, tolerance):
    sums = total(sums)
    assert sums.weight == 16
    assert float(sums.loss) == pytest.approx(whole.loss, rel=tolerance)
    for name, gradient in whole.gradients.items():
        assert np.abs(gradient).max() > 0, name
        assert np.abs(np.asarray(sums.gradients[name]) - gradient).max() <= tolerance * np.abs(gradient).max(), name


@pytest.mark.parametrize(
    ("mesh", "rows", "recompute", "unroll"),
    [
        ((1, 1, 1), 1, "named", True),
        ((8, 1, 1), 1, "full", True),
        ((4, 1, 1), 2, "named", False),
        ((1, 8, 1), 2, "named", False),
        ((4, 1, 2), 1, "named", True),
        ((2, 2, 2), 1, "full", False),
        ((3, 2, 1), 1, "named", True),  # six devices, which leave slots spare
    ],
)
def test_loss_and_gradient_equal_the_whole_steps(small, whole, mesh, rows, recompute, unroll):
    assert_close(first_step(small, mesh, rows, recompute, unroll=unroll)[2], whole, 1e-5)


def test_frozen_layers_with_arrays_of_their_own_give_the_same(small):
    light = "model.train=[lora,projector,heads]"
    scanned, unrolled = (first_step(small, rows=16, unroll=unroll, train=light)[2] for unroll in (False, True))
    assert_close(unrolled, total(scanned), 1e-5)


def test_replicas_update_from_the_sum_of_their_gradients(small):
    results = []
    for mesh, rows in (((1, 1, 1), 16), ((4, 1, 1), 2)):
        stepper, state, sums = first_step(small, mesh, rows)
        state, _, result = stepper.update(state, sums, np.float32(1))
        results.append(jax.device_get((result["loss"], result["grad_norm"], state.first_moments)))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-7), *results)


def test_a_scan_is_tried_where_unrolled_layers_do_not_fit(small, monkeypatch):
    config, sizes = small_runs.config(small), iter([2**40, 0])
    job = prepare(config, config.run_dir)
    monkeypatch.setattr(Memory, "compiled", lambda memory, _: memory._replace(step=next(sizes)))
    planner = Planner(job, SupervisedObjective(job), jnp.dtype("float32"), Devices(1, 2**30, "cpu"))
    layout, stepper, _ = planner.place(jax.devices()[:1])
    assert layout.remat == "named" and not stepper.execution.unrolled


def test_bfloat16_stays_close_and_keeps_float32_gradients(small, whole):
    sums = first_step(small, rows=16, dtype="bfloat16")[2]
    assert {gradient.dtype for gradient in sums.gradients.values()} == {np.dtype("float32")}
    assert_close(sums, whole, 0.15)


def test_dropout_is_on(small, whole):
    assert abs(first_step([*small, "model.lora.dropout=0"], rows=16)[2].loss[0] / whole.loss - 1) > 1e-4


def test_an_update_that_is_not_finite_changes_nothing(small):
    stepper, state, sums = first_step(small, rows=16)
    before = jax.tree.map(np.array, state)
    gradients = dict(sums.gradients)
    gradients["lm_head.weight"] = gradients["lm_head.weight"].at[0, 0, 0].set(np.inf)
    state, emptied, result = stepper.update(state, sums._replace(gradients=gradients), np.float32(1))
    assert not result["finite"]
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(state), before)
    assert not any(np.any(x) for x in jax.tree.leaves(emptied))
