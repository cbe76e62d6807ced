"""The 7B step, traced and planned for accelerators that need not be here."""

import math
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from jaxstream import sharding
from jaxstream.data.plan import Bucket
from jaxstream.errors import UserError
from jaxstream.model.attention import attention
from jaxstream.model.network import encode_frames, tower_weights
from jaxstream.model.weight_names import TOWER
from jaxstream.training.objective import step_flops
from jaxstream.training.step import Execution, Stepper
from jaxstream.training.supervised import SupervisedObjective
from tests import full_size
from tests.full_size import BF16, planner


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = full_size.job(tmp_path_factory.mktemp("7b"))
    assert (job.buckets[-1].tokens, job.buckets[-1].frames) == (full_size.TOKENS, 128)
    return job


def traced_step(job, kernel, bucket, remat="named", mesh=(1, 1, 1)):
    objective = SupervisedObjective(job)
    devices = sharding.make_mesh(sharding.MeshShape(*mesh), jax.devices()[: math.prod(mesh)])
    execution = Execution(devices, BF16, kernel, remat, unrolled=kernel != "splash")
    stepper = Stepper(objective.loss, job.step_shapes, job.trained, job.config.optimizer, execution)
    batch = objective.describe_batch(bucket, execution)
    return stepper.accumulate.trace(stepper.sums, stepper.state.trained, stepper.frozen, batch)


def matmul_flops(jaxpr):
    """Sums the FLOPs of every matmul, each counted as often as it runs."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            contracted = [equation.invars[0].aval.shape[axis] for axis in equation.params["dimension_numbers"][0][0]]
            assert {operand.aval.dtype for operand in equation.invars} == {BF16}
            total += 2 * equation.outvars[0].aval.size * math.prod(contracted)
        inner = sum(matmul_flops(getattr(inner, "jaxpr", inner)) for inner in jaxprs_in_params(equation.params))
        total += inner * equation.params.get("length", 1)
    return total


def test_the_step_does_only_the_needed_matmuls_and_all_in_bfloat16(job):
    bucket = Bucket(tokens=4992, frames=100, text=96)
    step = matmul_flops(traced_step(job, "blocked", bucket).jaxpr.jaxpr)
    weights = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in job.shapes.items() if name.startswith(TOWER)}
    frames = jax.ShapeDtypeStruct((1, 384, 384, 3), jnp.uint8)
    tower = matmul_flops(
        jax.make_jaxpr(lambda *given: encode_frames(job.source.spec, "blocked", *given))(weights, frames).jaxpr
    )
    print(f"GFLOP a frame: tower {tower / 1e9:.0f}, step {step / 100e9:.0f}")
    assert tower == pytest.approx(626e9, rel=0.05)
    assert step / 100 == pytest.approx(1460e9, rel=0.01)
    assert job.source.spec.costs.tower_flops == pytest.approx(tower, rel=1e-3)
    counted = step_flops(job.source.spec, job.config.model.train, np.array([[4992, 100, 96]]))
    assert counted[0] == pytest.approx(step, rel=0.01)
    assert matmul_flops(traced_step(job, "blocked", bucket, "full").jaxpr.jaxpr) > 1.25 * step


def test_the_step_and_the_tower_lower_for_tpu_with_one_splash_pass_each_way(job):
    step = traced_step(job, "splash", job.buckets[-1], mesh=(1, 4, 2)).lower(lowering_platforms=("tpu",)).as_text()
    assert sorted(re.findall(r'kernel_name = "splash_mha_(\w+?)_', step)) == ["dkv", "fwd"]
    weights = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in job.shapes.items() if name.startswith(TOWER)}
    tower = jax.jit(lambda *given: encode_frames(job.source.spec, "splash", *given))
    traced = tower.trace(weights, jax.ShapeDtypeStruct((8, 384, 384, 3), jnp.uint8))
    assert "splash_mha_fwd" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_a_tower_frame_takes_one_splash_grid_step_for_each_head_and_layer(job):
    def grids(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "pallas_call":
                yield math.prod(equation.params["grid_mapping"].grid)
            for inner in jaxprs_in_params(equation.params):
                yield from grids(getattr(inner, "jaxpr", inner))

    weights = tower_weights(job.source.spec, BF16, None, "tpu")
    tower = jax.make_jaxpr(lambda *given: encode_frames(job.source.spec, "splash", *given))
    assert list(grids(tower(weights, jax.ShapeDtypeStruct((1, 384, 384, 3), jnp.uint8)).jaxpr)) == [16, 16]


@pytest.mark.parametrize(("tokens", "copies"), [(7168, 14), (8192, 16), (32768, 0)])
def test_the_memory_plan_counts_the_copies_of_dq_that_splash_makes(job, tokens, copies):
    q, k = (jax.ShapeDtypeStruct((1, tokens, heads, 128), BF16) for heads in (28, 4))
    backward = jax.jit(jax.grad(lambda *qkv: attention(*qkv, causal=True, kernel="splash").sum(), (0, 1, 2)))
    text = backward.trace(q, k, k).lower(lowering_platforms=("tpu",)).as_text()
    assert {int(n) for n in re.findall(rf"tensor<1x(\d+)x28x{tokens}x128xbf16>", text)} == {copies} - {0}
    planners = planner(job, "v5e"), planner(job, "h100")
    for each in planners:
        each.objective.largest = Bucket(tokens, 128, 256)
    on_tpu, on_gpu = (each.estimate(sharding.MeshShape(1, 1, 1), "full").step for each in planners)
    assert on_tpu - on_gpu == copies * tokens * 28 * 128 * 2


def chosen(job, card, count, **changes):
    return planner(job, card, count, **changes).fitting_layouts()[0][:2]


def test_weights_are_replicated_where_they_fit_and_sharded_where_not(job):
    assert chosen(job, "h100", 8) == ((8, 1, 1), "named")
    assert chosen(job, "a6000", 6) == ((6, 1, 1), "full")
    assert chosen(job, "h100", 32) == ((8, 1, 4), "named")  # a step has only eight examples
    assert chosen(job, "v5e", 8)[0].fsdp > 1
    whole = job.config.model.model_copy(update={"train": ("decoder", "embeddings", "lm_head", "projector", "heads")})
    assert chosen(job, "h100", 8, model=whole)[0].fsdp > 1


def test_a_run_that_cannot_fit_names_settings_that_would(job):
    with pytest.raises(UserError, match=r"model.train=\[lora,projector,heads\] .* recompute=full\n.*2 such devices"):
        chosen(job, "rtx4090", 1)
    with pytest.raises(UserError, match=r"would fit:\n  mesh.data=1 mesh.fsdp=1 mesh.tensor=1 recompute=full$"):
        chosen(job, "a6000", 1, recompute="named")


@pytest.mark.parametrize(
    ("key", "advice"), [("video.max_frames", "video.max_frames=64 "), ("max_num_frames", "max_num_frames: 64 in each")]
)
def test_the_advice_to_use_fewer_frames_names_the_setting_in_force(job, key, advice):
    job = replace(job, corpus=replace(job.corpus, max_frames_keys=dict.fromkeys(job.corpus.max_frames_keys, key)))
    roomy = planner(job)
    needed = sum(roomy.estimate(sharding.MeshShape(1, 1, 1), "full"))
    with pytest.raises(UserError, match=advice):
        replace(roomy, devices=replace(roomy.devices, memory=needed - 1)).fitting_layouts()


def test_an_example_that_is_too_long_names_the_setting_in_force(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxstream.training.job.MAX_TOKENS", 1000)
    with pytest.raises(UserError, match=r"past the limit of 1,000; lower video\.max_frames$"):
        full_size.job(tmp_path)


def test_the_projector_is_split_like_an_mlp(job):
    names = [name for name in job.shapes if name.startswith("projector.")]
    mesh = sharding.MeshShape(1, 4, 2)
    partitions = {name: tuple(sharding.partition(name, job.shapes[name], mesh)) for name in names}
    assert partitions == {
        "projector.linear_1.weight": ("tensor", "fsdp"),
        "projector.linear_1.bias": (),
        "projector.linear_2.weight": ("fsdp", "tensor"),
        "projector.linear_2.bias": (),
    }
