"""The 7B step, traced and compiled for accelerators that need not be here."""

import math
import re
from contextlib import contextmanager
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from jaxstream import sharding
from jaxstream.data.plan import Bucket
from jaxstream.errors import UserError
from jaxstream.hardware import CARDS, GIB, MEMORY_SHARE
from jaxstream.inference import programs
from jaxstream.model.cache import Cache, Cursor, Slots
from jaxstream.model.network import TOWER, encode_frames, parameter_shapes
from jaxstream.training import absent_devices, memory
from jaxstream.training.forward import Execution
from jaxstream.training.placement import demand_of, place
from jaxstream.training.step import Stepper
from jaxstream.training.supervised import Supervised
from jaxstream.training.work import step_operations, tower_operations
from tests import full_size

BF16 = jnp.dtype("bfloat16")
needs_cuda = pytest.mark.skipif(not absent_devices.has_cuda_plugin(), reason="needs the cuda extra")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = full_size.job(tmp_path_factory.mktemp("7b"))
    assert (job.buckets[-1].tokens, job.buckets[-1].frames) == (full_size.TOKENS, 128)
    return job


def capacity(card, count):
    return memory.Devices(count, int(CARDS[card].memory * MEMORY_SHARE), CARDS[card].platform)


def traced_step(job, kernel, bucket, recompute="named", mesh=(1, 1, 1)):
    objective = Supervised(job)
    devices = sharding.make_mesh(sharding.MeshShape(*mesh), jax.devices()[: math.prod(mesh)])
    execution = Execution(devices, BF16, kernel, recompute)
    stepper = Stepper(objective.loss, job.step_shapes, job.trained, job.config.optimizer, execution)
    batch = objective.describe_batch(bucket, execution)
    return stepper.accumulate.trace(stepper.sums, stepper.state.trained, stepper.frozen, batch)


def products(jaxpr):
    """The operations in every matrix product, each counted as often as it runs."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            contracted = [equation.invars[0].aval.shape[axis] for axis in equation.params["dimension_numbers"][0][0]]
            assert {operand.aval.dtype for operand in equation.invars} == {BF16}
            total += 2 * equation.outvars[0].aval.size * math.prod(contracted)
        inner = sum(products(getattr(inner, "jaxpr", inner)) for inner in jaxprs_in_params(equation.params))
        total += inner * equation.params.get("length", 1)
    return total


def test_the_step_does_only_the_needed_products_and_all_in_bfloat16(job):
    bucket = Bucket(tokens=4992, frames=100, text=96)
    step = products(traced_step(job, "blocked", bucket).jaxpr.jaxpr)
    weights = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in job.shapes.items() if name.startswith(TOWER)}
    frames = jax.ShapeDtypeStruct((1, 384, 384, 3), jnp.uint8)
    tower = products(
        jax.make_jaxpr(lambda *given: encode_frames(job.source.spec, "blocked", *given))(weights, frames).jaxpr
    )
    print(f"GFLOP a frame: tower {tower / 1e9:.0f}, step {step / 100e9:.0f}")
    assert tower == pytest.approx(626e9, rel=0.05)
    assert step / 100 == pytest.approx(1460e9, rel=0.05)
    assert tower_operations(job.source.spec) == pytest.approx(tower, rel=1e-3)
    counted = step_operations(job.source.spec, job.config.model.train, np.array([[4992, 100, 96]]))
    assert counted[0] == pytest.approx(step, rel=0.01)
    assert products(traced_step(job, "blocked", bucket, "full").jaxpr.jaxpr) > 1.25 * step


def test_the_step_and_the_tower_lower_for_tpu_with_one_splash_pass_each_way(job):
    step = traced_step(job, "splash", job.buckets[-1], mesh=(1, 4, 2)).lower(lowering_platforms=("tpu",)).as_text()
    assert sorted(re.findall(r'kernel_name = "splash_mha_(\w+?)_', step)) == ["dkv", "fwd"]
    weights = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in job.shapes.items() if name.startswith(TOWER)}
    tower = jax.jit(lambda *given: encode_frames(job.source.spec, "splash", *given))
    traced = tower.trace(weights, jax.ShapeDtypeStruct((8, 384, 384, 3), jnp.uint8))
    assert "splash_mha_fwd" in traced.lower(lowering_platforms=("tpu",)).as_text()


@contextmanager
def skipping_if_cudnn_needs_a_card():
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "deviceless" not in str(error).lower():
            raise
        pytest.skip(f"JAX {jax.__version__} needs a card to compile cuDNN attention")


def compiled_for_h100s(job, count, limit):
    with skipping_if_cudnn_needs_a_card():
        return place(job, Supervised(job), BF16, absent_devices.h100s(count), limit)


@needs_cuda
@pytest.mark.parametrize("count", [1, 8])
def test_the_step_compiles_for_h100s(job, count):
    layout, _, step = compiled_for_h100s(job, count, capacity("h100", count))
    text = step.as_text()
    print(layout, layout.memory)
    assert layout[:2] == ((count, 1, 1), "named") and sum(layout.memory) < 55e9
    estimate = demand_of(job, Supervised(job), BF16).estimate(*layout[:2], "gpu")
    assert sum(estimate) == pytest.approx(sum(layout.memory), rel=0.1)
    assert sorted(re.findall(r'custom_call_target="__cudnn\$(\w+)"', text)) == ["fmhaSoftmax", "fmhaSoftmaxBackward"]
    assert not re.search(r"= bf16\[28,(18944,3584|3584,18944|3584,3584)\]\S* (copy|fusion|transpose|convert)\(", text)

    exchanged = re.findall(
        r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(", text
    )
    sizes = {
        kind: sum(
            math.prod(map(int, dims.split(",")))
            for shape, other in exchanged
            if other == kind
            for dims in re.findall(r"\[([\d,]+)\]", shape)
        )
        for _, kind in exchanged
    }
    if count == 1:
        assert not sizes
    else:
        # LoRA's gradients are summed inside the loop over layers, so they stand once in the text.
        gradients = sum(math.prod(job.shapes[name][".lora_" in name :]) for name in job.trained)
        assert 0 <= sizes.pop("all-reduce") - gradients < 100
        assert sum(sizes.values()) < 100  # each row's loss terms, for the log


@needs_cuda
def test_finetune_compiles_within_a_24_gb_card(job):
    model = job.config.model.model_copy(update={"train": ("lora", "projector", "heads")})
    light = replace(job, config=job.config.model_copy(update={"model": model}))
    layout = compiled_for_h100s(light, 1, capacity("rtx4090", 1)).layout
    print(layout, layout.memory)
    assert layout.recompute == "full" and sum(layout.memory) <= 22 * GIB


@needs_cuda
def test_watching_compiles_for_an_h100_with_a_float32_log_sum(job):
    spec = job.source.spec.model_copy(update={"decoder": job.source.spec.decoder.model_copy(update={"layers": 2})})
    slots, device = Slots(sink=64, window=2048, spare=800), absent_devices.h100s(1)[0]

    def like(*shape, dtype=BF16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.sharding.SingleDeviceSharding(device))

    def tokens(length):
        row = like(1, dtype=jnp.int32)
        return programs.Tokens(like(1, length, dtype=jnp.int32), row, Cursor(row, like(1, dtype=jnp.uint32), row))

    weights = {
        name: (like(*shape[1:]),) * 2 if name.startswith(programs.LAYERS) else like(*shape)
        for name, shape in parameter_shapes(spec).items()
        if not name.startswith(TOWER)
    }
    setup, cache = programs.Setup(spec, slots, BF16, "cudnn", False), Cache(*[like(*slots.shape(spec.decoder, 1))] * 2)
    frames = [like(*spec.feature_shape)] * 16, like(1, 16, dtype=jnp.int32)
    with skipping_if_cudnn_needs_a_card():
        text = programs.advance.lower(setup, weights, cache, tokens(792), *frames).compile().as_text()
    assert re.search(r"f32\[1,28,792\].*__cudnn\$fmha", text)
    generate = programs.generate.lower(setup, 200, 0, weights, cache, tokens(5), programs.Greedy())
    assert " while(" in generate.compile().as_text()


def chosen(job, card, count, **changes):
    config = job.config.model_copy(update=changes)
    demand = replace(demand_of(job, Supervised(job), BF16), train=config.model.train)
    return memory.fitting_layouts(config, demand, capacity(card, count))[0][:2]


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
